"""Run kernels that another Triton compiled, on a GPU machine that does not have it. From the repository's root:

python -m tools.other_tritons record launches.pickle           # on the GPU
python -m tools.other_tritons compile launches.pickle cubins   # anywhere, with the other Triton
python -m tools.other_tritons run cubins                       # on the GPU
"""

import hashlib
import importlib
import io
import pickle
import sys
from pathlib import Path

import triton

from ninjaless.runtime import device
from ninjaless.runtime.nvidia import triton_compiler
from ninjaless.runtime.nvidia.cubin import Cubin
from tests.safety import every_kernel

own_cubin_for = triton_compiler.cubin_for


class Pickler(pickle.Pickler):
    """A Triton function travels by its name."""

    def persistent_id(self, each):
        return f"{each.__module__} {each.__name__}" if isinstance(each, triton.JITFunction) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, names):
        module, name = names.split()
        return getattr(importlib.import_module(module), name)


def name_of(launch, arch):
    described = launch.kernel.__module__, launch.arguments, launch.options, arch
    return f"{launch.kernel.__name__}-{hashlib.sha256(repr(described).encode()).hexdigest()[:12]}"


def record(file):
    launches = {}

    def recording(launch, arch, keep_ptx):
        Pickler(stored := io.BytesIO()).dump((launch, arch))
        launches[name_of(launch, arch)] = launch.kernel.__module__, stored.getvalue()
        return own_cubin_for(launch, arch)

    triton_compiler.cubin_for = recording
    every_kernel.run()
    file.write_bytes(pickle.dumps(launches))


def compile_all(file, folder):
    folder.mkdir(exist_ok=True)
    for name, (module, stored) in pickle.loads(file.read_bytes()).items():
        if "hopper" not in module or device.triton_release() >= device.OLDEST_GLUON:
            (folder / name).write_bytes(own_cubin_for(*Unpickler(io.BytesIO(stored)).load()).to_bytes())
    print(f"Triton {triton.__version__} compiled {len(list(folder.iterdir()))} kernels")


def run(folder):
    unused = {path.name for path in folder.iterdir()}

    def substituting(launch, arch, keep_ptx):
        path = folder / name_of(launch, arch)
        if "hopper" in launch.kernel.__module__ and not path.exists():
            return own_cubin_for(launch, arch)
        unused.discard(path.name)
        return Cubin.from_bytes(path.read_bytes())

    triton_compiler.cubin_for = substituting
    every_kernel.run()
    assert not unused, unused
    print(f"All {len(list(folder.iterdir()))} kernels in {folder} gave the right results")


if __name__ == "__main__":
    {"record": record, "compile": compile_all, "run": run}[sys.argv[1]](*map(Path, sys.argv[2:]))
