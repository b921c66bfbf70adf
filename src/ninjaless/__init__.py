"""Fast GPU ops for PyTorch with no build step. Importing this package imports neither torch nor Triton."""

from ninjaless.runtime.paths import force_path, which_path

__all__ = ["__version__", "force_path", "which_path"]
__version__ = "0.2.0"
