"""What users do with optimum-quanto. Whoever imports this has applied the patch or not."""

import copy
import importlib
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn

import ninjaless
from ninjaless import quant
from ninjaless.quant import ops
from ninjaless.runtime.device import gpu_of
from tests.accuracy import worst_row_error
from tests.quant.test_checkpoints import CASES, DTYPES, GOLDEN, bits, network

torch.manual_seed(0)


def frozen(model, weights, **options):
    quanto.quantize(model, weights=weights, **options)
    quanto.freeze(model)
    return model


def as_floats(quantized, model):
    """`model` with the weights that `quantized` stands for."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, quanto.QModuleMixin) and layer.weight_qtype:
            model.get_submodule(name).weight = nn.Parameter(
                layer.weight.dequantize().detach().to(model.get_submodule(name).weight)
            )
    return model


def assert_near(actual, expected, tolerance):
    error = worst_row_error(actual.detach().cpu().flatten(1), expected.detach().cpu().double().flatten(1))
    assert error < tolerance, error


def assert_runs_on_ours(layer, device, dtype):
    path = ninjaless.which_path(layer, torch.zeros(1, layer.in_features, dtype=dtype, device=device)).path
    is_turing = device == "cuda" and gpu_of(torch.device("cuda", 0)).arch < 80
    assert (path == "torch") == (device == "cpu" or (is_turing and dtype == torch.bfloat16)), path


def golden_cases(device):
    x = load_file(GOLDEN / "input.safetensors")["x"]
    for case in CASES:
        dtype, layers = DTYPES[case[-4:]], json.loads((GOLDEN / case / "quantization_map.json").read_text())
        model = network(dtype=dtype)
        quanto.requantize(model, load_file(GOLDEN / case / "model.safetensors"), layers, torch.device(device))
        with torch.inference_mode():
            out = model(x.to(device, dtype))
        expected = load_file(GOLDEN / case / "output.safetensors")["y_reloaded"]
        assert_near(out.dequantize() if "act" in case else out, expected, max(torch.finfo(dtype).eps, 1e-6))
        assert bits(model.state_dict()) == bits(load_file(GOLDEN / case / "model.safetensors"))
        assert_runs_on_ours(model[0], device, dtype)


def layers(device):
    for weights in ("qfloat8", "qint4"):
        for make, shape in [
            (lambda: nn.Linear(256, 256), (3, 256)),
            (lambda: nn.Linear(256, 7), (3, 256)),
            (lambda: nn.Linear(64, 1), (3, 64)),
            (lambda: nn.Conv2d(32, 8, 3), (2, 32, 5, 5)),
        ]:
            dense, x = nn.Sequential(make()).bfloat16(), torch.randn(shape).bfloat16()
            nn.init.ones_(dense[0].bias)
            model = frozen(copy.deepcopy(dense), weights).to(device)
            with torch.no_grad():
                assert_near(model(x.to(device)), as_floats(model, dense.float())(x.float()), 0.01)

    dense = nn.Sequential(nn.Linear(128, 8, bias=False)).half()
    dense[0].weight.data.uniform_(-1e-3, 1e-3)[0] = 0
    model, x = frozen(copy.deepcopy(dense), "qfloat8_e5m2"), torch.randn(2, 128).half()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device)
    assert_near(model(x.to(device)), dense(x), 0.1)

    model, x = frozen(network(), "qint4").to(device), torch.randn(4, 256, device=device)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def training(device):
    dense, x = network().to(device), torch.randn(4, 256, device=device)
    model = copy.deepcopy(dense)
    quanto.quantize(model, weights="qint4")
    floats = as_floats(frozen(copy.deepcopy(dense), "qint4"), dense)
    for each in (model, floats):
        each(x).square().sum().backward()
    for ours, expected in zip(model.parameters(), floats.parameters(), strict=True):
        assert_near(ours.grad[None], expected.grad[None], 1e-4)

    import peft

    adapted = peft.get_peft_model(
        frozen(network(), "qint4").to(device), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    adapted(x).sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in adapted.parameters() if p.requires_grad)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            adapted.merge_and_unload(safe_merge=safe_merge)
    model = frozen(network(), "qint8")
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model[0].weight.data.add_(1)
    model(x.cpu()).sum().backward()
    torch.optim.AdamW(model.parameters()).step()


def autograd_function(weights):
    """The module that has it, and its name there."""
    if quanto.__version__ == "0.2.4":
        return importlib.import_module("optimum.quanto.tensor.qtensor_func"), "QTensorLinear"
    file, name = (
        ("qbits", "QuantizedLinearFunction") if weights == "qint4" else ("qbytes", "WeightQBytesLinearFunction")
    )
    return importlib.import_module(f"optimum.quanto.tensor.weights.{file}"), name


def replaced_functions(device):
    """Whatever a program installs runs, and what it finds there and calls is ours."""
    x = torch.randn(2, 3, 256, device=device, requires_grad=True)
    for weights in ("qint8", "qint4"):
        model, (module, name) = (
            frozen(nn.Sequential(nn.Linear(256, 64)), weights).to(device),
            autograd_function(weights),
        )
        function, expected = getattr(module, name), model(x)
        (gradient,) = torch.autograd.grad(expected.square().sum(), x)
        for method in ("forward", "backward", "apply"):
            theirs = mock.Mock(wraps=getattr(function, method))
            with mock.patch.object(function, method, staticmethod(lambda *given, call=theirs: call(*given))):
                with mock.patch.object(ops, "linear", wraps=ops.linear) as ours:
                    out = model(x)
                assert_near(torch.autograd.grad(out.square().sum(), x)[0], gradient, 1e-5)
            assert (theirs.call_count, ours.call_count) == (1, 1), method
            assert torch.equal(out, expected)
        with mock.patch.object(module, name, SimpleNamespace(apply=lambda *_: "theirs")):
            assert model(x) == "theirs"

    weight = frozen(network(), "qint8").to(device)[0].weight
    with mock.patch.object(ops, "linear", wraps=ops.linear) as ours, torch.no_grad():
        out = torch.ops.quanto.qbytes_mm(x[0].detach(), weight._data, weight._scale)
    assert_near(out, x[0] @ weight.dequantize().T, 1e-5)
    assert ours.called


def unusual_tensors(device):
    """Each stands for what quanto's formula says, though no kernel takes it."""
    vector = torch.randn(10, device=device)
    for qtype in (quanto.qint2, quanto.qint4):
        if quanto.__version__ == "0.2.4":
            weight = quanto.quantize_weight(vector, qtype, 0)
        else:
            weight = quanto.quantize_weight(vector, qtype, 0, *quanto.MaxOptimizer()(vector, qtype, 0))
        assert torch.equal(weight.dequantize(), weight._scale * weight._data.unpack() - weight._shift)

    x = torch.randn(3, 256, device=device)
    changes = [
        lambda weight: {"_data": weight._data.float(), "_scale": weight._scale.float()},  # diffusers' float32 modules
        lambda weight: {"_scale": weight._scale[:1]},  # one scale for the layer
        lambda weight: {},
    ]
    for change in changes:
        layer = frozen(network(dtype=torch.bfloat16), "qfloat8").to(device)[0]
        vars(layer.weight).update(change(layer.weight))
        with torch.no_grad():
            out, matrix = layer(x), layer.weight._data.float() * layer.weight._scale
        assert out.dtype == layer.weight._scale.dtype
        assert_near(out, x @ matrix.T + layer.bias, 0.01)


def unaligned_int8_weights(device):
    codes = torch.ones(256 * 256 + 8, dtype=torch.int8, device=device)[8:].view(256, 256)
    x, scales = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((4, 256), (256, 1)))
    assert torch.ops.quanto.qbytes_mm(x, codes, scales).unique().tolist() == [256]


def assignments(device):
    x = torch.randn(3, 256, device=device)
    for weights in ("qint4", "qint8", "qfloat8"):
        model = frozen(network(), weights).to(device)
        weight, expected = model[0].weight, model(x)
        weight.data = weight.data.dequantize()
        weight.data.copy_(weight.dequantize())
        assert torch.equal(model(x), expected)
        with pytest.raises(RuntimeError, match="cannot be changed"):
            weight.data = weight.data.dequantize() + 1
        other = frozen(network(), "qfloat8_e5m2").to(device)[0].weight
        with pytest.raises(RuntimeError, match="cannot be changed"):
            weight.data.copy_(other)
        before = weight.dequantize()
        weight.data = weight.data.dequantize().to("cpu", torch.float64)
        torch.testing.assert_close(weight.dequantize(), before.to("cpu", torch.float64), atol=1e-7, rtol=0)
        weight.data = other.data
        assert torch.equal(weight.dequantize(), other.dequantize())

    nn.init.zeros_((model := network())[4].weight)
    weight = frozen(model, "qfloat8").to(device)[4].weight
    weight.data = weight.data.dequantize()
    assert torch.equal(model(x), model[4].bias.expand(3, -1))


def data_parallel(device):
    for weights in ("qint4", "qfloat8"):
        model = frozen(network(dtype=torch.bfloat16), weights).to(device)
        x = torch.randn(4, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
        expected = torch.cat([model(half) for half in x.chunk(2)])
        parallel = nn.DataParallel(model, [0, 0])
        with torch.no_grad():
            assert torch.equal(parallel(x), expected)
        out = parallel(x)
        assert torch.equal(out, expected)
        gradients = [torch.autograd.grad(each.sum(), (x, model[0].bias)) for each in (out, expected)]
        for ours, theirs in zip(*gradients, strict=True):
            assert_near(ours[None], theirs[None], 0.01)


def awq_and_marlin_layouts(device):
    """quanto's packers say where each weight lies."""
    from optimum.quanto.tensor.weights import awq, marlin

    library, x = quanto.get_extension("quanto_cpp").lib, torch.randn(5, 256, device=device)
    codes = torch.randint(16, (192, 256), dtype=torch.uint8, device=device)
    for groups in (1, 2):
        scale, addend = torch.rand(2, groups, 192, device=device)
        expected = x @ (codes.view(192, groups, -1) * scale.T[..., None] + addend.T[..., None]).view(192, 256).T
        permuted, out = map(marlin.marlin_permute, (scale, addend)), torch.empty_like(expected)
        library.marlin_gemm_f16i4(x, marlin.int4.packed.pack(codes), out, *permuted)
        assert_near(out, expected, 1e-5)
    with mock.patch.object(torch.Tensor, "device", torch.device("cuda")):  # the packer asserts it
        packed = awq.packed.pack_v2(codes)
    assert_near(library.awq_v2_gemm_f16i4(x, packed, scale, addend), expected, 1e-5)

    fp8, codes, scale = marlin.fp8.packed, torch.randn(192, 256, device=device).to(torch.float8_e4m3fn), scale[:1]
    packed = library.gptq_marlin_repack(fp8.pack_fp8_as_int32(codes.T), torch.empty(0), 256, 192, 8)
    assert torch.equal(fp8.MarlinF8PackedTensor.unpack(SimpleNamespace(_data=packed)).float(), codes.float())
    out = library.fp8_marlin_gemm(x, packed, marlin.marlin_permute(scale), None, 8)
    assert_near(out, x @ codes.float().T * scale, 1e-5)
    with pytest.raises(AttributeError, match=r"ninjaless stands in.*no 'gemm'"):
        library.gemm()


def awq_and_marlin_tensors(device):
    from optimum.quanto.tensor.weights import awq, marlin

    x = torch.randn(2, 5, 256, dtype=torch.float16, device=device)
    for kind in (awq.AWQWeightQBitsTensor, marlin.MarlinInt4WeightQBitsTensor, marlin.MarlinF8QBytesTensor):
        is_float8 = kind is marlin.MarlinF8QBytesTensor
        layer = frozen(network(dtype=torch.float16), "qfloat8" if is_float8 else "qint4").to(device)[0]
        plain = layer.weight.detach()
        if is_float8:
            weight = kind(plain.qtype, 0, plain.shape, plain.stride(), plain._data, plain._scale)
        else:
            weight = kind(
                plain.qtype, 0, 128, plain.shape, plain.stride(), plain._data.unpack(), plain._scale, plain._shift
            )
        assert_near(nn.functional.linear(x, weight, layer.bias), layer(x), 1e-3)


def t5(device):
    import transformers

    config = transformers.T5Config(
        vocab_size=500, d_ff=1024, num_layers=2, num_heads=6, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    )
    dense, tokens = transformers.T5ForConditionalGeneration(config).eval().bfloat16(), torch.randint(500, (2, 12))
    model = frozen(copy.deepcopy(dense), "qfloat8").to(device)
    with torch.no_grad():
        out = model(tokens.to(device), decoder_input_ids=tokens[:, :3].to(device)).logits
        assert_near(out, as_floats(model, dense.float())(tokens, decoder_input_ids=tokens[:, :3]).logits, 0.02)
    assert_runs_on_ours(model.lm_head, device, torch.bfloat16)


def small_llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=192,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


def llama_with_a_quantized_cache(device):
    import tempfile

    import transformers

    dense, tokens = small_llama(), torch.randint(3, 200, (1, 20), device=device)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dense.save_pretrained(folder)
        settings = transformers.QuantoConfig("int4")
        model = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=settings, device_map=device)
    assert_runs_on_ours(model.model.layers[0].mlp.up_proj, device, torch.float32)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    cache = {"cache_implementation": "quantized", "cache_config": {"backend": "quanto", "nbits": 4}}
    ours, expected = (
        model.generate(tokens, **options, **cache),
        as_floats(model, dense.to(device)).generate(tokens, **options),
    )
    assert_near(ours.logits[0], expected.logits[0], 1e-4)
    assert_near(ours.logits[1], expected.logits[1], 0.05)


def small_flux():
    import diffusers

    sizes = {
        "attention_head_dim": 64,
        "num_attention_heads": 2,
        "joint_attention_dim": 128,
        "pooled_projection_dim": 32,
    }
    return diffusers.FluxTransformer2DModel(
        1, 4, num_layers=1, num_single_layers=1, axes_dims_rope=[16, 24, 24], **sizes
    ).eval()


def run_flux(model, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 300, 4), (1, 20, 128), (1, 32), (1,), (300, 3), (20, 3)
    inputs = [torch.rand(shape, generator=generator).bfloat16().to(device, dtype) for shape in shapes]
    inputs[3].fill_(0.5)
    with torch.no_grad():
        return model(*inputs).sample


def flux(device, folder):
    import diffusers

    dense = small_flux().bfloat16()
    model = frozen(copy.deepcopy(dense), "qfloat8").to(device)
    assert_near(run_flux(model, device, torch.bfloat16), run_flux(as_floats(model, dense.float())), 0.02)

    dense.save_pretrained(Path(folder, "float"))
    for weights in ("int4", "float8"):
        model = type(dense).from_pretrained(Path(folder, "float"), quantization_config=diffusers.QuantoConfig(weights))
        model.save_pretrained(Path(folder, weights))
        expected = run_flux(model.to(device), device)
        assert torch.equal(run_flux(type(dense).from_pretrained(Path(folder, weights)).to(device), device), expected)
        with torch.device("meta"):
            ours = small_flux()
        quant.load(ours, Path(folder, weights), device=device)
        assert torch.equal(run_flux(ours, device), expected)


def wan_with_float32_modules(device, folder):
    """diffusers widens the float8 codes of the modules that it keeps in float32, as it reloads them."""
    import diffusers

    kind, folder = diffusers.WanTransformer3DModel, Path(folder, "wan")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32}
    kind(in_channels=4, out_channels=4, num_layers=1, **sizes).save_pretrained(folder / "float")
    settings = diffusers.QuantoConfig("float8")
    model = kind.from_pretrained(folder / "float", torch_dtype=torch.bfloat16, quantization_config=settings)
    model.save_pretrained(folder / "float8")
    reloaded = kind.from_pretrained(folder / "float8", torch_dtype=torch.bfloat16)
    video, text = (torch.randn(shape).to(device, torch.bfloat16) for shape in [(1, 4, 2, 8, 8), (1, 8, 16)])
    with torch.no_grad():
        outputs = [each.to(device)(video, torch.tensor([500], device=device), text)[0] for each in (reloaded, model)]
    assert_near(*outputs, 0.01)


def group_offloading(device):
    from diffusers.hooks import apply_group_offloading

    x = torch.randn(3, 256, device=device)
    for weights in ("qint4", "qfloat8"):
        for quantize in (frozen, quant.quantize):
            for options in ({}, {"record_stream": True}, {"low_cpu_mem_usage": True}):
                quantize(model := network(), weights)
                expected = model.to(device)(x)
                model.cpu()
                apply_group_offloading(model, device, offload_type="leaf_level", use_stream=True, **options)
                with torch.no_grad():
                    assert all(torch.equal(model(x), expected) for _ in range(3))
                assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


def without_its_extension():
    """It would take minutes to compile this one function."""
    quanto.get_extension("quanto_cpp")._lib = SimpleNamespace(unpack=_planes)


def _planes(packed, width):
    return torch.cat([packed // 2**bit % 2**width for bit in range(0, 8, width)])


def exchange_layers(folder):
    def make():
        layers = (
            nn.Conv2d(32, 6, 3),
            nn.Conv2d(6, 5, 2),
            nn.Conv2d(5, 1, 2),
            nn.Flatten(),
            nn.LayerNorm(16),
            nn.Linear(16, 160),
            nn.Linear(160, 7),
            nn.Linear(7, 1),
        )
        return nn.Sequential(*layers)

    own_folder, folder, x = Path(folder, "ours"), Path(folder, "theirs"), torch.randn(3, 32, 8, 8)
    folder.mkdir()
    for weights in quanto.qtypes:
        ours = make()
        theirs = copy.deepcopy(ours)
        quant.quantize(ours, weights)
        quant.save(ours, own_folder)
        # Copied, since Windows replaces no file that is still mapped.
        reloaded, saved = make(), copy.deepcopy(load_file(own_folder / "model.safetensors"))
        quanto.requantize(reloaded, dict(saved), json.loads((own_folder / "quantization_map.json").read_text()))
        assert_near(reloaded(x), ours(x), 1e-5)

        quanto.quantize(theirs, weights=weights)
        (folder / "quanto_qmap.json").write_text(json.dumps(quanto.quantization_map(theirs)))
        for same in (ours, theirs):  # saved before `freeze`, then after it
            save_file(theirs.state_dict(), folder / "model.safetensors")
            quant.load(loaded := make(), folder)
            assert_near(loaded(x), same(x), 1e-5)
            quanto.freeze(theirs)
        expected = bits(theirs.state_dict())
        different = [key for key, value in bits(saved).items() if value != expected[key]]
        assert all(key.startswith("2.") for key in different), (
            different
        )  # a lone group of a convolution is kept exactly

    class WithZeroPoint(quanto.MaxOptimizer):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs, zeropoint=True)

    x = torch.randn(3, 256)
    for options in ({"weights": "qint4", "optimizer": WithZeroPoint()}, {"weights": "qint8", "activations": "qfloat8"}):
        theirs = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 64))
        loaded = copy.deepcopy(theirs)
        quanto.quantize(theirs, **options)
        with quanto.Calibration(streamline=False), torch.no_grad():
            theirs(x)
        quanto.freeze(theirs)
        theirs[1].disable_output_quantization()
        save_file({key: tensor.clone() for key, tensor in theirs.state_dict().items()}, folder / "model.safetensors")
        (folder / "quanto_qmap.json").write_text(json.dumps(quanto.quantization_map(theirs)))
        quant.load(loaded, folder)
        assert_near(loaded(x), theirs(x), 1e-5)
    quant.save(loaded, own_folder)
    assert bits(load_file(own_folder / "model.safetensors")) == bits(theirs.state_dict())
    assert json.loads((own_folder / "quanto_qmap.json").read_text()) == quanto.quantization_map(theirs)


def exchange_wrappers(folder):
    import accelerate
    import diffusers

    class QuantizedFlux(quanto.QuantizedDiffusersModel):
        base_class = diffusers.FluxTransformer2DModel

    tokens = torch.randint(200, (1, 9))
    cases = [
        (small_llama, quanto.QuantizedModelForCausalLM, lambda model: model(tokens).logits, exclude)
        for exclude in (None, "lm_head")
    ] + [(small_flux, QuantizedFlux, lambda model: run_flux(model.forward), None)]
    for number, (make, wrapper, run, exclude) in enumerate(cases):
        for shard_bytes in (None, 100_000):
            ours, place = make(), Path(folder, f"{number}-{shard_bytes}")
            theirs = wrapper.quantize(copy.deepcopy(ours), weights="qint4", exclude=exclude)
            quant.quantize(ours, "int4", exclude=exclude)
            quant.save(ours, place / "ours", max_shard_bytes=shard_bytes)
            assert_near(run(wrapper.from_pretrained(str(place / "ours"))), run(ours), 1e-5)

            theirs.save_pretrained(place / "theirs")
            with accelerate.init_empty_weights():
                loaded = make()
            quant.load(loaded, place / "theirs")
            assert torch.equal(run(loaded), run(ours))
