"""What a benchmark is asked for, how it tries its contenders, and the tables that it reports."""

import contextlib
import gc
import importlib
import io
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import torch

from tinsmith.data.readers.small_files import read_text
from tinsmith.devices import has_fast_bf16, release_cache, usable_memory
from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.runs.settings import Settings
from tinsmith.sizes import GIB

T = TypeVar("T")


@dataclass
class Row:
    name: str = ""
    milliseconds: float | None = None
    floor_milliseconds: float | None = None  # the bytes that must move, at this run's copy bandwidth
    extra_bytes: int | None = None
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # all others, by their units

    def cells(self) -> dict[str, str]:
        """Every figure by its unit. Counts are whole, and measurements have at most four digits."""
        values: dict[str, float] = {}
        if self.milliseconds is not None:
            values["ms"] = self.milliseconds
            if self.floor_milliseconds:
                values["x its copy floor"] = round(self.milliseconds / self.floor_milliseconds, 2)
        if self.extra_bytes is not None:
            values["GiB extra"] = gib(self.extra_bytes)
        return {
            unit: f"{Decimal(value if isinstance(value, int) else f'{value:.4g}'):,f}"
            for unit, value in (values | self.figures).items()
        }


@dataclass
class Table:
    title: str
    rows: list[Row]
    case: str = ""  # tells it from its benchmark's other tables
    note: str = ""


def gib(size: int) -> float:
    return round(size / GIB, 2)


class NotMeasuredError(Exception):
    """Its message stands in the row."""


@dataclass(frozen=True)
class Request:
    device: torch.device
    command: Callable[[Sequence[str]], int]  # `tinsmith` itself, which is a layer above this one
    demo: Settings  # with the model of --model
    data: Sequence[Path]
    steps: int | None
    only: Sequence[str]
    scratch: Path | None

    @property
    def dtype(self) -> torch.dtype:
        """The one that a run on this device trains in by default."""
        return torch.bfloat16 if has_fast_bf16(self.device) else torch.float32

    def text(self) -> str:
        """Of all the files of --data."""
        text = "".join(map(read_text, self.data))
        if not text.strip():
            raise UsageError("--data holds no text", "give it a text file of about a megabyte")
        return text

    def wants(self, name: str) -> bool:
        return not self.only or any(word.lower() in name.lower() for word in self.only)

    def rows(self, measure: Callable[[T], Row], contenders: Mapping[str, T]) -> list[Row]:
        """A peer that is missing, or fails on this device, is reported and does not end the run."""
        rows = []
        for name in filter(self.wants, contenders):
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    rows.append(measure(contenders[name]))
            except Exception as error:
                rows.append(Row(note=failure_note(error)))
            rows[-1].name = name
            gc.collect()  # torch's optimizers hold reference cycles
            release_cache(self.device)
        return rows

    def require_memory(self, size: float) -> None:
        """Asked beforehand, since a Mac that runs out of memory swaps."""
        if size > usable_memory(self.device):
            raise NotMeasuredError(f"would not fit: it needs about {size / GIB:.0f} GiB")

    def require_disk(self, size: float) -> None:
        if size > shutil.disk_usage(self.scratch or tempfile.gettempdir()).free:
            raise NotMeasuredError(f"skipped: it needs {size / GIB:.0f} GiB of disk; give --scratch another folder")

    def tinsmith(self, *arguments: object, **options: object) -> str:
        """What a command prints, when it is run in this process and on this device."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in {"device": self.device, **options}.items()]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = self.command([*map(str, arguments), *flags])
        if status > 128:  # the command has caught a signal, which was meant for the benchmark too
            raise SystemExit(status)
        if status:
            raise RuntimeError(f"`tinsmith {arguments[0]}` ended with status {status}")
        return output.getvalue()

    def planned(self, *flags: str, **options: object) -> dict[str, float]:
        return {"GiB planned": gib(self.plan(*flags, **options)["peak_bytes"])}

    def plan(self, *flags: str, **options: object) -> dict[str, Any]:
        return dict(json.loads(self.tinsmith("plan", "--json", *flags, **options)))

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tinsmith-bench-", dir=self.scratch) as name:
            yield Path(name)


def check(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotMeasuredError(f"wrong: {otherwise}")


def check_close(got: torch.Tensor, expected: torch.Tensor, most_error: float) -> None:
    error = float((got - expected).norm() / expected.norm())
    check(error <= most_error, f"off by {error:.0%}")


def failure_note(error: Exception) -> str:
    """What stands in place of the figures of a row or a table that raised."""
    if isinstance(error, NotMeasuredError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error.name})"
    return f"fails here: {type(error).__name__}: {first_line(error)[:80]}"


def in_subprocess(function: Callable[..., T], *arguments: object, importing: str = "tinsmith") -> T:
    """In a new process, whose patches, memory and crashes are its own. It prints to stderr.

    `importing` is a package that it imports before any other can load transformers, as Unsloth asks.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        pool.submit(_import, importing).result()
        return pool.submit(function, *arguments).result()


def _import(package: str) -> None:
    importlib.import_module(package)
