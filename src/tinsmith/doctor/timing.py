"""The benchmarks of single ops, with only Tinsmith's rows and torch's own. No time is a failure; a wrong result is."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pkgutil import resolve_name

from tinsmith.bench import BENCHMARKS
from tinsmith.bench.harness import Table
from tinsmith.doctor import Context, Finding, Part
from tinsmith.doctor.commands import on_the_kernels, request_for
from tinsmith.doctor.self_tests import place_under_test

# Each benchmark, with words from the names of its rows.
_ROWS = {
    "machine": (),
    "optimizer": ("tinsmith 8-bit", "tinsmith 4-bit", "Lion, 8-bit", "tinsmith's Adafactor", "torch fused"),
    "gradients": ("tinsmith", "torch"),
    "attention": ("tinsmith", "torch's choice"),
    "rope": ("tinsmith", "eager torch", "complex"),
    "rms_norm": ("tinsmith", "torch"),
    "glu": ("tinsmith", "torch"),
    "gated_delta": ("tinsmith",),  # one of them is in plain torch
    "causal_conv": ("tinsmith", "torch"),
    "loss": ("tinsmith", "fp32 softmax"),
    "quantized": ("tinsmith", "16-bit", "plain torch"),
    "experts": ("tinsmith", "torch"),
    "kv_cache": ("tinsmith", "torch"),
}


def parts(_context: Context) -> Iterator[Part]:
    for name in _ROWS:
        yield Part(f"timing {name}", f"{__name__}:measure", (name,))


def measure(context: Context, name: str) -> Iterator[Finding]:
    place = place_under_test()
    if place.emulate:
        yield {"skipped": "the emulator has no device's speed"}
        return
    request = replace(request_for(context, place.device), only=_ROWS[name])
    with on_the_kernels():
        yield from map(finding_of, resolve_name(f"tinsmith.bench.{BENCHMARKS[name].function}")(request))


def finding_of(table: Table) -> Finding:
    """torch may lack an op on this device, and that is no fault here. If the two disagree, one of them is wrong."""
    rows = [{key: value for key, value in asdict(row).items() if value} for row in table.rows]
    faults = [
        f"{row.name}: {row.note}"
        for row in table.rows
        if row.note.startswith("wrong") or (row.name.startswith("tinsmith") and row.milliseconds is None)
    ]
    return {"table": table.title, "rows": rows} | ({"failure": "\n".join(faults)} if faults else {})
