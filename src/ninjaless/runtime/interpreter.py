"""Running a launch on the CPU, in Triton's interpreter."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ninjaless.runtime.arguments import Constant, Integer, Launch, Leaf, Pointer, map_leaves


def run(launch: Launch, tensors: Sequence[Tensor]) -> None:
    import triton.language as tl

    def argument(leaf: Leaf) -> object:
        match leaf:
            case Constant(value):
                return tl.constexpr(value)
            case Pointer(slot):
                return tensors[slot].detach()
            case Integer(value):
                return value
        return leaf

    launch.kernel[(launch.programs,)](*map_leaves(argument, launch.arguments))
