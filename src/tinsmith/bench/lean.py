"""What Adafactor and int8 weights learn and forget, beside fp32 AdamW. Each way is tried at three rates."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.bench.quality import torch_adamw
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError
from tinsmith.language.task import load_language_task
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss, train, trainable_parameters
from tinsmith.training.schedule import Schedule

_RATES = (2.5e-5, 1e-4, 4e-4)
_STEPS, _LENGTH = 150, 256
_HELD_OUT_TOKENS = 1 << 15
_WINDOWS, _WINDOWS_AT_ONCE = 128, 8
_ADAFACTOR = {"optimizer": "adafactor", "dtype": "bf16"}
_WAYS: dict[str, dict[str, Any]] = {
    "torch's AdamW, fp32": {"dtype": "fp32"},
    "Adafactor, bf16": _ADAFACTOR,
    "Adafactor, int8": _ADAFACTOR | {"quantize": "int8"},
}


def run(request: Request) -> Iterator[Table]:
    if len(request.data) < 2:
        raise UsageError("lean needs --data twice: something to learn, and then general text")
    *learnt, general = request.data
    text, steps = replace(request, data=[general]).text(), request.steps or _STEPS
    for path in learnt:
        case = "conversations" if read_source(path).stats.has_answers else "text"
        length = None if case == "conversations" else _LENGTH
        common = Settings(request.demo.model, path, steps=steps, seq_len=length, device=str(request.device))
        ways = itertools.product(_WAYS.items(), _RATES)
        contenders = {f"{name}, {rate:g}": replace(common, lr=rate, **options) for (name, options), rate in ways}
        rows = request.rows(functools.partial(_measure, text), contenders)
        yield Table(f"{Path(common.model).name} after {steps} steps on {path.name}", rows, case)


def _measure(general: str, settings: Settings) -> Row:
    task = load_language_task(settings, read_source(settings.data), _HELD_OUT_TOKENS)
    parameters = list(trainable_parameters(task).values())
    make = torch_adamw if settings.optimizer == "adamw" else make_optimizer
    tokens = torch.tensor(task.encoder.tokenizer(general, verbose=False).input_ids, device=task.precision.device)
    check(len(tokens) >= _LENGTH, "the general text is too short")
    windows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    windows = windows[:: -(-len(windows) // _WINDOWS)]

    @torch.no_grad()
    def losses(moment: str) -> dict[str, Any]:
        held_out = held_out_loss(task, settings.batch_size)
        check(held_out is not None, "nothing is held out, or its loss is not finite")
        with task.precision.computing():
            parts = windows.split(_WINDOWS_AT_ONCE)
            total = sum(len(each) * float(task.model(each, labels=each, use_cache=False).loss) for each in parts)
        return {f"held out, {moment}": held_out, f"general, {moment}": total / len(windows)}

    before = losses("before")
    records = list(train(task, make(parameters, settings), Schedule(settings, task.row_count())))
    check(not any(each.skipped for each in records), "a step was skipped")
    return Row(figures=before | losses("after"))
