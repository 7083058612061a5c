"""Held-out loss after the same fine-tune of a pretrained model, with torch's AdamW and with Tinsmith's.

All see the same batches, rates and clipping, through the loop that `tinsmith finetune` uses.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tinsmith.bench.request import Request, check
from tinsmith.bench.tables import Row, Table
from tinsmith.data.dataset import HELD_OUT_TOKENS
from tinsmith.data.sources import read_source
from tinsmith.language.task import load_language_task
from tinsmith.models.opening import open_model
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss, train, trainable_parameters
from tinsmith.training.schedule import Schedule

# The weights' dtype, and the bits of Tinsmith's state or None for torch's AdamW.
VARIANTS: dict[str, tuple[str, int | None]] = {
    "torch-fp32": ("fp32", None),
    "torch-bf16": ("bf16", None),
    "tinsmith-8bit": ("bf16", 8),
    "tinsmith-4bit": ("bf16", 4),
}


def run(request: Request) -> Iterator[Table]:
    files, steps = open_model(request.demo.model), request.steps or 200
    for path, source in [(path, read_source(path)) for path in request.data]:
        case, length = ("conversations", 256) if source.stats.has_answers else ("text", 128)
        length = min(length, files.context_length or length)
        settings = Settings(files.location, path, steps=steps, batch_size=2, seq_len=length, device=str(request.device))
        rows = request.rows(functools.partial(_row, settings), {name: name for name in VARIANTS})
        yield Table(f"Held-out loss of {files.location} on {path.name}, before and after {steps} steps", rows, case)


def _row(settings: Settings, variant: str) -> Row:
    result = measure(variant, settings)
    check(result["held_out_after"] is not None, "its held-out loss is not finite")
    return Row(figures={"loss before": result["held_out_before"], "loss after": result["held_out_after"]})


def measure(variant: str, settings: Settings, held_out_tokens: int = HELD_OUT_TOKENS) -> dict[str, Any]:
    dtype, bits = VARIANTS[variant]
    settings = replace(settings, dtype=dtype, state_bits=bits or (32 if dtype == "fp32" else 16))
    task = load_language_task(settings, read_source(settings.data), held_out_tokens)
    parameters = list(trainable_parameters(task).values())
    optimizer = make_optimizer(parameters, settings) if bits else _clipped_torch_adamw(parameters, settings)
    before = held_out_loss(task, settings.batch_size)
    check(before is not None, "nothing is held out, or its loss is not finite; give --data more")
    records = list(train(task, optimizer, Schedule(settings, task.row_count())))
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    held_out = range(task.row_count(held_out=True))
    return {
        "held_out_before": before,
        "held_out_after": held_out_loss(task, settings.batch_size),
        "state_bytes_per_parameter": sum(each.nbytes for each in state) / sum(each.numel() for each in parameters),
        "held_out_targets": task.batch(held_out, held_out=True).target_count if held_out else 0,
        "trained_tokens": sum(record.tokens for record in records),
        "skipped_steps": sum(record.skipped for record in records),
        "precision": str(task.precision),
    }


def _clipped_torch_adamw(parameters: list[torch.nn.Parameter], settings: Settings) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, settings.clipping_norm or math.inf)

    optimizer = torch.optim.AdamW(parameters, lr=settings.lr, weight_decay=0.0, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer
