"""fastvideo-kernel, 0.2.2 to 0.3.5: a patch where it is installed, and a stand-in where it is not."""

from __future__ import annotations

from ninjaless.compat import namespace
from ninjaless.compat.fastvideo_kernel.calls import sliding_tile_attention
from ninjaless.compat.fastvideo_kernel.installed import patch, while_importing
from ninjaless.compat.fastvideo_kernel.table import EXPORTS, REMEDY

__all__ = ["patch", "populate", "sliding_tile_attention", "while_importing"]


def populate(name: str, version: str) -> None:
    # FastVideo tries optional modules as a matter of course, so a miss must not be logged.
    namespace.populate(name, version, EXPORTS, raises=True, remedy=REMEDY)
