"""Peak memory and tokens/s of LoRA on NF4 weights, beside peft with bitsandbytes and Liger.

    python benchmarks/adapter_step.py --model llama-8b --seq-len 8192

The architectures are real; the weights and tokens are random, in bf16. Every stack has rank 16 on all linear layers
but the head, and checkpoints each layer. Each prints one line of JSON.
"""

import argparse
import gc
import importlib.util
import json
from typing import Any

import peft
import torch
from stepping import add_workload, measure_steps, random_model
from torch import nn

import tinsmith
from tinsmith.integrations.causal_lm import checkpoint_activations

RANK = 16
STACKS = {
    "tinsmith": "tinsmith.quantize, tinsmith.patch and Tinsmith's 8-bit AdamW",
    "native": "the same with Tinsmith's attention kernel forced, as on a Mac",
    "fp32": "as tinsmith, with the fp32 adapters that peft makes by default",
    "lokr": "as tinsmith, with LoKr at factor 8 in place of LoRA",
    "peers": "bitsandbytes, Liger and torch's fused AdamW",
}


def quantize_with_peers(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in model.model.layers.named_modules():
        if type(layer) is nn.Linear:
            packed = Linear4bit(*layer.weight.shape[::-1], False, torch.bfloat16, quant_type="nf4", device="meta")
            packed.weight = Params4bit(layer.weight.data, False, quant_type="nf4", module=packed)
            model.model.layers.set_submodule(name, packed.to(model.device))
    model.is_loaded_in_4bit = True  # which makes peft use its layers for bitsandbytes


def build(stack: str, options: argparse.Namespace) -> tuple[nn.Module, torch.optim.Optimizer]:
    if stack == "peers":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = random_model(options)
    if stack == "peers":
        quantize_with_peers(model)
    else:
        tinsmith.quantize(model, "nf4")
    checkpoint_activations(model)
    shared = {"r": RANK, "target_modules": "all-linear"}
    adapter = peft.LoraConfig(lora_alpha=2 * RANK, **shared)
    if stack == "lokr":
        adapter = peft.LoKrConfig(alpha=2 * RANK, decompose_factor=8, **shared)
    model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=stack == "fp32").train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if stack == "peers":
        for parameter in trained:
            parameter.data = parameter.data.bfloat16()
        return model, torch.optim.AdamW(trained, lr=1e-5, fused=True)
    tinsmith.patch(model)
    return model, tinsmith.optim.AdamW(trained, lr=1e-5)


def measure(stack: str, options: argparse.Namespace) -> dict[str, object]:
    model, optimizer = build(stack, options)
    with tinsmith.use_backend("native" if stack == "native" else "auto"):
        return {"stack": stack, **measure_steps(model, optimizer, options)}


def main() -> None:
    stacks = "\n".join(f"{name}: {meaning}" for name, meaning in STACKS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=stacks, formatter_class=argparse.RawTextHelpFormatter)
    add_workload(parser, "llama-8b", batch_size=1, seq_len=8192)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    options = parser.parse_args()
    has_peers = all(importlib.util.find_spec(name) for name in ("bitsandbytes", "liger_kernel"))
    # Liger changes transformers for the whole process, so the peers go last.
    for stack in sorted(options.stacks, key="peers".__eq__):
        if stack == "peers" and not has_peers:
            print(json.dumps({"stack": stack, "skipped": "bitsandbytes and liger-kernel are not both installed"}))
            continue
        print(json.dumps(measure(stack, options)), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
