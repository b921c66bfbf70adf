"""Kernel maps, which spconv calls rulebooks: which rows each output row reads."""

from __future__ import annotations


def __getattr__(name: str) -> object:
    """Pickles of 0.1.0 look for `Sites` here."""
    if name != "Sites":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ninjaless.sparse.maps.sites import Sites

    return Sites
