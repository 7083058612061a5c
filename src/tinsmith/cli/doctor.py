"""`tinsmith doctor`: the self-tests, to paste into a bug, or a longer report in a file. It exits 1 if one fails."""

import argparse
import contextlib
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith import cli
from tinsmith.backends import current_backend
from tinsmith.cli.options import path_argument
from tinsmith.errors import UsageError
from tinsmith.messages import note, printable

if TYPE_CHECKING:
    from tinsmith.doctor.report import Entry

_LOG_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON, with whole compiler logs")
    form.add_argument(
        "--report",
        type=path_argument,
        metavar="FILE",
        help="also fine-tune, measure memory and time each op, and write it all to this new file; takes minutes",
    )
    parser.add_argument("--only", action="append", metavar="TEXT", help="only parts that are named so; repeatable")


def run(arguments: argparse.Namespace) -> int:
    if arguments.report:
        return _report(arguments.report, arguments.only or [])
    if arguments.only:
        raise UsageError("--only chooses among the parts of a report", "add --report FILE, or leave it out")

    from tinsmith.doctor.self_tests import examine

    print("compiling and testing every kernel; the first time takes a minute or so", file=sys.stderr)
    report = examine()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    failed = any(op["failures"] for device in report["devices"] for op in device["ops"].values())
    return 1 if failed or report["library"]["error"] or report["mps_error"] else 0


def _report(path: Path, only: list[str]) -> int:
    from tinsmith.doctor.report import Report

    current_backend()  # a mistake in its variable would otherwise be every part's failure
    report = Report(path, cli.main, only)
    note(f"this takes a few minutes and downloads nothing; {path} is kept up to date meanwhile")
    with contextlib.closing(report.run()) as entries:
        for entry in entries:
            print(printable(_line(entry)), flush=True)
    failed = [entry["name"] for entry in report.entries if entry["status"] == "failed"]
    print(f"\nfailed: {', '.join(failed)}" if failed else "\nall passed")
    print(printable(f"{path} has the report, without your paths or names; please send it"))
    return 0 if report.passed else 1


def _line(entry: "Entry") -> str:
    key = {"failed": "failure", "skipped": "skipped"}.get(entry["status"], "summary")
    remark = next((each[key] for each in entry["findings"] if each.get(key)), "")
    remark = remark[0] if isinstance(remark, list) else remark
    return f"{entry['name']:34} {entry['status']:8}{entry['seconds']:4.0f} s  {remark}".rstrip()


def _lines(report: dict[str, Any]) -> Iterator[str]:
    facts = report["versions"] | report["settings"] | {"back end": report["backend"]}
    library = report["library"]
    facts["C++ library"] = library["error"] or f"loaded, using {library['cpu_isa']}"
    if report["mps_error"]:
        facts["mps"] = report["mps_error"]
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
