"""Your own kernels, in CUDA C++ or Slang, with no toolkit and no host compiler."""

from ninjaless.jit.cuda_module import cuda
from ninjaless.jit.slang_module import slang
from ninjaless.runtime.nvidia.nvrtc import CompileError

__all__ = ["CompileError", "cuda", "slang"]
