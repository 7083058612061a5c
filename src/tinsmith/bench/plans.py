"""Whole runs of `tinsmith finetune` beside their plans.

Memory does not depend on the weights' values, so they are zeros, in a file that takes no space.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tinsmith.bench.harness import Request, Row, Table, gib, in_subprocess
from tinsmith.bench.models import LLAMA_1B, LLAMA_8B, MISTRAL, MIXTURE, Workload
from tinsmith.bench.whole_run import IN_BACKWARD, QLORA, lay_out, phases
from tinsmith.models.published import PUBLISHED

_STEPS = 3
_KEEPING = {"activation_checkpointing": "off"}
_Case = tuple[Workload, dict[str, Any]]
_ON_A_GPU: list[tuple[str, Workload, dict[str, Any]]] = [
    ("in full, not checkpointed", LLAMA_1B[0], _KEEPING),
    ("in full, in backward", MISTRAL, IN_BACKWARD | {"keep_checkpoints": 0}),
    *(("NF4", each, QLORA) for each in (LLAMA_8B[0], MIXTURE, *(Workload(name, 1, 2048) for name in PUBLISHED))),
]
_ON_A_CPU: list[tuple[str, Workload, dict[str, Any]]] = [
    ("in full", Workload("tiny", 1, 256), {}),
    ("in full, not checkpointed", Workload("SmolLM2-135M", 2, 512), _KEEPING),
    ("in full, in backward", Workload("SmolLM2-135M", 1, 512), IN_BACKWARD),
    ("NF4", Workload("SmolLM2-135M", 1, 1024), QLORA),
    ("NF4", Workload("Llama-3.2-1B", 1, 256), QLORA),
]


def run(request: Request) -> Iterator[Table]:
    def measure(case: _Case) -> Row:
        with request.folder() as folder:
            options = lay_out(folder, case[0]) | case[1]
            write_zeros(options["model"] / "model.safetensors", case[0].shapes())
            plan = request.plan(**options)
            request.require_memory(plan["total_bytes"])
            request.require_disk(2 * (plan["weights_bytes"] + plan["state_bytes"]) * ("method" not in options))
            options |= {"steps": _STEPS, "out": folder / "run"}
            *_, whole = in_subprocess(phases, request, "finetune", ["finetune"], options)
        total = whole.figures.get("GiB reserved", 0) + whole.figures["GiB on the host"]
        totals = {"GiB in all": round(total, 2), "GiB planned in all": gib(plan["total_bytes"])}
        return Row(figures={"GiB planned": gib(plan["peak_bytes"])} | whole.figures | totals)

    cases = _ON_A_CPU if request.device.type == "cpu" else _ON_A_GPU
    rows = request.rows(measure, {f"{workload}, {manner}": (workload, options) for manner, workload, options in cases})
    yield Table(f"Whole runs of {_STEPS} steps, checkpointed unless a row says otherwise; NF4 is LoRA on that", rows)


def write_zeros(path: Path, shapes: dict[str, torch.Size]) -> None:
    """A safetensors file whose bf16 tensors are one hole."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * shape.numel()]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
