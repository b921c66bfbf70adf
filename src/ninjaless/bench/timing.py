"""The clocks that time a call."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch

_SAMPLE_MILLISECONDS = 100
_SETTLING_MILLISECONDS = 150  # a rested card briefly exceeds its power limit, which would favour the first version
_LONG_MILLISECONDS = 250  # one run of this length is its own average
_LAUNCH_IS_NEGLIGIBLE = 5  # milliseconds
_FEWEST_RUNS, _MOST_RUNS = 5, 100


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def milliseconds(function: Callable[[], object], device: torch.device) -> float:
    """The median time of a call, after a first one that may compile."""
    return _median(_event_times, function) if device.type == "cuda" else wall_milliseconds(function, device)


def wall_milliseconds(function: Callable[[], object], device: torch.device) -> float:
    """The same by the host's clock, with a sync after each call."""
    return _median(functools.partial(_wall_times, device), function)


def _median(clock: Callable[..., list[float]], function: Callable[[], object]) -> float:
    function()
    (estimate,) = clock(function, 1)
    if estimate > _LONG_MILLISECONDS:
        return estimate
    runs = min(max(round(_SAMPLE_MILLISECONDS / estimate), _FEWEST_RUNS), _MOST_RUNS)
    settling = min(round(_SETTLING_MILLISECONDS / estimate), _MOST_RUNS)
    return statistics.median(clock(function, settling + runs)[settling:])


def replayed(function: Callable[[], object], device: torch.device, calls: int) -> float:
    """The time of one among so many calls in a CUDA graph, for kernels that are shorter than their launch."""
    function()
    if _event_times(function, 1)[0] > _LAUNCH_IS_NEGLIGIBLE:
        calls = 1
    return milliseconds(captured(function, calls), device) / calls


def captured(function: Callable[[], object], calls: int = 1) -> Callable[[], object]:
    """As a CUDA graph, which keeps the function's tensors alive."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        function()
        graph.capture_begin()
        try:
            for _ in range(calls):
                result = function()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()

    def replay(keeping: object = function) -> object:
        graph.replay()
        return result

    return replay


_side_stream = functools.cache(lambda: torch.cuda.Stream())


def peak_bytes(function: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated()


def once(function: Callable[[], object], device: torch.device) -> float:
    """For what only happens the first time."""
    return _wall_times(device, function, 1)[0]


def host_milliseconds(function: Callable[[], object], device: torch.device) -> float:
    """The median time of a call among many in a row, for work that the GPU finishes faster than the CPU issues it."""
    return statistics.median(_wall_times(device, lambda: [function() for _ in range(500)], 21)) / 500


def _event_times(function: Callable[[], object], runs: int) -> list[float]:
    larger_than_l2 = torch.empty(2**26, dtype=torch.int32, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    for start, end in events:
        larger_than_l2.zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _wall_times(device: torch.device, function: Callable[[], object], runs: int) -> list[float]:
    times, synchronize = [], getattr(torch, device.type).synchronize
    synchronize()  # or the first time would include what is left of earlier calls
    for _ in range(runs):
        start = time.perf_counter()
        function()
        synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return times
