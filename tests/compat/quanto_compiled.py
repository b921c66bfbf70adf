"""Patched optimum-quanto under torch.compile."""

import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from optimum import quanto
from torch import nn

from ninjaless.compat.optimum_quanto import generation
from ninjaless.runtime import internals
from tests.compat.quanto_programs import assert_near, autograd_function, frozen, small_llama


def compiled(model, graphs):
    """It adds the inputs of each graph to `graphs`."""

    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    torch.compiler.reset()
    return torch.compile(lambda x: model(x), backend=backend)


@torch.no_grad()
def compiled_layers(device):
    """A graph takes the plain tensors inside a weight, which CUDA graphs need not copy, and never stale ones."""
    x = torch.randn(3, 256, device=device)

    def make(weights, size=64):
        return frozen(nn.Sequential(nn.Linear(256, size, bias=False)), weights).to(device)[0]

    def expected(layer):
        return x @ layer.weight.dequantize().T

    for weights, count in (("qint8", 2), ("qint4", 3)):
        run = compiled(layer := make(weights), graphs := [])
        assert_near(run(x), expected(layer), 1e-5)
        (inputs,) = graphs
        stored = [each for each in inputs if each is not x]
        assert [(type(each), each._dynamo_static_input_type) for each in stored] == [
            (torch.Tensor, "unguarded")
        ] * count

    changes = [
        lambda other: setattr(layer, "weight", other.weight),
        lambda other: layer._parameters.update(weight=other.weight),  # accelerate's offloading
        lambda other: setattr(layer.weight, "data", other.weight.data),
        lambda other: setattr(layer.weight, "_scale", other.weight._scale),
        lambda other: setattr(layer.weight._data, "_data", other.weight._data._data),
        lambda other: layer.weight.copy_(other.weight),
        lambda other: layer.load_state_dict(other.state_dict()),
        lambda other: torch.utils.swap_tensors(layer.weight, other.weight),
    ]
    for change in changes:
        before = run(x)
        change(make("qint4"))
        assert not torch.equal(run(x), before)
        assert_near(run(x), expected(layer), 1e-5)
        assert torch.equal(layer(x), run(x))
    assert len(graphs) == 1
    for other in (make("qint4", 32), make("qint2", 32), make("qfloat8", 32)):
        layer.weight.data = other.weight.data
        assert_near(run(x), expected(other), 1e-5)

    layer, other = make("qint4"), make("qint4")
    with_other = compiled(lambda x: torch.func.functional_call(layer, {"weight": other.weight}, x), [])
    assert_near(with_other(x), expected(other), 1e-5)

    with mock.patch.object(internals, "_runs_getters", None):  # as in an older torch
        assert_near(compiled(layer, [])(x), expected(layer), 1e-5)

    (module, name), run = autograd_function("qint4"), compiled(layer, [])
    run(x)
    with mock.patch.object(module, name, SimpleNamespace(apply=lambda x, *_: x[:, :64] * 2)):
        assert torch.equal(run(x), x[:, :64] * 2)
    with mock.patch.object(quanto.QModuleMixin, "qweight", torch.ones(64, 256, device=device)):
        assert_near(layer(x), x.sum(1, keepdim=True).expand(3, 64), 1e-4)


@torch.no_grad()
def scales_changed_by_compiled_code(device):
    x = torch.randn(3, 256, device=device)

    def step(layer):
        layer.weight._scale.mul_(2)
        return layer(x)

    for weights in ("qint8", "qint4") if internals._runs_getters else ():
        layer = frozen(nn.Sequential(nn.Linear(256, 64, bias=False)), weights).to(device)[0]
        torch.compiler.reset()
        for _ in range(2):
            out = torch.compile(step, backend="aot_eager", fullgraph=True)(layer)
            assert_near(out, x @ layer.weight.dequantize().T, 1e-5)


def compiled_by_transformers():
    import transformers

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        small_llama().save_pretrained(folder)
        settings = transformers.QuantoConfig("int4")
        quantizer = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=settings).hf_quantizer
    assert not quantizer.is_compileable  # this process has no C compiler
    with mock.patch.object(generation, "_can_build_launchers", return_value=True):
        assert quantizer.is_compileable
        for replaced in (autograd_function("qint4"), (quanto.QLinear, "forward")):
            with mock.patch.object(*replaced):
                assert not quantizer.is_compileable
