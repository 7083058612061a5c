"""Held-out loss after the same fine-tune with torch's AdamW and with Tinsmith's.

    python benchmarks/quality.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt

Every variant sees the same batches, learning rates and clipping, through the loop that `tinsmith finetune` uses.
Each prints one line of JSON when it ends, so variants may as well run as separate processes.
"""

import argparse
import json
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tinsmith.data.sources import read_source
from tinsmith.integrations.causal_lm import quieten
from tinsmith.training.language.task import load_language_task
from tinsmith.training.loop import held_out_loss, train, trainable_parameters
from tinsmith.training.optimizers import OptimizerFactory, make_optimizer
from tinsmith.training.schedule import Schedule
from tinsmith.training.settings import Settings

REPORT_EVERY = 20


class ClippedTorchAdamW(torch.optim.AdamW):
    """torch's AdamW with the clipping that Tinsmith's has built in."""

    def __init__(self, parameters: list[torch.nn.Parameter], settings: Settings) -> None:
        super().__init__(parameters, lr=settings.lr, weight_decay=0.0, fused=True)
        self.max_grad_norm = settings.clipping_norm or math.inf
        self.last_grad_norm: float | None = None

    def step(self) -> None:
        parameters = self.param_groups[0]["params"]
        self.last_grad_norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm).item()
        if math.isfinite(self.last_grad_norm):
            super().step()


@dataclass(frozen=True)
class Variant:
    dtype: str
    state_bits: int
    factory: OptimizerFactory


VARIANTS = {
    "torch-fp32": Variant("fp32", 32, ClippedTorchAdamW),
    "torch-bf16": Variant("bf16", 16, ClippedTorchAdamW),
    "tinsmith-8bit": Variant("bf16", 8, make_optimizer),
    "tinsmith-4bit": Variant("bf16", 4, make_optimizer),
}


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def measure(name: str, common: Settings, held_out_tokens: int) -> dict[str, Any]:
    variant = VARIANTS[name]
    settings = replace(common, dtype=variant.dtype, state_bits=variant.state_bits)
    started = time.perf_counter()
    task = load_language_task(settings, read_source(settings.data), held_out_tokens)
    parameters = list(trainable_parameters(task).values())
    optimizer = variant.factory(parameters, settings)
    before = held_out_loss(task, settings.batch_size)
    print(f"{name}: held-out loss before {before}", file=sys.stderr)
    tokens = skipped = 0
    for record in train(task, optimizer, Schedule(settings, task.row_count())):
        tokens += record.tokens
        skipped += record.skipped
        if record.step % REPORT_EVERY == 0:
            print(f"{name}: step {record.step}, loss {record.loss}", file=sys.stderr)
    held_out = task.batch(range(task.row_count(held_out=True)), held_out=True) if before is not None else None
    return {
        "variant": name,
        "held_out_before": before,
        "held_out_after": held_out_loss(task, settings.batch_size),
        "state_bytes_per_parameter": state_bytes(optimizer) / sum(parameter.numel() for parameter in parameters),
        "held_out_targets": held_out.target_count if held_out else 0,
        "trained_tokens": tokens,
        "skipped_steps": skipped,
        "model": settings.model,
        "data": settings.data.name,
        **{key: getattr(settings, key) for key in ("steps", "lr", "batch_size", "seq_len", "seed")},
        "max_grad_norm": settings.clipping_norm,
        "precision": str(task.precision),
        "torch": torch.__version__,
        "seconds": round(time.perf_counter() - started),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--held-out-tokens", type=int, default=8192, help="at most a tenth of the data is held out")
    parser.add_argument("--record", type=Path, help="also append the results to this JSON Lines file")
    options = vars(parser.parse_args())
    names, held_out_tokens, record = (options.pop(key) for key in ("variants", "held_out_tokens", "record"))
    quieten()
    for name in names:
        line = json.dumps(measure(name, Settings(**options), held_out_tokens))
        print(line, flush=True)
        if record:
            with record.open("a", encoding="utf-8") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
