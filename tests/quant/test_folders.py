"""A checkpoint's folder among other files and other loaders."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ninjaless import quant
from tests.processes import ROOT
from tests.quant.test_checkpoints import GOLDEN, bits, network


def quantized(weights="int4"):
    quant.quantize(model := network(), weights)
    return model


def assert_holds(folder, model, blank=None):
    quant.load(loaded := blank or network(), folder)
    assert bits(loaded.state_dict()) == bits(model.state_dict())


def assert_refused(model, folder, name):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(FileExistsError, match=rf"holds .*{name}.*give another folder"):
        quant.save(model, folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def prior():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "num_layers": 1, "embedding_dim": 8}
    return pytest.importorskip("diffusers").PriorTransformer(**sizes)


@pytest.mark.parametrize("max_shard_size", ["20KB", "1GB"])
def test_the_float_model_is_not_saved_over(max_shard_size, tmp_path):
    (model := llama()).save_pretrained(tmp_path, max_shard_size=max_shard_size)
    quant.quantize(model)
    assert_refused(model, tmp_path, "model.safetensors")


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "model.safetensors.index.json",
        "model.fp16.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors.index.fp16.json",
        "quantization_map.json",
    ],
)
def test_no_file_of_another_checkpoint_is_replaced_or_hidden(name, tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / name)
    assert_refused(quantized(), tmp_path, name)


def test_quantos_own_checkpoint_is_not_saved_over(tmp_path):
    assert_refused(quantized(), shutil.copytree(GOLDEN / "qint4_fp32", tmp_path / "theirs"), "model.safetensors")


def test_a_diffusers_model_does_not_go_beside_other_weights(tmp_path):
    quant.quantize(model := prior())
    quant.save(quantized(), tmp_path / "plain")
    assert_refused(model, tmp_path / "plain", "model.safetensors")
    quant.save(model, tmp_path / "diffusers")
    shutil.copy(tmp_path / "plain" / "model.safetensors", tmp_path / "diffusers")
    assert_holds(tmp_path / "diffusers", model, prior())


def test_configs_without_weights(tmp_path):
    quant.quantize(model := llama())
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    assert_refused(model, tmp_path, "config.json")
    model.config.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_length": 7}')
    quant.save(model, tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"max_length": 7}
    assert_holds(tmp_path, model, llama())


def test_our_own_checkpoint_is_replaced_however_old_or_damaged(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "data" / "released" / "0.1.0" / "checkpoint", tmp_path / "old")
    quant.save(quantized(), folder)
    assert [file.name for file in folder.glob("model*")] == ["model.safetensors"]
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    quant.save(model := quantized("int8"), folder, max_shard_bytes=np.int64(20_000))
    assert_holds(folder, model)


@pytest.mark.parametrize("make", [llama, prior])
def test_from_pretrained_raises_and_a_model_built_from_the_config_is_whole(make, tmp_path):
    quant.quantize(model := make())
    quant.save(model, tmp_path / "quantized")
    kind = type(model)
    with pytest.raises(ValueError, match=r"ninjaless\.quant\.load"):
        kind.from_pretrained(tmp_path / "quantized")
    if make is llama:
        blank = kind(kind.config_class.from_pretrained(tmp_path / "quantized"))
    else:
        blank = kind.from_config(kind.load_config(tmp_path / "quantized"))
    assert_holds(tmp_path / "quantized", model, blank)
    quant.dequantize(blank)
    blank.save_pretrained(tmp_path / "float")
    assert bits(kind.from_pretrained(tmp_path / "float").state_dict()) == bits(blank.state_dict())


def test_from_pretrained_raises_for_a_part_of_the_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    quant.quantize(model := transformers.CLIPModel(config))
    quant.save(model, tmp_path)
    with pytest.raises(ValueError, match=r"ninjaless\.quant\.load"):
        transformers.CLIPTextModel.from_pretrained(tmp_path)
    assert_holds(tmp_path, model, blank := transformers.CLIPModel(type(config).from_pretrained(tmp_path)))
    assert "quantization_config" not in blank.config.to_json_string()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    quant.save(model := quantized(), "~/model")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert_holds("~/model", model)
    (tmp_path / "home").rename("~")
    assert_holds("./~/model", model)


def test_macos_attribute_files_are_ignored(tmp_path):
    for old, new in [("model.safetensors", "flux.safetensors"), ("quantization_map.json", "flux_qmap.json")]:
        shutil.copy(GOLDEN / "qint4_fp32" / old, tmp_path / new)
        (tmp_path / f"._{new}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    quant.load(expected := network(), GOLDEN / "qint4_fp32")
    assert_holds(tmp_path, expected)


def test_a_folder_that_is_none(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError, match="which is a file; give a folder"):
        quant.save(quantized(), tmp_path / "file")
    with pytest.raises(TypeError, match="folder is None"):
        quant.save(quantized(), None)
