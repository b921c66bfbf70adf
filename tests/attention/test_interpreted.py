"""The portable kernels' logic, on the CPU. The interpreter's bfloat16 is wrong, so that is left to the GPU."""

import pytest
import torch

import ninjaless
from tests.attention.problems import KINDS

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_dense_reference(kind, seed):
    with ninjaless.force_path("triton"):
        kind(seed, torch.float16, tokens=80).check()
