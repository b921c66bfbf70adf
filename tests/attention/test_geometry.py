import itertools
import math
import random

import pytest
import torch

from ninjaless.attention import from_tile_order, neighborhood_attention, sliding_tile_attention, to_tile_order
from ninjaless.attention.patterns import Config
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.runtime.plans import divisor
from tests.attention import reference


def small_axes():
    for length, kernel, stride, causal in itertools.product(range(1, 19), range(1, 10), range(1, 10), [False, True]):
        if stride <= kernel <= length:
            yield Axis(length, kernel, stride, causal=causal)


def test_windows_match_the_reference():
    for axis in small_axes():
        for query in range(axis.length):
            assert list(range(*axis.keys_seen(query, axis.length))) == reference.window(query, *axis)


def test_the_inverse_window_holds_the_queries_that_see_a_key():
    for axis in small_axes():
        windows = [reference.window(query, *axis) for query in range(axis.length)]
        for key in range(axis.length):
            seeing = [query for query, window in enumerate(windows) if key in window]
            assert list(range(*axis.queries_seeing(key, axis.length))) == seeing


def test_one_box_is_trusted_only_where_it_covers_every_block():
    for axis, own in itertools.product(small_axes(), [1, 2, 4, 8]):
        for length in (axis.length, axis.length + 96):
            longer = axis._replace(length=length)
            blocks = [(first, min(first + own, length) - 1) for first in range(0, length, own)]
            widest = max(longer.queries_seeing(b, length)[1] - longer.queries_seeing(a, length)[0] for a, b in blocks)
            assert not longer.one_box_suffices(own, widest - 1, inverse=True)


def test_the_offsets_seen_are_those_of_all_blocks():
    for small, own, (more, dilation) in itertools.product(small_axes(), [1, 5, 8], [(0, 1), (77, 2)]):
        axis, offsets = small._replace(length=small.length + more, dilation=dilation), set()
        for size in map(axis.group_size, range(dilation)):
            offsets |= {end - query // own * own for query in range(size) for end in axis.keys_seen(query, size)}
        assert axis.offsets_seen(own) == (min(offsets), max(offsets))


def test_a_box_is_as_deep_as_a_window_that_spans_its_axis_unless_tma_copies_it():
    pattern, config = Neighborhood((Axis(5, 5), Axis(90, 7), Axis(186, 7))), Config(64, 32, 4, 3)
    assert pattern.box_shapes(config, inverse=False).own == (5, 2, 6)
    assert math.prod(pattern.box_shapes(config._replace(uses_tma=True), inverse=False).own) == 64


def test_boxes_of_queries_suit_the_borders():
    """A box 32 wide just covers the 31 queries that see 8 keys of the interior, and a border then takes two."""
    pattern = Neighborhood((Axis(30, 18), Axis(48, 24), Axis(80, 24)))
    shapes, scores = pattern.box_shapes(Config(64, 64, 4, 3, warpgroups=2), inverse=True), 1
    for axis, own, stacked, visited in zip(pattern.axes, *shapes[:3], strict=True):
        spans = (axis.span(axis.length, origin, own * stacked, True) for origin in range(0, axis.length, own * stacked))
        scores *= sum(-(-span // visited) for span in spans) * visited * own * stacked / axis.length
    assert scores < 1.61 * pattern.volume


def test_reach_bounds_what_a_block_sees():
    for axis, side in itertools.product(small_axes(), [1, 2, 3, 4, 6, 8]):
        for first in range(0, axis.length, side):
            last = min(first + side, axis.length) - 1
            assert axis.keys_seen(last, axis.length)[1] - axis.keys_seen(first, axis.length)[0] <= axis.reach(side)


@pytest.mark.parametrize("seed", range(20))
def test_tile_order(seed):
    rng = random.Random(seed)
    canvas, tile = (tuple(rng.randint(1, 7) for _ in range(3)) for _ in range(2))
    text = [(-1, -1, index) for index in range(rng.randint(0, 3))]
    natural = torch.tensor([*itertools.product(*map(range, canvas)), *text])
    tiled = to_tile_order(natural, canvas, tile)
    assert list(map(tuple, tiled.tolist())) == reference.tile_order(canvas, tile) + text
    assert torch.equal(from_tile_order(tiled, canvas, tile), natural)


def test_sliding_tiles_are_strided_neighborhoods():
    canvas, tile = (6, 8, 15), (2, 2, 3)
    inputs = torch.randn(3, 1, *canvas, 2, 8, dtype=torch.float64)
    expected = neighborhood_attention(*inputs, kernel_size=(2, 6, 9), stride=tile)
    tiled = to_tile_order(inputs.reshape(3, 1, math.prod(canvas), 2, 8).transpose(2, 3), canvas, tile)
    out = from_tile_order(sliding_tile_attention(*tiled, (1, 3, 3), canvas=canvas, tile=tile), canvas, tile)
    torch.testing.assert_close(out.transpose(1, 2).reshape(expected.shape), expected)


def test_reciprocals_divide_exactly():
    rng = random.Random(0)
    for value in [*range(1, 200), 2**30, 2**31 - 1, *(rng.randrange(1, 2**31) for _ in range(200))]:
        _, reciprocal, shift = divisor(value)
        last_multiple = (2**31 - 1) // value * value
        assert -(2**31) <= reciprocal < 2**31
        for dividend in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
            assert 2 * dividend * (reciprocal % 2**32) >> 32 + shift == dividend // value
