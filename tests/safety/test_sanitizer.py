import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT, environment, run_python
from tests.safety import every_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", every_kernel.FAMILIES)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_kernel_is_clean(tool, family):
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
    if not sanitizer:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    ours = [word for name in every_kernel.KERNELS[family].split() for word in ("--kernel-name", f"kne={name}")]
    # Libraries probe the driver with calls that fail, which is no fault of memory.
    options = "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no", "--print-limit", "8"
    command = [sanitizer, *options, *ours, sys.executable, "-m", every_kernel.__name__, family]
    settings = environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    result = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr.split("frame #")[0]
    assert "SUMMARY: 0 " in result.stdout


@pytest.mark.usefixtures("hopper")
def test_those_problems_reach_every_kernel(family):
    code = f"""
        from ninjaless.runtime import driver
        from tests.safety import every_kernel
        load, symbols = driver.load, set()
        driver.load = lambda image, symbol, index: symbols.add(symbol) or load(image, symbol, index)
        every_kernel.run([{family!r}])
        print(*sorted(symbols))
    """
    assert run_python(code).split() == sorted(every_kernel.KERNELS[family].split())
