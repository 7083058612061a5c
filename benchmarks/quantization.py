"""The perplexity of a pretrained model with its linear layers quantised, by Tinsmith and by bitsandbytes.

python benchmarks/quantization.py TEXT_FILE [--model ID] [--windows N]
"""

import argparse
import copy
import functools
import math
from pathlib import Path

import torch
import transformers

import tinsmith
from tinsmith.nn.quantization import packable_layers, weight_of

WINDOW = 1024


def unquantised(model):
    return 16.0


def ours(model, scheme):
    layers = packable_layers(model).values()
    tinsmith.quantize(model, scheme)
    return 8 * sum(layer.packed.nbytes for layer in layers) / sum(layer.weight.numel() for layer in layers)


def peer(model, quantise_scales):
    """The same layers get the values that bitsandbytes' NF4 would compute with."""
    from bitsandbytes import functional

    stored = weights = 0
    for layer in packable_layers(model).values():
        weight = weight_of(layer)
        codes, state = functional.quantize_4bit(
            weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=quantise_scales
        )
        weight.copy_(functional.dequantize_4bit(codes, state))
        stored += codes.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if quantise_scales else 0)
        weights += weight.numel()
    return 8 * stored / weights


CONTENDERS = {
    "unquantised": unquantised,
    "tinsmith int8": functools.partial(ours, scheme="int8"),
    "tinsmith nf4": functools.partial(ours, scheme="nf4"),
    "bitsandbytes nf4, quantised scales": functools.partial(peer, quantise_scales=True),
    "bitsandbytes nf4, fp32 scales": functools.partial(peer, quantise_scales=False),
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, help=f"of {WINDOW} tokens, spread over the text; all by default")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    device = tinsmith.device(arguments.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    count = min(arguments.windows or len(windows), len(windows))
    windows = windows[torch.arange(count) * len(windows) // count].to(device)
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    print(f"{arguments.model}, bf16, {windows.numel():,} tokens")
    for name, quantise in CONTENDERS.items():
        model = copy.deepcopy(original)
        bits = quantise(model)
        losses = [float(model(window[None], labels=window[None], use_cache=False).loss) for window in windows]
        print(f"{name:36} {bits:6.3f} bits a weight, perplexity {math.exp(sum(losses) / count):.3f}", flush=True)


if __name__ == "__main__":
    main()
