import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT, environment, run_python
from tests.safety import every_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", every_kernel.FAMILIES)]

# Triton's warp_specialize opens a kernel with a loop in which each warp reads its role from shared memory. Barriers
# stand between that read and both writes of the roles, but racecheck reports it. No code of ours comes that early.
READ_OF_ROLE = re.compile(r"Race reported between Read access at (attend(?:_8bit)?|\w+_gradients?)\+0x[12]?\w\w\b")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("arch", ["", 89])
def test_every_kernel_is_clean(arch, tool, family, request):
    if arch:
        request.getfixturevalue("hopper")
        if family != "quant":
            pytest.skip("only quantized layers have kernels that Hopper does not take")
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
    if not sanitizer:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    ours = [word for name in every_kernel.KERNELS[family].split() for word in ("--kernel-name", f"kne={name}")]
    # Libraries probe the driver with calls that fail, which is no fault of memory.
    options = "--tool", tool, "--report-api-errors", "no"
    command = [sanitizer, *options, *ours, sys.executable, "-m", every_kernel.__name__, family]
    settings = environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1, NINJALESS_AS_ARCH=arch)
    result = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr.split("frame #")[0]
    excused = len(READ_OF_ROLE.findall(result.stdout))
    assert excused <= 31  # so many launches are Gluon's
    assert re.search(rf"SUMMARY: {excused} ", result.stdout), result.stdout


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("arch", [80, 86, 89])
def test_every_kernel_is_right_as_an_older_card(arch, family):
    code = f"""
        import torch
        from ninjaless.runtime.device import gpu_of
        from tests.safety import every_kernel
        every_kernel.run([{family!r}])
        print(gpu_of(torch.device("cuda", 0)).arch)
    """
    assert run_python(code, NINJALESS_AS_ARCH=arch) == str(arch)


@pytest.mark.usefixtures("hopper")
def test_those_problems_reach_every_kernel(family):
    code = f"""
        from ninjaless.runtime.nvidia import driver
        from tests.safety import every_kernel
        load, symbols = driver.load, set()
        driver.load = lambda image, symbol, index: symbols.add(symbol) or load(image, symbol, index)
        every_kernel.run([{family!r}])
        print(*sorted(symbols))
    """
    archs = ["", 89] if family == "quant" else [""]  # its tiled kernel is for older cards
    reached = {name for arch in archs for name in run_python(code, NINJALESS_AS_ARCH=arch).split()}
    assert sorted(reached) == sorted(every_kernel.KERNELS[family].split())
