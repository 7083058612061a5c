"""The folder that a run writes."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinsmith.errors import Phrase, UsageError
from tinsmith.runs.checkpoint import is_checkpoint, newest_first, recover_checkpoints
from tinsmith.runs.written import Write, WrittenFiles
from tinsmith.sizes import disk_size

_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_RESUME = Phrase("make room there, then add {resume}")
_KEYS_OF_THE_LOG = {"step", "loss", "skipped", "tokens_per_second", "swap_bytes"}
_LONGEST_LOG_LINE = 1 << 16


class DiskFullError(UsageError):
    """A write that may succeed once the user has made room."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.final = path / "final"
        self.best = path / "best"
        self.start = path / "start"
        self.plot = path / "loss.png"
        self.summary = path / "summary.json"
        self.tensorboard = path / "tensorboard"
        self.samples = path / "samples"
        self.written = WrittenFiles(path)

    def holds_a_run(self) -> bool:
        """By what is in its files: other programs use the same names."""
        if self.written.exists():
            return True
        if self.metrics.is_file() and self.metrics.stat().st_size:
            with suppress(ValueError, AttributeError), self.metrics.open("rb") as file:
                return bool(json.loads(file.readline(_LONGEST_LOG_LINE)).keys() >= _KEYS_OF_THE_LOG)
            return False
        if any(each.exists() for each in (self.summary, self.plot, self.final)):
            return False
        if self.checkpoints.exists():  # copied here by themselves
            return any(is_checkpoint(path) for _, path in newest_first(self.checkpoints))
        return self.metrics.is_file()  # killed as it began

    def free_space(self) -> int:
        return shutil.disk_usage(self.path).free

    def require_space(self, size: int, purpose: str, remedy: Phrase | None = None) -> None:
        if (free := self.free_space()) < size:
            cause = f"{self.path} has {disk_size(free)} free, short of {disk_size(size)} for {purpose}"
            raise DiskFullError(cause, Phrase("make room, {}", remedy) if remedy else "make room")

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        """The whole line or none of it, so that it can be tried again."""
        line = (json.dumps(record, allow_nan=False) + "\n").encode()
        with self.writing(), self.metrics.open("ab", buffering=0) as file:
            length = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(length)
                raise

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

    def recover(self) -> None:
        """From a save that was killed, or that failed."""
        with self.writing():
            self.written.recover()
            recover_checkpoints(self.checkpoints)

    def write_file(self, path: Path, write: Write) -> None:
        with self.writing():
            self.written.write_file(path, write)

    def write_text(self, path: Path, text: str) -> None:
        self.write_file(path, lambda partial: partial.write_text(text, encoding="utf-8", errors="surrogateescape"))

    def write_folder(self, path: Path, write: Write, remedy: str | Phrase = _RESUME) -> None:
        with self.writing(remedy):
            self.written.write_folder(path, write)

    def score_if_ended_at(self, step: int) -> dict[int, float | None]:
        """The step with its held-out loss, if that is where the run last ended."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            summary = json.loads(self.summary.read_bytes())
            return {step: float(summary["held_out_loss_after"])} if int(summary["steps"]) == step else {}
        return {}

    @contextmanager
    def writing(self, remedy: str | Phrase = _RESUME) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            # tokenizers and safetensors raise no OSError, but pass on Rust's message for one.
            if not isinstance(error, OSError) and "(os error " not in str(error):
                raise
            cause = getattr(error, "strerror", None) or error
            kind = DiskFullError if any(text in str(error) for text in _FULL) else UsageError
            raise kind(f"cannot write to {self.path} ({cause})", remedy) from None
