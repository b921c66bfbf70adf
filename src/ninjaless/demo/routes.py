"""Prints the path that each op takes on this machine and why, as JSON, for `ninjaless doctor`. It launches nothing."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator

import ninjaless


def routes() -> Iterator[tuple[str, str | None, str, bool]]:
    """Each op's name, path and reason, and whether there is a GPU."""
    import torch  # not at the top: `doctor` imports this module, and must work where torch does not

    from ninjaless import attention, quant, sparse
    from ninjaless.bench.timing import default_device
    from ninjaless.runtime.device import cuda_obstacle

    device = default_device()
    zeros = functools.partial(torch.zeros, device=device, dtype=torch.float16)
    image, video, cells = zeros(1, 32, 32, 1, 64), zeros(1, 1, 1152, 64), zeros(1, 4, dtype=torch.int32)
    linear, convolution = torch.nn.Linear(256, 256, device=device), sparse.Conv3d(4, 4).to(device)
    quant.quantize(linear)
    calls = {
        "attention, small windows": lambda: attention.neighborhood_attention(image, image, image, 7),
        "attention, large windows": lambda: attention.sliding_tile_attention(
            video, video, video, (1, 1, 3), canvas=(6, 8, 24)
        ),
        "quantized linear, few rows": lambda: linear(zeros(1, 256)),
        "quantized linear, many rows": lambda: linear(zeros(512, 256)),
        "sparse convolution": lambda: convolution(sparse.SparseTensor(zeros(1, 4), cells)),
    }
    for name, call in calls.items():
        yield name, *ninjaless.which_path(call), device.type == "cuda"
    obstacle = cuda_obstacle(device)
    yield "your own kernels", None if obstacle else "nvrtc", obstacle or "torch came with NVRTC", device.type == "cuda"


if __name__ == "__main__":
    print(json.dumps(list(routes())))
