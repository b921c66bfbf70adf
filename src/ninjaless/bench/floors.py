"""What no kernel can beat: the card's memory and tensor cores, at the highest clocks that it reports."""

from __future__ import annotations

import torch

# Dense 16-bit operations in one clock of an SM, by architecture. GeForce cards have half where they sum in float32.
_OPERATIONS = {75: 1024, 80: 2048, 86: 1024, 87: 2048, 89: 1024, 90: 4096, 120: 1024, 121: 1024}
_MOST_OPERATIONS = 8192  # Blackwell's, for any card that is not listed


def bytes_per_millisecond(device: torch.device) -> float:
    """Memory moves twice in a clock."""
    return 2 * _fact("MEMORY_CLOCK_RATE", device) * _fact("GLOBAL_MEMORY_BUS_WIDTH", device) / 8


def operations_per_millisecond(device: torch.device, bits: int = 16) -> float:
    major, minor = torch.cuda.get_device_capability(device)
    each = _OPERATIONS.get(10 * major + minor, _MOST_OPERATIONS) * 16 / bits
    return each * _fact("MULTIPROCESSOR_COUNT", device) * _fact("CLOCK_RATE", device)


def _fact(name: str, device: torch.device) -> int:
    from ninjaless.runtime.nvidia import driver

    return driver.attribute(name, device.index)  # clocks are in kHz
