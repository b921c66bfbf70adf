"""Unmodified libraries on the stand-in for flash-attn, with tiny random models, beside their own SDPA.

Each needs a process of its own, since they look for flash-attn once, as they are imported.
"""

import copy
import functools
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ninjaless.attention import dense
from tests.accuracy import overall_error

FLASH, LENGTHS, VOCABULARY = "flash_attention_2", [23, 9, 16], 64
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}


def assert_as_good_as_sdpa(results_of, flash, sdpa, exact):
    """`results_of` gives tensors by name. The first two models are in float16, and the last is SDPA in float32."""
    with mock.patch.object(dense, "attend", wraps=dense.attend) as attend:
        actual = results_of(flash)
    assert attend.called
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        theirs = results_of(sdpa)  # not cuDNN's: torch's default choice has given FLUX NaN gradients on an H100
    for name, expected in results_of(exact).items():
        error, allowed = (overall_error(each[name], expected.double()) for each in (actual, theirs))
        assert error < 2 * allowed, f"{name}: the error is {error:.2e}, and SDPA's is {allowed:.2e}"


def with_gradients(model, out):
    model.zero_grad()
    out.float().sin().sum().backward()
    return {"output": out.detach(), "gradients": torch.cat([each.grad.flatten() for each in model.parameters()])}


def three_models(auto_class, config, device):
    models = []
    for implementation in (FLASH, "sdpa"):
        torch.manual_seed(0)
        model = auto_class.from_config(
            copy.deepcopy(config), attn_implementation=implementation, torch_dtype=torch.float16
        )
        models.append(model.to(device))
    return *models, copy.deepcopy(models[1]).float()


def batch(device):
    """Token ids, and a mask with the padding on the right."""
    ids = torch.randint(3, VOCABULARY, (len(LENGTHS), max(LENGTHS)))
    return ids.to(device), (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).to(device)


def padded(ids, mask, model):
    return with_gradients(model, model(input_ids=ids, attention_mask=mask.long()).logits[mask])


def language_model(device, name, **settings):
    import transformers

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        name, **SIZES, **heads, **settings, initializer_range=0.1, use_cache=False
    )
    flash, *others = three_models(transformers.AutoModelForCausalLM, config, device)
    if "sliding_window" in settings and transformers.__version__.startswith("4.53."):
        flash.config.sliding_window -= 1  # that release gives flash-attn a window one key longer than SDPA's
    ids, mask = batch(device)
    for each in (mask, torch.ones_like(mask)):
        assert_as_good_as_sdpa(functools.partial(padded, ids, each), flash, *others)

    def packed(model):
        if model is not flash:
            return padded(ids, mask, model)
        positions = (mask.cumsum(1) - 1)[mask]
        return with_gradients(model, model(input_ids=ids[mask][None], position_ids=positions[None]).logits[0])

    assert_as_good_as_sdpa(packed, flash, *others)

    for prompts in (mask.flip(1).long(), torch.ones_like(ids)):
        assert_as_good_as_sdpa(functools.partial(generated, ids, prompts, {}), flash.eval(), *others)


def generated(ids, mask, chosen, model, steps=5):
    """The first model decodes from its cache. The others score its tokens, so that no near tie can part them."""
    if not chosen:
        options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(
            ids, attention_mask=mask, max_new_tokens=steps, min_new_tokens=steps, pad_token_id=0, **options
        )
        chosen["ids"] = result.sequences[:, :-1]
        return {"logits": torch.stack(result.logits, 1)}
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    with torch.no_grad():
        logits = model(chosen["ids"], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return {"logits": logits[:, -steps:]}


def llama(device):
    language_model(device, "llama")


def mistral(device):
    language_model(device, "mistral", sliding_window=8)


def modernbert(device):
    """In transformers 4 it subclasses RotaryEmbedding, and turns its qkv in place inside an autograd function."""
    import transformers

    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    settings = {"num_attention_heads": 4, "local_attention": 8, "initializer_range": 0.1, "reference_compile": False}
    config = transformers.AutoConfig.for_model(
        "modernbert", **SIZES, **special, **settings, repad_logits_with_grad=True
    )
    models = three_models(transformers.AutoModelForMaskedLM, config, device)
    assert_as_good_as_sdpa(functools.partial(padded, *batch(device)), *models)


def flux(device):
    import diffusers

    torch.manual_seed(0)
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2, **sizes
    )
    model = model.to(device).half()
    flash, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    inputs = {
        "hidden_states": torch.randn(2, 40, 8) * 3,
        "encoder_hidden_states": torch.randn(2, 7, 16) * 3,
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.randint(9, (40, 3)),
        "txt_ids": torch.zeros(7, 3),
    }

    def results_of(backend, each):
        each.set_attention_backend(backend if each is flash else "native")
        given = {name: tensor.half().to(device, each.dtype) for name, tensor in inputs.items()}
        return with_gradients(each, each(**given).sample)

    for backend in ("flash", "flash_varlen"):
        assert_as_good_as_sdpa(functools.partial(results_of, backend), flash, model, exact)
