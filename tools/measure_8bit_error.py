"""The error of 8-bit attention on real layers' q, k and v. From the repository's root:

python -m tools.measure_8bit_error capture FOLDER PHOTO.jpg SPEECH.wav TEXT.txt   # anywhere; downloads three models
python -m tools.measure_8bit_error measure FOLDER                                 # on the GPU; prints the manual's rows

The speech is 16-bit mono at 16 kHz. NINJALESS_AS_ARCH chooses an older card's kernel.
"""

import functools
import statistics
import sys
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import ninjaless
from ninjaless.attention import dense_attention
from ninjaless.runtime.device import hopper_obstacle

MEAN_COSINE, WORST_COSINE = 0.999, 0.99
TEXT_TOKENS = 768


def layers_of(model, inputs):
    """Each layer's q, k and v with heads last, and its settings."""
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as spy:
        torch.no_grad()(model)(inputs)
    found, key_heads = [], getattr(model.config, "num_key_value_heads", None)
    for (q, k, v, *_), named in spy.call_args_list:
        repeats = k.shape[1] // key_heads if key_heads else 1
        tensors = [each.transpose(1, 2).bfloat16().contiguous() for each in (q, k[:, ::repeats], v[:, ::repeats])]
        found.append((tensors, {"is_causal": named.get("is_causal", False), "scale": named.get("scale")}))
    return found


def capture(folder, photo, speech, text):
    from PIL import Image
    from transformers import AutoFeatureExtractor, AutoModel, AutoTokenizer

    pixels = torch.tensor(np.array(Image.open(photo).convert("RGB").resize((518, 518)))) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with wave.open(speech) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
    dino, whisper, smol = "facebook/dinov2-small", "openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs = {
        dino: pixels.permute(2, 0, 1)[None],
        whisper: AutoFeatureExtractor.from_pretrained(whisper)(
            samples, sampling_rate=16000, return_tensors="pt"
        ).input_features,
        smol: torch.tensor([AutoTokenizer.from_pretrained(smol).encode(Path(text).read_text("utf-8"))[:TEXT_TOKENS]]),
    }
    for name, given in inputs.items():
        model = AutoModel.from_pretrained(name).float()
        torch.save(layers_of(model.encoder if name == whisper else model, given), Path(folder, f"{Path(name).name}.pt"))


def compared(path, tensors, settings):
    """The cosine similarity to float64, and the relative error."""
    attend = functools.partial(dense_attention, *tensors, **settings, precision="8bit")
    with ninjaless.force_path(path):
        assert ninjaless.which_path(attend).path == path
        actual = attend().double().flatten()
    heads_first = [each.double().transpose(1, 2) for each in tensors]
    exact = functional.scaled_dot_product_attention(*heads_first, **settings, enable_gqa=True).transpose(1, 2).flatten()
    return float(functional.cosine_similarity(actual, exact, 0)), float((actual - exact).norm() / exact.norm())


def measure(folder):
    path = "triton-8bit" if hopper_obstacle(torch.device("cuda", 0)) else "hopper-8bit"
    for file in sorted(Path(folder).glob("*.pt")):
        cosines, errors = zip(*[compared(path, *layer) for layer in torch.load(file, "cuda")], strict=True)
        mean, worst = statistics.mean(cosines), min(cosines)
        print(
            f"| {file.stem} | `{path}` | {mean:.5f} | {worst:.5f} | {statistics.mean(errors):.1%} | {max(errors):.1%} |"
        )
        assert mean >= MEAN_COSINE
        assert worst >= WORST_COSINE


if __name__ == "__main__":
    {"capture": capture, "measure": measure}[sys.argv[1]](*sys.argv[2:])
