import warnings
from types import SimpleNamespace

import pytest
import torch

import ninjaless
from ninjaless.attention import neighborhood_attention
from ninjaless.runtime import device
from ninjaless.runtime.nvidia import triton_support
from tests.processes import run_python

X = torch.zeros(1, 8, 1, 4)


def choose(where="cuda", **obstacles):
    found = (obstacles | {"torch": None}).items()
    return device.choose(
        [SimpleNamespace(path=path, obstacle=lambda why=why: why) for path, why in found], torch.device(where)
    )


def route(**obstacles):
    return ninjaless.which_path(choose, **obstacles)


def test_takes_the_fastest_open_path_and_says_why_no_faster():
    assert route(hopper=None, triton=None).path == "hopper"
    assert route(hopper="no TMA", triton=None) == ("triton", "no TMA")
    assert route(hopper="no TMA", triton="no Triton") == ("torch", "no Triton")
    assert ninjaless.which_path(neighborhood_attention, X, X, X, 3) == (
        "torch",
        "kernels need an NVIDIA GPU and the tensors are on cpu",
    )


def test_a_forced_path_is_taken_or_refused():
    with ninjaless.force_path("triton"):
        assert route(hopper=None, triton=None) == ("triton", "it is forced")
        with pytest.raises(RuntimeError, match="'triton' path is forced, but kernels need an NVIDIA GPU"):
            neighborhood_attention(X, X, X, 3)
    assert route(hopper=None, triton=None).path == "hopper"


def test_an_unknown_path_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="path is 'fastest'; use one of"), ninjaless.force_path("fastest"):
        pass
    monkeypatch.setattr("ninjaless.runtime.paths.override", "fast")
    with pytest.raises(ValueError, match="NINJALESS_PATH is 'fast'"):
        neighborhood_attention(X, X, X, 3)


def test_which_path_needs_an_op():
    with pytest.raises(ValueError, match="called no ninjaless op"):
        ninjaless.which_path(torch.relu, X)


def test_a_gpu_on_the_torch_path_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for where in ("cpu", "cuda", "cuda"):
            choose(where, triton="a reason; its remedy")
        with ninjaless.force_path("torch"):
            choose(triton=None)
    assert [str(w.message) for w in caught] == ["ninjaless is using its slower PyTorch path: a reason; its remedy."]


@pytest.mark.parametrize(
    ("platform", "version", "remedy"),
    [
        ("win32", "2.8.0+cu128", 'run: pip install -U "triton-windows==3.4.*"'),
        ("linux", "2.11.0", 'run: pip install -U "triton==3.6.*"'),
        ("win32", "2.5.1", "upgrade torch from 2.5.1 to 2.7 or later"),
    ],
)
def test_the_remedy_matches_torch(monkeypatch, platform, version, remedy):
    monkeypatch.setattr(triton_support.sys, "platform", platform)
    monkeypatch.setattr(torch, "__version__", version)
    assert triton_support.remedy() == remedy


def test_importing_the_package_imports_neither_torch_nor_triton():
    assert run_python("import sys, ninjaless, ninjaless.cli; print({'torch', 'triton'} & set(sys.modules))") == "set()"


def test_ops_run_with_no_triton_no_bindings_and_no_compiler():
    code = """
        import sys
        sys.modules["triton"] = sys.modules["cuda"] = None
        import torch
        from ninjaless.attention import neighborhood_attention
        q = torch.ones(1, 8, 8, 2, 12, requires_grad=True)
        neighborhood_attention(q, q, q, 3).sum().backward()
        print(round(q.grad.mean().item(), 4))
    """
    assert run_python(code, PATH="", CC=None) == "1.0"
