"""Quantize a small chat model in several ways, and print its perplexity and an answer for each. Needs transformers."""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ninjaless import quant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--windows", type=int, default=8, help="how many runs of 512 tokens to score")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
original = AutoModelForCausalLM.from_pretrained(arguments.model).to(device, dtype)

# Prose that every Python has: the language reference behind `help()`.
text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "specialnames")).split())
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : 512 * arguments.windows].to(device)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)

for weights, activations in [(None, None), ("int8", None), ("float8", None), ("float8", "float8"), ("int4", None)]:
    model = copy.deepcopy(original)
    if weights:
        quant.quantize(model, weights, activations, exclude="lm_head")
    with torch.inference_mode():
        losses = torch.stack([model(window[None], labels=window[None]).loss for window in tokens.split(512)])
        answer = model.generate(**prompt.to(device), max_new_tokens=12, do_sample=False)[0, prompt.input_ids.shape[1] :]
    name = f"{weights or 'unquantized'}{', float8 activations' if activations else ''}"
    print(f"{name:28} perplexity {losses.mean().exp():6.2f}  {tokenizer.decode(answer, skip_special_tokens=True)!r}")
