"""An exported program names our ops and passes their arguments by position, so schemas.txt is promised for good."""

from pathlib import Path

import torch

import ninjaless.attention
import ninjaless.quant
import ninjaless.sparse  # noqa: F401

PROMISED = [torch._C.parse_schema(line) for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()]
CURRENT = {each.name: each for each in torch._C._jit_get_all_schemas() if each.name.startswith("ninjaless::")}


def described(arguments):
    return [(each.name, str(each.real_type), each.kwarg_only, each.default_value) for each in arguments]


def test_every_op_is_listed():
    assert sorted(CURRENT) == [each.name for each in PROMISED]


def test_an_op_only_gains_trailing_arguments_with_defaults():
    for promised in PROMISED:
        now, count = CURRENT[promised.name], len(promised.arguments)
        assert described(now.arguments[:count]) == described(promised.arguments)
        assert described(now.returns) == described(promised.returns)
        assert all(each.has_default_value() for each in now.arguments[count:])
