"""What each release's `provide` left in site-packages must go on working, and `--undo` must remove all of it."""

import importlib
import importlib.metadata
import site

import pytest
import torch
from typer.testing import CliRunner

from ninjaless.cli import app
from ninjaless.compat import catalog, files, installation, patching
from tests.compat.packages import PROVIDED, RELEASED

WRITTEN = [(release, spec) for release, by_spec in PROVIDED.items() for spec in by_spec]
PATCHES = [(release, spec) for release, spec in WRITTEN if len(PROVIDED[release][spec]) == 1]  # a start-up file alone
USES = {
    "natten": lambda natten: natten.NeighborhoodAttention1D(8, 2, 3)(torch.ones(1, 5, 8)),
    "st_attn": lambda st: st.sliding_tile_attention(*torch.ones(3, 1, 1, 5, 8), [(1, 1, 1)], 0, False, "1x1x5")[0],
    "torchsparse": lambda ts: ts.SparseTensor(torch.ones(5, 8), torch.arange(20).view(5, 4).int()).F[None],
    "flash_attn": lambda flash: flash.flash_attn_func(*torch.ones(3, 1, 5, 1, 8))[:, :, 0],
    "sageattention": lambda sage: sage.sageattn(*torch.ones(3, 1, 1, 5, 8))[0],
    "torch_scatter": lambda scatter: scatter.scatter_sum(torch.ones(1, 5, 8), torch.arange(5), 1),
    "spconv": lambda sp: sp.pytorch.SparseConvTensor(torch.ones(5, 8), torch.eye(5, 4).int(), [2] * 3, 2).features[
        None
    ],
}


def undo(spec):
    assert CliRunner().invoke(app, ["provide", "--undo", spec]).output.endswith(": removed\n")


@pytest.mark.parametrize(("release", "spec"), [each for each in WRITTEN if each not in PATCHES])
def test_a_stand_in_works_and_goes_whole(site_packages, release, spec):
    files.write(site_packages, PROVIDED[release][spec])
    package, version = catalog.resolve(spec)
    module = importlib.import_module(package.module)
    assert module.__version__ == importlib.metadata.version(package.name) == version
    assert package.module in ("vsa", "cumm") or USES[package.module](module).shape == (1, 5, 8)
    undo(spec)
    assert not list(site_packages.iterdir())


@pytest.mark.parametrize(("release", "spec"), PATCHES)
def test_a_patch_is_applied_and_goes_whole(site_packages, monkeypatch, release, spec):
    name, patched = catalog.parse(spec)[0].module, []
    monkeypatch.setattr(importlib.import_module(f"ninjaless.compat.{name.replace('.', '_')}"), "patch", patched.append)
    monkeypatch.setattr(patching, "sys", type("Sys", (), {"modules": {name: "the package"}}))
    files.write(site_packages, PROVIDED[release][spec])
    site.addsitedir(str(site_packages))
    assert patched == ["the package"]
    undo(spec)
    assert not list(site_packages.iterdir())


def test_providing_again_replaces_it_whole(site_packages):
    files.write(site_packages, RELEASED["natten==0.14.6"])
    installation.provide([served := catalog.resolve("natten==0.21.7")])
    left = {path.relative_to(site_packages).as_posix() for path in site_packages.rglob("*") if path.is_file()}
    assert left == set(files.installed(served))
