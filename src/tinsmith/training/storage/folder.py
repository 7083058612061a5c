"""The folder that a run writes."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.sizes import disk_size


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.final = path / "final"
        self.plot = path / "loss.png"
        self.summary = path / "summary.json"
        self.tensorboard = path / "tensorboard"
        self.samples = path / "samples"

    def free_space(self) -> int:
        return shutil.disk_usage(self.path).free

    def require_space(self, size: int, purpose: str, remedy: str | None = None) -> None:
        if (free := self.free_space()) < size:
            shortage = f"{self.path} has {disk_size(free)} free, short of {disk_size(size)} for {purpose}; make room"
            raise UsageError(f"{shortage}, {remedy}" if remedy else shortage)

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        with self.writing(), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Drop the lines after `step`, which will be written again, and a torn one. Return the rest."""
        records = []
        with self.writing(), self.metrics.open("r+b") as file:
            length = 0
            with suppress(ValueError, LookupError, TypeError):
                for line in file:
                    if not line.endswith(b"\n") or (record := json.loads(line))["step"] > step:
                        break
                    records.append(record)
                    length += len(line)
            file.truncate(length)
        return records

    def remove_partial_saves(self) -> None:
        """What a killed run left half written takes room that the next save needs."""
        for path in (*self.checkpoints.glob(durable.aside(Path("step-*")).name), durable.aside(self.final)):
            shutil.rmtree(path, ignore_errors=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with self.writing():
            text = json.dumps(summary, indent=2, allow_nan=False, default=str)
            durable.write_text(self.summary, text + "\n")

    def save_final(self, save: Callable[[Path], None]) -> None:
        """Written aside and renamed, so that a `final/` that exists is whole."""
        with self.writing(partial=durable.aside(self.final)):
            durable.begin_folder(self.final)
            save(durable.aside(self.final))
            durable.finish_folder(self.final)

    @contextmanager
    def writing(
        self, partial: Path | None = None, remedy: str = "make room there, then add --resume"
    ) -> Iterator[None]:
        """After a failure `partial` is removed: it is of no use, and the disk may be full."""
        try:
            yield
        except Exception as error:
            # tokenizers and safetensors raise no OSError, but pass on Rust's words for one.
            if not isinstance(error, OSError) and "(os error " not in str(error):
                raise
            if partial is not None:
                shutil.rmtree(partial, ignore_errors=True)
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot write to {self.path} ({cause}); {remedy}") from None
