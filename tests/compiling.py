"""Checking a kernel for a GPU that is not there."""

import re

from ninjaless.runtime.device import KNOWN_GPUS
from ninjaless.runtime.launcher import check_layout
from ninjaless.runtime.plans import rehearse
from ninjaless.runtime.triton_compiler import compile_kernel, to_cubin


def planned_launches(arch, function, *arguments):
    with rehearse(KNOWN_GPUS[arch]) as launches:
        function(*arguments)
    return launches


def assert_loadable_on(arch, launch, cubin=None):
    cubin = cubin or launch.compile(arch)
    assert cubin.shared_memory <= KNOWN_GPUS[arch].shared_memory
    check_layout(cubin.image, cubin.symbol, launch.parameters(cubin))


def assert_fit_for(arch, launch, tensor_cores=True):
    """Returns the kernel's PTX."""
    compiled = compile_kernel(launch.kernel, launch.arguments, launch.options, arch)
    assert_loadable_on(arch, launch, to_cubin(compiled))
    ptx = compiled.asm["ptx"]
    assert bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)) == tensor_cores
    return ptx
