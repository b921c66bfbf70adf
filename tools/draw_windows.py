"""Draw docs/windows.svg from the geometry that the ops use: python tools/draw_windows.py"""

import itertools
from pathlib import Path

from ninjaless.attention.patterns.neighborhood import Axis

SIDE, CELL, GAP, CAPTION = 12, 13, 22, 24
COLORS = {"query": "#d1495b", "sharer": "#edae49", "key": "#4a90b8", "hidden": "#e8e8e8"}
PANELS = [
    ("kernel_size=5", Axis(SIDE, 5), (5, 6)),
    ("at a border", Axis(SIDE, 5), (0, 10)),
    ("stride=3", Axis(SIDE, 5, stride=3), (5, 6)),
    ("dilation=2", Axis(SIDE, 5, dilation=2), (5, 6)),
    ("is_causal=True", Axis(SIDE, 5, causal=True), (5, 6)),
]


def keys(axis: Axis, query: int) -> list[int]:
    position, group = divmod(query, axis.dilation)
    return [group + axis.dilation * seen for seen in range(*axis.keys_seen(position, axis.group_size(group)))]


def role(axis: Axis, query: tuple[int, int], token: tuple[int, int]) -> str:
    pairs = list(zip(query, token, strict=True))
    if token == query:
        return "query"
    if axis.stride > 1 and all(keys(axis, ours) == keys(axis, theirs) for ours, theirs in pairs):
        return "sharer"
    return "key" if all(theirs in keys(axis, ours) for ours, theirs in pairs) else "hidden"


def drawing() -> str:
    pitch, shapes = SIDE * CELL + GAP, []
    for index, (title, axis, query) in enumerate(PANELS):
        left = GAP // 2 + index * pitch
        shapes.append(f'<text x="{left}" y="{CAPTION - 8}">{title}</text>')
        for color in COLORS:
            tokens = [token for token in itertools.product(range(SIDE), repeat=2) if role(axis, query, token) == color]
            squares = "".join(f"M{left + x * CELL} {CAPTION + y * CELL}h12v12h-12z" for y, x in tokens)
            shapes += [f'<path fill="{COLORS[color]}" d="{squares}"/>'] if tokens else []
    size = f'width="{len(PANELS) * pitch}" height="{CAPTION + SIDE * CELL + GAP // 2}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "windows.svg").write_text(drawing())
