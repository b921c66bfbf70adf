import struct

from ninjaless.runtime.nvidia.cubin import parameter_table

ARCHES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def assert_layout_is_the_cubins(kernel):
    """Returns each parameter's offset and size."""
    ours, end = [], 0
    for _, kind in kernel.parameters:
        ours.append((end + -end % kind.alignment, struct.calcsize("<" + kind.format)))
        end = sum(ours[-1])
    assert ours == parameter_table(*kernel.binary(kernel.compiler.arch))
    return ours
