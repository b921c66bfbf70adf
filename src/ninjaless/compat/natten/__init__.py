"""The stand-in for natten, 0.14 to 0.21."""

from ninjaless.compat import namespace
from ninjaless.compat.natten.table import EXPORTS


def populate(name: str, version: str) -> None:
    namespace.populate(name, version, EXPORTS)
