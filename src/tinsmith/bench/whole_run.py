"""Peak memory of `tinsmith finetune`, of resuming it and of exporting its adapter, phase by phase."""

import contextlib
import json
import random
import shutil
import string
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tinsmith.bench.harness import Request, Row, Table, check, in_subprocess
from tinsmith.bench.measuring import peaks
from tinsmith.bench.models import LLAMA_8B, MISTRAL, Workload, largest_that_fits
from tinsmith.devices import release_cache
from tinsmith.language import task
from tinsmith.models.files.tensor_files import write_shards
from tinsmith.models.from_scratch import open_config
from tinsmith.training import run
from tinsmith.training.storage.saving import Saver

_PHASES = {
    "loading": (task, "build_model"),
    "restoring": (run, "restore"),
    "writing a checkpoint": (Saver, "save"),
    "writing final/": (task.LanguageTask, "save"),
}
_STEPS = 2
_BATCHES_OF_TEXT = 12
_DISK_BYTES_PER_PARAMETER = 8.1  # two models and a checkpoint, or one with the state
QLORA = {"method": "lora", "quantize": "nf4"}
IN_BACKWARD = {"max_grad_norm": 0, "step_in_backward": "on"}


def full(request: Request) -> Iterator[Table]:
    yield _measure(request, "in full, 8-bit state", (MISTRAL,), IN_BACKWARD)


def offloaded(request: Request) -> Iterator[Table]:
    with request.folder() as state:  # from scratch, so that the disk need not hold the first weights as well
        options = IN_BACKWARD | {"offload_dir": state}
        yield _measure(request, "from scratch, 8-bit state on disk", (MISTRAL,), options, "--from-scratch")


def adapted(request: Request) -> Iterator[Table]:
    yield _measure(request, "LoRA on NF4", LLAMA_8B, QLORA)


def lay_out(folder: Path, workload: Workload) -> dict[str, Any]:
    """Writes a run's data, and its model but for the weights. Returns its options."""
    model, data = folder / "model", folder / "data.txt"
    workload.config().save_pretrained(model)
    open_config(None).tokenizer.save_pretrained(model)  # a token for each byte
    letters = _BATCHES_OF_TEXT * workload.rows * workload.length - 1  # the end token fills the last row
    data.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=letters)))
    sizes = {"seq_len": workload.length, "batch_size": workload.rows, "activation_checkpointing": "on"}
    return {"model": model, "data": data, "eval_every": 0, **sizes}  # so that no best/ takes space on the disk


def _measure(request: Request, manner: str, sizes: tuple[Workload, ...], options: dict[str, Any], *flags: str) -> Table:
    workload, note = largest_that_fits(request.device, *sizes)
    with request.folder() as folder:
        shapes, out = workload.shapes(), folder / "run"
        count = sum(shape.numel() for shape in shapes.values())
        request.require_disk(count * (4.1 if "method" in options else _DISK_BYTES_PER_PARAMETER))
        options = options | lay_out(folder, workload)
        if not flags:
            write_shards(options["model"], _random_weights(shapes, request.device), 2 * count)
        planned = request.planned(*flags, **options)
        release_cache(request.device)
        first = options | {"steps": _STEPS, "out": out}
        rows = in_subprocess(phases, request, "finetune", ["finetune", *flags], first)
        rows[-1].figures |= planned
        shutil.rmtree(out / "final")  # which, with one checkpoint only, spares the disk
        further = {"steps": _STEPS + 1, "keep_checkpoints": 0, "out": out}
        resumed = in_subprocess(phases, request, "resume", ["finetune", "--resume"], further)
        rows += [row for row in resumed if "checkpoint" not in row.name]
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        check([step["skipped"] for step in steps] == [False] * (_STEPS + 1), "a step was skipped or lost")
        rows.append(Row("the second step", figures={"s": round(steps[1]["seconds"], 1)}))
        if "method" in options:
            rows += in_subprocess(phases, request, "export", ["export", out], {"out": folder / "merged"})
    return Table(f"A whole run, {workload}, {manner}, checkpointed", rows, note=note)


def _random_weights(shapes: dict[str, torch.Size], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    for name, shape in shapes.items():
        yield name, torch.empty(shape, device=device).normal_(float(len(shape) == 1), 0.02).bfloat16().cpu()


def phases(request: Request, name: str, arguments: list[object], options: dict[str, Any]) -> list[Row]:
    """For a process of its own. The last row is that of the whole command."""
    rows: list[Row] = []

    @contextlib.contextmanager
    def phase(label: str) -> Iterator[None]:
        started = time.perf_counter()
        with peaks(request.device) as peak:
            yield
        rows.append(Row(label, figures=peak.figures(with_host=True) | {"s": round(time.perf_counter() - started, 1)}))

    with contextlib.ExitStack() as stack:
        for label, (owner, attribute) in _PHASES.items():
            measured = phase(f"{name}: {label}")(getattr(owner, attribute))
            stack.enter_context(mock.patch.object(owner, attribute, measured))
        with phase(f"{name}: in all"):
            request.tinsmith(*arguments, **options)
    return rows
