"""What `tinsmith plan` expects of a run, beside what `tinsmith finetune` then takes. No difference is a failure."""

import json
from collections.abc import Iterator
from typing import Any

from tinsmith.allocators import swap_in_use
from tinsmith.bench.measuring import peaks
from tinsmith.bench.models import Workload
from tinsmith.bench.plans import write_zeros
from tinsmith.bench.whole_run import lay_out
from tinsmith.doctor import Context, Finding, Part, machine
from tinsmith.doctor.commands import on_the_kernels, request_for
from tinsmith.doctor.self_tests import place_under_test
from tinsmith.sizes import show_size

# On a Mac, each is planned at under 3.6 GiB in all, so it fits those of 8 GB and GitHub's.
RUNS: dict[str, tuple[Workload, dict[str, Any]]] = {
    "full": (Workload("SmolLM2-135M", 1, 1024), {"activation_checkpointing": "off"}),
    "qlora": (Workload("Llama-3.2-1B", 1, 1024), {"method": "lora", "quantize": "nf4"}),
}
_ON_A_CPU = Workload("SmolLM2-135M", 1, 256)
_STEPS = 3


def parts(_context: Context) -> Iterator[Part]:
    for name in RUNS:
        yield Part(f"memory {name}", f"{__name__}:measure", (name,), is_alone=not place_under_test().emulate)


def measure(context: Context, name: str) -> Iterator[Finding]:
    """Memory does not depend on the weights' values, so they are zeros, in a file that takes no space."""
    place, (workload, options) = place_under_test(), RUNS[name]
    if place.emulate:
        yield {"skipped": "the emulator has no device's memory"}
        return
    if place.device.type == "cpu":
        workload = _ON_A_CPU
    request, out = request_for(context, place.device), context.scratch / "run"
    options = lay_out(context.scratch, workload) | options | {"dtype": "bf16", "held_out": 0, "keep_checkpoints": 0}
    write_zeros(options["model"] / "model.safetensors", workload.shapes())
    plan = request.plan(**options)
    yield {"run": str(workload), "planned": {key: size for key, size in plan.items() if key.endswith("_bytes")}}
    if not plan["fits"]:
        yield {"skipped": "by its plan, the run does not fit"}
        return

    swap_before = swap_in_use()
    with on_the_kernels(), peaks(place.device) as peak:
        request.tinsmith("finetune", **options, steps=_STEPS, out=out)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    footprint = machine.peak_footprint()
    total, planned = footprint or peak.reserved + peak.host, plan["total_bytes"]
    yield {
        "summary": f"{workload}: {show_size(planned)} planned, {show_size(total)} held",
        "measured": {
            "total_bytes": total,
            "allocated_bytes": None if peak.on_host else peak.allocated,
            "reserved_bytes": None if peak.on_host else peak.reserved,
            "resident_bytes": peak.host,
            "footprint_bytes": footprint,
            "swap_growth_bytes": max(swap_in_use(), *(step["swap_bytes"] for step in steps)) - swap_before,
        },
        "step_seconds": [round(step["seconds"], 3) for step in steps],
    }
    if any(step["skipped"] for step in steps):
        yield {"failure": "a step was skipped, because its loss or its gradient was not finite"}
