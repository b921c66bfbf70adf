"""The stand-in for TorchSparse 1.4, 2.0 and 2.1. `v1` has the first two and `v2` the last; the rest is common."""

from ninjaless.compat import namespace
from ninjaless.compat.torchsparse.table import EXPORTS


def populate(name: str, version: str) -> None:
    namespace.populate(name, version, EXPORTS)
