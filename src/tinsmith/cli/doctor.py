"""`tinsmith doctor`: one report to paste into a bug. It exits 1 if a kernel does not work."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

_LOG_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, with whole compiler logs")


def run(arguments: argparse.Namespace) -> int:
    from tinsmith.doctor import examine

    print("compiling and testing every kernel; the first time takes a minute or so", file=sys.stderr)
    report = examine()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    failed = any(op["failures"] for device in report["devices"] for op in device["ops"].values())
    return 1 if failed or report["library"]["error"] else 0


def _lines(report: dict[str, Any]) -> Iterator[str]:
    facts = report["versions"] | report["settings"] | {"back end": report["backend"]}
    library = report["library"]
    facts["C++ library"] = library["error"] or f"loaded, using {library['cpu_isa']}"
    for name, value in facts.items():
        yield f"{name:14} {value or 'none'}"
    for device in report["devices"]:
        yield (
            f"\n{device['device']}: {device['name']}, {device['usable_bytes'] / 2**30:.1f} GiB usable, "
            f"{'fast' if device['fast_bf16'] else 'no fast'} bf16 matmuls"
        )
        for name, op in device["ops"].items():
            tried = op["passed"] + len(op["failures"])
            tests = f"{op['passed']} of {tried} self-tests passed" if tried else ""
            yield f"  {name:22} {op['backend']:9} {tests}".rstrip()
            if op["failures"]:
                yield textwrap.indent("failed: " + "; ".join(op["failures"]), "    ")
                log = next(iter(op["failures"].values())).splitlines()[:_LOG_LINES]
                yield textwrap.indent("\n".join(log), "    | ")
