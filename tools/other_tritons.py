"""Run kernels that another Triton compiled, on a GPU machine that does not have it. From the repository's root:

python -m tools.other_tritons record launches.pickle           # on the GPU
python -m tools.other_tritons compile launches.pickle cubins   # anywhere, with the other Triton
python -m tools.other_tritons run cubins                       # on the GPU
"""

import hashlib
import importlib
import pickle
import sys
from pathlib import Path

import triton

from ninjaless.runtime import device, triton_compiler
from ninjaless.runtime.cubin import Cubin
from tests.safety import every_kernel

own_cubin_for = triton_compiler.cubin_for


def name_of(kernel, *rest):
    return f"{kernel.__name__}-{hashlib.sha256(repr((kernel.__module__, rest)).encode()).hexdigest()[:12]}"


def record(file):
    launches = {}

    def recording(kernel, *rest):
        launches[name_of(kernel, *rest)] = kernel.__module__, kernel.__name__, pickle.dumps(rest)
        return own_cubin_for(kernel, *rest)

    triton_compiler.cubin_for = recording
    every_kernel.run()
    file.write_bytes(pickle.dumps(launches))


def compile_all(file, folder):
    folder.mkdir(exist_ok=True)
    for name, (module, kernel, rest) in pickle.loads(file.read_bytes()).items():
        if "hopper" not in module or device.triton_release() >= device.OLDEST_GLUON:
            cubin = own_cubin_for(getattr(importlib.import_module(module), kernel), *pickle.loads(rest))
            (folder / name).write_bytes(cubin.to_bytes())
    print(f"Triton {triton.__version__} compiled {len(list(folder.iterdir()))} kernels")


def run(folder):
    unused = {path.name for path in folder.iterdir()}

    def substituting(kernel, *rest):
        path = folder / name_of(kernel, *rest)
        if "hopper" in kernel.__module__ and not path.exists():
            return own_cubin_for(kernel, *rest)
        unused.discard(path.name)
        return Cubin.from_bytes(path.read_bytes())

    triton_compiler.cubin_for = substituting
    every_kernel.run()
    assert not unused, unused
    print(f"All {len(list(folder.iterdir()))} kernels in {folder} gave the right results")


if __name__ == "__main__":
    {"record": record, "compile": compile_all, "run": run}[sys.argv[1]](*map(Path, sys.argv[2:]))
