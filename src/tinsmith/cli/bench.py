"""`tinsmith bench`: this machine's figures beside those of the installed peers."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tinsmith import __version__, cli
from tinsmith.backends import current_backend
from tinsmith.bench import BENCHMARKS, LONG, QUICK
from tinsmith.cli import demo
from tinsmith.cli.model_options import locate
from tinsmith.cli.options import path_argument, with_defaults
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from tinsmith.bench.harness import Request, Table

_PEERS = (
    "transformers",
    "diffusers",
    "peft",
    "trl",
    "bitsandbytes",
    "liger-kernel",
    "flashoptim",
    "torchao",
    "unsloth",
    "fla-core",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(
        "\n".join([heading, *(f"  {name:20}{each.summary}" for name, each in group.items())])
        for heading, group in (("run by default:", QUICK), ("run when named:", LONG))
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="benchmarks from the lists below")
    parser.add_argument("--device", help="mps, cuda, cuda:N or cpu; the best one by default")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each table")
    parser.add_argument("--save", type=path_argument, metavar="FILE", help="also append those objects to this file")
    parser.add_argument("--only", action="append", metavar="TEXT", help="only rows that are named so; repeatable")
    parser.add_argument("--steps", type=int, metavar="N", help="steps to take, or windows of text to score")
    parser.add_argument("--data", action="append", type=path_argument, metavar="PATH", help="to learn; repeatable")
    parser.add_argument("--model", metavar="ID|DIR", help=f"where real weights are needed (default: {demo.MODEL})")
    parser.add_argument("--scratch", type=path_argument, metavar="DIR", help="for large files (default: the system's)")


def run(arguments: argparse.Namespace) -> int:
    names = arguments.names or list(QUICK)
    _check(arguments, names)
    model = locate(arguments.model) if arguments.model else demo.MODEL
    import torch

    from tinsmith import devices
    from tinsmith.bench.harness import Request, gib

    current_backend()  # a mistake in its variable would otherwise be every row's failure
    device = devices.device(arguments.device)
    machine = f"{devices.device_name(device)}, torch {torch.__version__}"
    if device.type == "cpu":
        machine += f", {torch.get_num_threads()} threads"
    settings = with_defaults(demo.OPTIONS | {"model": model, "device": str(device)})
    data, only = arguments.data or (), arguments.only or ()
    request = Request(device, cli.main, settings, data, arguments.steps, only, arguments.scratch)
    if not arguments.json:
        memory = gib(devices.usable_memory(device))
        print(f"tinsmith {__version__} on {machine}, {memory} GiB usable, {platform.platform(terse=True)}\n")
    is_empty = True
    for name in names:
        print(f"measuring {name} on {machine}", file=sys.stderr)
        for table in _tables(name, request):
            is_empty &= not table.rows and table.title != name  # which is how one that failed is titled
            peers = _versions(table)
            line = json.dumps({"benchmark": name, "machine": machine, "peers": peers, **dataclasses.asdict(table)})
            if arguments.save:
                with arguments.save.open("a", encoding="utf-8") as file:
                    print(line, file=file)
            print(line if arguments.json else _text(table, peers), flush=True)
    if is_empty and only:
        raise UsageError(f"no row has {' or '.join(map(repr, only))} in its name", "check --only, or leave it out")
    return 0


def _check(arguments: argparse.Namespace, names: list[str]) -> None:
    """Before anything has taken minutes."""
    for name in names:
        if name not in BENCHMARKS:
            raise UsageError(f"there is no benchmark named {name!r}", f"choose from: {', '.join(BENCHMARKS)}")
        if BENCHMARKS[name].data and not arguments.data:
            raise UsageError(f"{name} needs --data: {BENCHMARKS[name].data}")
    for option in ("steps", "model", "data"):
        readers = [name for name, each in BENCHMARKS.items() if option in (*each.options, each.data and "data")]
        if getattr(arguments, option) is not None and not set(readers) & set(names):
            raise UsageError(f"--{option} is only for {', '.join(readers)}", "name one of those, or leave it out")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    for path in arguments.data or ():
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {path}", "check the path that --data was given")
    if arguments.scratch and not (os.access(arguments.scratch, os.W_OK) and arguments.scratch.is_dir()):
        raise UsageError(f"cannot write in {arguments.scratch}", "give --scratch a folder that exists")
    if arguments.save:
        try:
            arguments.save.open("a").close()
        except OSError as error:
            raise UsageError(f"cannot write {arguments.save}: {error.strerror}", "give --save another file") from error


def _tables(name: str, request: "Request") -> Iterator["Table"]:
    """A benchmark that fails is reported, and the next one runs."""
    from tinsmith.bench.harness import Table, failure_note

    try:
        function = resolve_name(f"tinsmith.bench.{BENCHMARKS[name].function}")
        if "transformers" in sys.modules:
            resolve_name("tinsmith.models.opening:silence_logging")()
        yield from function(request)
    except UsageError:
        raise
    except Exception as error:
        yield Table(name, [], note=failure_note(error))


def _versions(table: "Table") -> str:
    """Of the peers that have figures in it."""
    found, names = [], {word for row in table.rows if row.cells() for word in re.findall(r"\w+", row.name.lower())}
    for peer in _PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found += [f"{peer} {importlib.metadata.version(peer)}"] if peer.partition("-")[0] in names else []
    return ", ".join(found)


def _text(table: "Table", peers: str) -> str:
    lines = [f"{table.title} ({peers})" if peers else table.title, *([f"  {table.note}"] if table.note else [])]
    for row in table.rows:
        cells = [f"{value:>8} {unit}" for unit, value in row.cells().items()]
        lines.append(" ".join([f"  {row.name:40}", *cells, row.note]).rstrip())
    return "\n".join([*lines, ""])
