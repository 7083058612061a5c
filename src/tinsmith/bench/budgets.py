"""Whole runs of `tinsmith finetune` within the memory that Metal grants a Mac: their speed, and all that they hold."""

import json
import shutil
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from tinsmith.allocators import OVERHEADS, metal_share
from tinsmith.bench.harness import Request, Row, Table, check, gib, in_subprocess
from tinsmith.bench.models import LLAMA_8B, MISTRAL, Workload, largest_that_fits
from tinsmith.bench.whole_run import IN_BACKWARD, QLORA, lay_out, phases
from tinsmith.sizes import GIB, MIB

Contender = tuple[int | None, dict[str, Any]]  # the Mac's memory in GiB, if there is a limit, and the run's options

_STEPS, _WARM_UPS = 10, 4
_AUTO = {"activation_checkpointing": "auto"}
_ADAFACTOR = {"optimizer": "adafactor", **_AUTO}
_FULL: dict[str, Contender] = {
    "8-bit AdamW in backward, no limit": (None, IN_BACKWARD | {"keep_checkpoints": 0}),
    "Adafactor, 24 GB": (24, _ADAFACTOR),
    "Adafactor on int8 weights, 16 GB": (16, _ADAFACTOR | {"quantize": "int8"}),
}
_ADAPTED: dict[str, Contender] = {
    "every layer recomputed, 24 GB": (24, QLORA),
    "as few as need be, 24 GB": (24, QLORA | _AUTO),
}


def full(request: Request) -> Iterator[Table]:
    yield _table(request, "in full", MISTRAL, _FULL)


def adapted(request: Request) -> Iterator[Table]:
    yield _table(request, "LoRA on NF4", LLAMA_8B[1], _ADAPTED)


def _table(request: Request, manner: str, wanted: Workload, contenders: dict[str, Contender]) -> Table:
    workload, note = largest_that_fits(request.device, wanted)
    steps = _WARM_UPS + (request.steps or _STEPS - _WARM_UPS)
    with request.folder() as folder:
        weights = sum(shape.numel() for shape in workload.shapes().values()) * request.dtype.itemsize
        request.require_disk(weights * (3 if contenders is _FULL else 1))
        common: dict[str, Any] = lay_out(folder, workload) | {"steps": steps, "out": folder / "run"}
        workload.save_random(common["model"], request.device, request.dtype)

        def measure(contender: Contender) -> Row:
            mac, options = contender
            limit = mac and metal_share(mac * GIB)
            shutil.rmtree(common["out"], ignore_errors=True)
            row = in_subprocess(_run_within, request, limit, common | options)
            records = [json.loads(line) for line in (common["out"] / "metrics.jsonl").read_text().splitlines()]
            check([each["skipped"] for each in records] == [False] * steps, "a step was skipped or lost")
            speed = statistics.median(each["tokens_per_second"] for each in records[_WARM_UPS:])
            return Row(figures={"tokens/s": speed} | row.figures)

        return Table(f"Whole runs, {workload}, {manner}", request.rows(measure, contenders), note=note)


def _run_within(request: Request, limit: int | None, options: dict[str, Any]) -> Row:
    """For a process of its own. A card's allocator gets what the host's process leaves of the limit."""
    if limit:
        options = options | {"memory_limit": f"{limit // MIB}MB"}
        if request.device.type == "cuda":
            whole = torch.cuda.get_device_properties(request.device).total_memory
            torch.cuda.set_per_process_memory_fraction((limit - OVERHEADS["cuda"].process) / whole)
    figures = phases(request, "finetune", ["finetune"], options)[-1].figures
    held = {unit: figures[unit] for unit in ("GiB reserved", "GiB on the host") if unit in figures}
    planned = request.plan(**options | {"out": options["out"].with_name("unused")})["total_bytes"]
    return Row(figures=held | {"GiB in all": round(sum(held.values()), 2), "GiB planned": gib(planned)})
