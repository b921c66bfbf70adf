"""A torch or Triton that has dropped or changed a private name gives the same results, by public routes."""

import ast
import contextlib
import operator
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import ninjaless
from ninjaless.runtime.folders import short_name
from tests.processes import run_python

SOURCE = Path(ninjaless.__file__).parent
# One asks another Python about its torch; the other is a peer in a benchmark, which is skipped if it fails.
EXEMPT = ("runtime/internals.py", "diagnose/torch_probe.py", "bench/quant_peers.py")
PRIVATE = [
    *("_C._are_functorch_transforms_active", "_C._len_torch_dispatch_stack", "_C._len_torch_function_stack"),
    *("_C._is_tracing", "_C._autograd._profiler_enabled", "_C._is_any_autocast_enabled", "_disable_dynamo"),
    *("_C._AutoDispatchBelowAutograd", "_C.DisableTorchFunctionSubclass", "autograd.forward_ad._current_level"),
    *("Tensor._is_zerotensor", "Tensor._version", "Tensor._fix_weakref", "_C._dynamo.utils.is_instancemethod"),
    *("nn.parallel.DistributedDataParallel._get_active_ddp_module", "_C._FunctionBase"),
]


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


def test_private_names_live_in_one_file():
    found = [
        (path.name, name)
        for path in SOURCE.rglob("*.py")
        if path.relative_to(SOURCE).as_posix() not in EXEMPT
        for name in dotted_names(ast.parse(path.read_text("utf-8")))
        if name.startswith(("torch.", "triton.", "Tensor.")) and "._" in name.replace(".__", ".")
    ]
    assert not found


def changed(argument_that_is_new, and_another, and_a_third):
    raise AssertionError("a trial should have refused this")


@contextlib.contextmanager
def private_names_spoiled():
    """Half are gone and half take other arguments. torch itself still needs them, so only while ninjaless looks."""
    with pytest.MonkeyPatch.context() as patch:
        for index, name in enumerate(PRIVATE):
            owner, _, attribute = f"torch.{name}".rpartition(".")
            owner = operator.attrgetter(owner)(sys.modules[__name__])
            if index % 2 and attribute in vars(owner):
                patch.delattr(owner, attribute)
            else:
                patch.setattr(owner, attribute, changed)
        yield


def results():
    """Of each family: eagerly, under autocast, in forward mode and under torch.func."""
    from ninjaless import sparse
    from tests import test_every_op as every

    found = []
    for op in every.OPS:
        function, x = every.built(op, "cpu")
        found += every.output_and_gradient(function, x)
        found += torch.autograd.grad(function(x).sgn().sum(), x)
        found.append(torch.func.grad(lambda x, f=function: f(x).square().sum())(x.detach()))
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
            found.append(torch.autograd.forward_ad.unpack_dual(function(dual)).tangent)
        with torch.autocast("cpu"):
            found.append(function(x))
    found.append(every.built(every.quantized, "cpu")[0].weight * 1)
    voxel = sparse.SparseTensor(torch.ones(1, 2), torch.zeros(1, 4, dtype=torch.int32))
    (tensors, more) = sparse.collate([(voxel, {"label": 3}), (voxel, {"label": 4})])
    return [each.detach() for each in (*found, tensors.coordinates, more["label"])]


def test_without_torchs_private_names(tmp_path):
    code = f"""
        import sys, torch, torch._dynamo
        from tests.runtime.test_internals import private_names_spoiled, results
        with private_names_spoiled():
            from ninjaless.runtime import internals
        register, torch.utils._pytree.register_pytree_node = torch.utils._pytree.register_pytree_node, None
        import ninjaless.sparse
        torch.utils._pytree.register_pytree_node = register
        sys.modules["torch.utils.data._utils.collate"] = None
        torch.save(results(), {str(tmp_path / "results.pt")!r})
        print(internals.WATCHERS == [(bool, True)] * 6, internals.below_autograd, internals.has_wrappers)
    """
    assert run_python(code) == "True None False"
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), results())


@pytest.mark.parametrize("spoiled", [None, "FileCacheManager", "compile"])
def test_without_tritons_private_names(spoiled, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from ninjaless.runtime.nvidia.triton_compiler import compile_kernel
    from tests.runtime.test_launcher import planned

    expected, stock = compile_kernel(planned(), 80).asm["cubin"], triton.compile
    # On Windows, stock Triton needs both in ASCII.
    monkeypatch.setenv("TRITON_CACHE_DIR", short_name(str(tmp_path)))
    monkeypatch.setattr(tempfile, "tempdir", short_name(tempfile.gettempdir()))
    if spoiled == "compile":
        monkeypatch.setattr(triton, "compile", lambda *arguments: stock(*arguments))
    elif spoiled:
        monkeypatch.setitem(sys.modules, "triton.runtime.cache", sys)
    assert compile_kernel(planned(), 80).asm["cubin"] == expected
    assert any(tmp_path.iterdir()) == bool(spoiled)


def test_without_gluons_private_names(monkeypatch):
    pytest.importorskip("triton")
    from ninjaless.attention import neighborhood_attention
    from tests.compiling import planned_launches

    x = torch.empty(1, 40, 40, 1, 64, dtype=torch.float16)
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon._runtime", None)
    (launch,) = planned_launches(90, neighborhood_attention, x, x, x, 31)
    assert "portable" in launch.kernel.__module__


@pytest.mark.gpu
@pytest.mark.parametrize("spoiled", [None, lambda index: 1])
def test_without_the_raw_stream(spoiled, monkeypatch):
    from ninjaless.runtime import internals

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", spoiled)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.stream_getter(0)(0) == stream.cuda_stream
