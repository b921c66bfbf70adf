"""transformers' and diffusers' own `from_pretrained` and `save_pretrained`."""

import copy
import gc
import json
import shutil

import pytest
import torch

from ninjaless import quant
from tests.quant.problems import Problem, layer_of
from tests.quant.test_checkpoints import bits
from tests.quant.test_downloads import (
    CASES,
    DOWN,
    DOWNLOADS,
    assert_gives_logits,
    with_field,
    with_last,
    with_settings,
    without,
)

transformers, diffusers, accelerate = map(pytest.importorskip, ("transformers", "diffusers", "accelerate"))
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")

TOKENS = torch.arange(3, 9)[None]
Causal = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def restored_libraries(monkeypatch):
    for library in ("transformers", "diffusers"):
        registry = pytest.importorskip(f"{library}.quantizers.auto")
        classes = dict(registry.AUTO_QUANTIZATION_CONFIG_MAPPING)
        monkeypatch.setattr(registry, "AUTO_QUANTIZATION_CONFIG_MAPPING", classes)
        if quantos := classes.get("quanto"):
            monkeypatch.setattr(quantos, "from_dict", quantos.from_dict)


def qwen(tied=True):
    """Some of its layers have a bias."""
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **heads, tie_word_embeddings=tied))


def t5():
    """In float16 it keeps some layers in float32."""
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, d_model=64, d_ff=32, num_layers=1)
    )


def bert():
    """Its head's bias has two names."""
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2))


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 3, "sample_size": 4}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10)


def saved(model, folder):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 50  # biases start as zeros
    model.save_pretrained(folder, max_shard_size="200KB")
    return type(model)


def opened(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


@torch.no_grad()
def output(model, device="cpu"):
    if isinstance(model, diffusers.ModelMixin):
        image, step = torch.linspace(-1, 1, 64, device=device).view(1, 4, 4, 4), torch.tensor([3], device=device)
        return model(image.to(model.dtype), step, step).sample
    tokens = TOKENS.to(device)
    return model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[0]


def quantized_after(kind, folder, *arguments, device="cpu", dtype=torch.float32, **named):
    model = kind.from_pretrained(folder, torch_dtype=dtype).to(device)
    quant.quantize(model, *arguments, exclude="lm_head" if hasattr(model, "lm_head") else None, **named)
    return model


@pytest.mark.parametrize("make", [qwen, t5, dit])
def test_quantizing_while_loading_then_saving_and_reloading(make, device, tmp_path):
    kind, where = saved(make(), tmp_path / "float"), {"torch_dtype": torch.float16, "device_map": {"": device}}
    expected = quantized_after(
        kind, tmp_path / "float", "int4", "float8", group_size=32, device=device, dtype=torch.half
    )
    config = quant.Config("int4", "float8", group_size=32)
    model = opened(kind, tmp_path / "float", quantization_config=config, **where)
    assert bits(model.state_dict()) == bits(expected.state_dict())
    model.save_pretrained(tmp_path / "theirs", max_shard_size="50KB")
    quant.save(model, tmp_path / "ours")
    with pytest.raises(ValueError, match=r"ninjaless\.quant\.register\(\)"):
        kind.from_pretrained(tmp_path / "theirs")
    quant.register()
    quant.load(
        filled := quantized_after(kind, tmp_path / "float", device=device, dtype=torch.half), tmp_path / "theirs"
    )
    for again in (
        filled,
        copy.deepcopy(model),
        *(opened(kind, tmp_path / each, **where) for each in ("theirs", "ours")),
    ):
        assert bits(again.state_dict()) == bits(expected.state_dict())
        assert torch.equal(output(again, device), output(expected, device))
        assert repr(again) == repr(expected)
    model.dequantize().save_pretrained(tmp_path / "plain")
    assert "ninjaless" not in (tmp_path / "plain" / "config.json").read_text()


@pytest.mark.parametrize("case", CASES)
def test_a_download_opens_and_survives_saving(case, device, tmp_path):
    quant.register()
    assert_gives_logits(
        opened(Causal, DOWNLOADS / case, torch_dtype=torch.float16, device_map=device), case, torch.half
    )
    opened(Causal, DOWNLOADS / case, torch_dtype=torch.float32).save_pretrained(tmp_path)
    assert_gives_logits(opened(Causal, tmp_path, torch_dtype=torch.float32, device_map=device), case)


@pytest.mark.parametrize(("make", "blocks"), [(qwen, "model.layers"), (dit, "transformer_blocks")])
def test_offloading_to_the_cpu_and_to_disk(make, blocks, device, tmp_path):
    kind = saved(blank := make(), tmp_path / "float")
    expected = output(quantized_after(kind, tmp_path / "float", device=device), device)
    parts = {name.removesuffix(".weight") for name in blank.state_dict() if not name.startswith(blocks)}
    main = 0 if device == "cuda" else device
    places = dict.fromkeys([name for name, _ in blank.named_children()], main) if make is dit else {}
    places |= dict.fromkeys([*parts, "model.rotary_emb"], main) if make is qwen else {}
    places.pop(blocks, None)
    places |= {f"{blocks}.0": main, f"{blocks}.1": "cpu", f"{blocks}.2": "disk"}
    where = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model = opened(kind, tmp_path / "float", quantization_config=quant.Config(), **where)
    assert torch.equal(output(model, device), expected)
    are_offloaded = [all(each.is_meta for each in block.parameters()) for block in model.get_submodule(blocks)]
    assert are_offloaded == [False, device == "cuda", True]
    with pytest.raises(ValueError, match=f"has offloaded '{blocks}"):
        model.dequantize()
    assert torch.equal(output(model, device), expected)
    if make is qwen:  # diffusers cannot save any offloaded model
        model.save_pretrained(tmp_path / "saved")
        quant.register()
        assert torch.equal(output(opened(kind, tmp_path / "saved", **where), device), expected)
    del model
    gc.collect()
    assert not list(tmp_path.glob("offload/*/*.safetensors"))


def test_an_automatic_map_counts_the_quantized_size(tmp_path):
    kind = saved(qwen(), tmp_path)  # 800 KB in float, and 130 as int4
    expected = output(quantized_after(kind, tmp_path))
    options = {"quantization_config": quant.Config(), "device_map": "auto"}
    for budget, is_offloaded in (("250KB", False), ("110KB", True)):
        model = opened(kind, tmp_path, max_memory={"cpu": budget}, offload_folder=tmp_path / "offload", **options)
        assert any(each.is_meta for each in model.parameters()) == is_offloaded
        assert torch.equal(output(model), expected)
    with pytest.raises(ValueError, match="offload_folder is None"):
        kind.from_pretrained(tmp_path, max_memory={"cpu": "110KB"}, **options)


def test_the_head_is_quantized_only_when_named(tmp_path):
    kind = saved(qwen(tied=False), tmp_path)
    for include in (None, "*"):
        model = opened(kind, tmp_path, quantization_config=quant.Config(include=include, exclude="*.mlp.*"))
        assert isinstance(model.lm_head, quant.nn.QuantizedLinear) == bool(include)
        assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


@pytest.mark.parametrize("make", [qwen, t5])
def test_a_saved_head_that_was_tied(make, tmp_path):
    quant.quantize(model := make().eval(), "int8")
    quant.save(model, tmp_path)
    quant.register()
    assert torch.equal(output(opened(type(model), tmp_path)), output(model))


def loaded_empty(kind, folder):
    with accelerate.init_empty_weights():
        model = kind(transformers.AutoConfig.from_pretrained(folder))
    quant.load(model, folder)
    return model.eval()


@pytest.mark.parametrize("make", [bert, t5])
def test_load_ties_what_save_pretrained_stored_once(make, tmp_path):
    kind = saved(make(), tmp_path / "float")
    model = kind.from_pretrained(tmp_path / "float", quantization_config=quant.Config("int8"))
    model.save_pretrained(tmp_path / "int8")
    assert torch.equal(output(loaded_empty(kind, tmp_path / "int8")), output(model))


@pytest.mark.parametrize("max_shard_bytes", [None, 50_000])
def test_save_pretrained_over_what_save_wrote(max_shard_bytes, tmp_path):
    quant.quantize(old := qwen())
    quant.save(old, tmp_path, max_shard_bytes=max_shard_bytes)
    quant.register()
    model = Causal.from_pretrained(tmp_path)
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path)
    for again in (loaded_empty(type(old), tmp_path), Causal.from_pretrained(tmp_path)):
        assert torch.equal(output(again), output(model))


def test_save_records_the_dtype_that_the_model_has_now(tmp_path):
    model = quantized_after(saved(qwen(), tmp_path / "float"), tmp_path / "float", dtype=torch.float16)
    quant.save(model.to(torch.bfloat16), tmp_path / "int4")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "int4").torch_dtype == torch.bfloat16


def test_a_dequantized_head_keeps_its_bias_through_save_pretrained(tmp_path):
    quant.quantize(model := saved(bert(), tmp_path / "float").from_pretrained(tmp_path / "float"), "int8")
    quant.dequantize(model)
    model.save_pretrained(tmp_path / "plain")
    assert torch.equal(output(type(model).from_pretrained(tmp_path / "plain")), output(model))


def test_dequantizing_a_layer_that_accelerate_has_dispatched():
    quant.quantize(layer := torch.nn.Linear(32, 4))
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"))
    expected = layer(x := torch.randn(2, 32))
    quant.dequantize(layer)
    torch.testing.assert_close(layer(x), expected)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


def test_gpt2s_layers_are_said_to_stay_float():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2))
    with pytest.warns(UserWarning, match=r"^'transformer.h.0.attn.c_attn', .* and 1 more stay float: .* Conv1D"):
        quant.quantize(model)


def test_a_base_model_and_a_model_with_a_head_open_each_others_checkpoints(tmp_path):
    quant.register()
    case = "gptq-4bit-actorder"
    base = transformers.AutoModel.from_pretrained(DOWNLOADS / case, torch_dtype=torch.float32)
    base.save_pretrained(tmp_path)
    for folder in (DOWNLOADS / case, tmp_path):
        assert torch.equal(output(Causal.from_pretrained(folder, torch_dtype=torch.float32).model), output(base))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_last("g_idx", 99), "g_idx that does not put"),
        (without("qweight"), "down_proj.scales', which the model has no place"),
        (with_field("bias_scale", torch.ones(1)), "bias_scale', which the model has no place"),
        (with_field("bias", torch.ones(128)), "down_proj.bias', which the model has no place"),
        (with_settings(bits=3), "GPTQ with bits 3"),
        (with_settings(quant_method="quanto", weights="ninjaless", version=3), "format version 3"),
    ],
)
def test_a_damaged_download_raises(damage, message, tmp_path):
    damage(folder := shutil.copytree(DOWNLOADS / "gptq-4bit-actorder", tmp_path / "my modèle"))
    quant.register()
    with pytest.raises(ValueError, match=f"cannot load .*my modèle: .*{message}"):
        Causal.from_pretrained(folder)


@pytest.mark.parametrize("field", ["order", "shift"])
def test_a_lost_optional_tensor_is_noticed(field, tmp_path):
    quant.register()
    model = Causal.from_pretrained(DOWNLOADS / "gptq-8bit")
    problem = Problem("int8", 0, 128, 256, model.dtype, bias=False, group=32, zero_points=True, act_order=True)
    model.model.layers[0].mlp.down_proj = layer_of(problem)
    model.save_pretrained(tmp_path)
    without(field)(tmp_path)
    for load in (Causal.from_pretrained, lambda folder: loaded_empty(type(model), folder)):
        with pytest.raises(ValueError, match=f"lacks '{DOWN}.{field}'"):
            load(tmp_path)
    state = model.state_dict()
    del state[f"{DOWN}.{field}"]
    assert model.load_state_dict(state, strict=False).missing_keys == [f"{DOWN}.{field}"]


def test_a_config_that_does_not_fit_raises(tmp_path):
    with pytest.raises(ValueError, match="weights is 'int3'"):
        quant.Config("int3")
    kind = saved(qwen(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 51}))
    with pytest.raises(ValueError, match=r"has shape \(50, 64\) there and \(51, 64\)"):
        kind.from_pretrained(tmp_path, quantization_config=quant.Config())


def test_other_methods_are_left_alone_until_register():
    classes = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    quant.Config()
    assert classes["gptq"] is transformers.GPTQConfig
    quant.register()
    assert type(classes["quanto"].from_dict({"quant_method": "quanto", "weights": "int8"})) is transformers.QuantoConfig


@pytest.mark.parametrize("route", ["from_pretrained", "load"])
def test_generate_compiles_the_model(route, device):
    quant.register()
    folder, graphs = DOWNLOADS / "gptq-4bit-actorder", []
    if route == "load":
        quant.load(
            model := Causal.from_config(transformers.AutoConfig.from_pretrained(folder)).eval(), folder, device=device
        )
    else:
        model = Causal.from_pretrained(folder, device_map=device)
    config = transformers.CompileConfig(fullgraph=True, backend=lambda graph, *_, **__: graphs.append(graph) or graph)
    config._compile_all_devices = True
    options = {"inputs": TOKENS.to(device), "max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": "static"}
    torch.compiler.reset()
    assert torch.equal(
        model.generate(**options, compile_config=config), model.generate(**options, disable_compile=True)
    )
    assert sum("quantized_linear" in str(node.target) for node in graphs[0].graph.nodes) == 7
