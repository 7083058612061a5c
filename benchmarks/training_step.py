"""Peak memory and tokens/s of whole steps of a full fine-tune, beside the peers.

    python benchmarks/training_step.py --model mistral-7b --batch-size 1 --checkpoint

The architectures are real; the weights and tokens are random, in bf16. Each stack prints one line of JSON.
"""

import argparse
import gc
import json

import torch
from stepping import add_workload, measure_steps, random_model
from torch import nn

import tinsmith
from tinsmith.integrations.causal_lm import checkpoint_activations

RATE = 1e-5
# The model's kernels, then the AdamW, then whether that steps in the backward pass. Liger changes transformers for the
# whole process, so its stacks come last.
STACKS = (
    "patched+4bit+backward",
    "patched+8bit+backward",
    "patched+8bit",
    "patched+torch",
    "plain+torch",
    "liger+torch",
    "liger+flashoptim+backward",
    "liger+bitsandbytes",
)


def make_optimizer(name: str, model: nn.Module, in_backward: bool) -> torch.optim.Optimizer:
    if name == "torch":
        return torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    if name == "bitsandbytes":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=RATE)
    if name == "flashoptim":
        import flashoptim

        optimizer = flashoptim.FlashAdamW(model.parameters(), lr=RATE)
        release = flashoptim.enable_gradient_release(model, optimizer) if in_backward else None
    else:
        optimizer = tinsmith.optim.AdamW(model.parameters(), lr=RATE, state_bits=int(name.removesuffix("bit")))
        release = tinsmith.optim.step_in_backward(optimizer) if in_backward else None
    optimizer.release = release  # removed after the measurement, or its hooks would keep the model alive
    return optimizer


def measure(stack: str, options: argparse.Namespace) -> dict[str, object]:
    kernels, optimizer_name, *in_backward = stack.split("+")
    if kernels == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = random_model(options)
    if kernels == "patched":
        tinsmith.patch(model)
    if options.checkpoint:
        checkpoint_activations(model)
    optimizer = make_optimizer(optimizer_name, model, bool(in_backward))
    figures = measure_steps(model, optimizer, options)
    if in_backward:
        optimizer.release.remove()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_workload(parser, "llama-1b", batch_size=4, seq_len=2048)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--checkpoint", action="store_true", help="recompute each layer in the backward pass")
    options = parser.parse_args()
    for stack in sorted(options.stacks, key=STACKS.index):
        try:
            figures = measure(stack, options)
        except ModuleNotFoundError as error:
            figures = {"skipped": f"{error.name} is not installed"}
        print(json.dumps({"stack": stack, **figures}), flush=True)
        gc.collect()  # torch's optimizers hold reference cycles


if __name__ == "__main__":
    main()
