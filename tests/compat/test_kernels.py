"""Programs that get NATTEN through Hugging Face's `kernels`."""

import importlib.machinery
import sys

import pytest
import torch

from ninjaless.attention import neighborhood_attention
from ninjaless.compat import files
from tests.compat.packages import KERNELS, RELEASED


@pytest.fixture
def folder(enable, tmp_path):
    sys.path.insert(0, str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("version", ["0.17.4", "0.21.7"])
@pytest.mark.parametrize("already_imported", [False, True])
def test_the_hubs_natten_is_the_newest_stand_in(enable, folder, version, already_imported):
    files.write(folder, KERNELS)
    if already_imported:
        importlib.import_module("kernels")
    enable(f"natten=={version}")
    from kernels import get_kernel, has_kernel

    q, k, v = torch.randn(3, 1, 4, 4, 4, 1, 8)
    out = get_kernel("shi-labs/natten", version=1).na3d(q, k, v, 3, 2, backend=None)
    assert torch.equal(out, neighborhood_attention(q, k, v, 3, stride=2))
    assert (get_kernel(repo_id="SHI-Labs/NATTEN") is sys.modules["natten"]) == (version == "0.21.7")
    assert (has_kernel("shi-labs/natten"), has_kernel("other/kernel")) == (True, False)
    assert get_kernel("other/kernel", version=2) == ("downloaded", "other/kernel", {"version": 2})


def test_what_0_1_0_provided_serves_it_once_natten_is_imported(folder):
    files.write(folder, KERNELS | RELEASED["natten==0.21.7"])
    import kernels
    import natten

    assert kernels.get_kernel("shi-labs/natten") is natten


def test_a_programs_own_kernels_are_left_alone(enable, folder):
    files.write(folder, {"kernels.py": "def get_kernel(): return 'mine'"})
    enable("natten==0.21.7")
    import kernels

    assert kernels.get_kernel() == "mine"
    assert isinstance(kernels.__spec__.loader, importlib.machinery.SourceFileLoader)
