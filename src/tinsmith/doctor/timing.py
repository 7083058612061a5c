"""The benchmarks of single ops, with only Tinsmith's rows and torch's own. No time is a failure; a wrong result is."""

import json
from collections.abc import Iterator
from typing import Any

from tinsmith.doctor import Context, Finding, Part
from tinsmith.doctor.commands import on_the_kernels, request_for
from tinsmith.doctor.self_tests import place_under_test

# Each benchmark, with what `--only` is given.
_ROWS = {
    "machine": (),
    "optimizer": ("tinsmith 8-bit", "tinsmith 4-bit", "torch fused"),
    "attention": ("tinsmith", "torch's choice"),
    "rope": ("tinsmith", "eager torch", "complex"),
    "rms_norm": ("tinsmith", "torch"),
    "glu": ("tinsmith", "torch"),
    "gated_delta": ("tinsmith",),  # one of them is in plain torch
    "causal_conv": ("tinsmith", "torch"),
    "loss": ("tinsmith", "fp32 softmax"),
    "quantized": ("tinsmith", "16-bit"),
}


def parts(_context: Context) -> Iterator[Part]:
    for name in _ROWS:
        yield Part(f"timing {name}", f"{__name__}:measure", (name,))


def measure(context: Context, name: str) -> Iterator[Finding]:
    place = place_under_test()
    if place.emulate:
        yield {"skipped": "the emulator has no device's speed"}
        return
    with on_the_kernels():
        only = (f"--only={text}" for text in _ROWS[name])
        lines = request_for(context, place.device).tinsmith("bench", name, "--json", *only).splitlines()
        yield from (finding_of(json.loads(line)) for line in lines)


def finding_of(table: dict[str, Any]) -> Finding:
    """torch may lack an op on this device, and that is no fault here. If the two disagree, one of them is wrong."""
    rows = [{key: value for key, value in row.items() if value} for row in table["rows"]]
    faults = [] if rows else [table["note"]]
    for row in table["rows"]:
        is_ours = row["name"].startswith("tinsmith")
        if row["note"].startswith("wrong") or (is_ours and row["milliseconds"] is None):
            faults.append(f"{row['name']}: {row['note']}")
    return {"table": table["title"], "rows": rows} | ({"failure": "\n".join(faults)} if faults else {})
