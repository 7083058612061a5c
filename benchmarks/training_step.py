"""The stacks of `tinsmith bench step` at any size, in bf16 and in one process. Each prints one line of JSON."""

import argparse
import gc
import json

import torch

from tinsmith import devices
from tinsmith.bench.models import Workload
from tinsmith.bench.stacks import FULL
from tinsmith.bench.step import StepBenchmark

MODELS = {"tiny": "tiny", "llama-1b": "Llama-3.2-1B", "mistral-7b": "Mistral 7B"}
STACKS = {
    "plain+torch": FULL["transformers + torch's AdamW"],
    "patched+torch": FULL["tinsmith + torch's AdamW"],
    "patched+8bit": FULL["tinsmith, 8-bit"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-1b")
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--checkpoint", action="store_true", help="recompute each layer in the backward pass")
    parser.add_argument("--device")
    options = parser.parse_args()
    device = devices.device(options.device)
    workload = Workload(MODELS[options.model], options.batch_size, options.seq_len)
    benchmark = StepBenchmark(workload, device, torch.bfloat16, options.checkpoint, options.steps)
    for stack in options.stacks:
        benchmark.reference = result = benchmark.measure(STACKS[stack])
        figures = {
            "last_loss": round(result.last_loss, 4),
            "peak_gib": result.row.figures.get("GiB allocated"),
            "tokens_per_second": round(result.row.figures["tokens/s"]),
        }
        print(json.dumps({"stack": stack, **figures, "device": devices.device_name(device)}), flush=True)
        gc.collect()  # torch's optimizers hold reference cycles


if __name__ == "__main__":
    main()
