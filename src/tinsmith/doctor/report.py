"""Runs the parts in turn, and keeps the report's file whole and up to date after each part."""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from tinsmith import durable
from tinsmith.doctor import Finding, Part
from tinsmith.doctor.privacy import Scrubber
from tinsmith.doctor.worker import Worker
from tinsmith.errors import Phrase, UsageError
from tinsmith.training.signals import stay_awake

# The last four only list other parts.
FIRST_PARTS = (
    Part("machine", "tinsmith.doctor.machine:describe"),
    Part("devices", "tinsmith.doctor.self_tests:describe_devices"),
    Part("self-tests", "tinsmith.doctor.self_tests:parts"),
    Part("training", "tinsmith.doctor.training:parts"),
    Part("memory", "tinsmith.doctor.memory:parts"),
    Part("timing", "tinsmith.doctor.timing:parts"),
)
_FORMAT = 1
_MOST_LINES = 200  # from the start of a compiler's log, and from the end of a process's

Entry = dict[str, Any]


class Report:
    """Making one claims the file."""

    def __init__(self, path: Path, command: Callable[[Sequence[str]], int], only: Sequence[str] = ()) -> None:
        self._path, self._command, self._only = path, command, only
        self._worker: Worker | None = None
        self._has_ended = False
        self.entries: list[Entry] = []
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise UsageError(f"{path} exists already", Phrase("remove it, or give {report} a new file")) from None
        except OSError as error:
            raise _unwritable(path, error) from None
        try:
            self._save()
        except OSError as error:
            path.unlink()
            raise _unwritable(path, error) from None

    @property
    def passed(self) -> bool:
        return self._has_ended and all(entry["status"] in ("passed", "skipped") for entry in self.entries)

    def run(self) -> Generator[Entry, None, None]:
        """Each part's entry, as it ends."""
        with tempfile.TemporaryDirectory(prefix="tinsmith-doctor-") as folder, stay_awake():
            self._scratch = Path(folder)
            self._scrubber = Scrubber(self._scratch, self._path.absolute().parent)
            try:
                listed: list[Part] = []
                for part in FIRST_PARTS:
                    yield from self._run(part, listed)
                for part in self._chosen(listed):
                    yield from self._run(part, [])
                self._has_ended = True
            finally:
                self._end_worker()
                if self._path.exists():
                    self._save()

    def _chosen(self, parts: list[Part]) -> list[Part]:
        is_complete = all(entry["status"] != "failed" for entry in self.entries)
        for text in self._only:
            if is_complete and not any(text in part.name for part in parts):
                self._path.unlink()
                names = ", ".join(part.name for part in parts)
                raise UsageError(f"no part has {text!r} in its name", f"the parts are: {names}")
        return [part for part in parts if not self._only or any(text in part.name for text in self._only)]

    def _run(self, part: Part, listed: list[Part]) -> Iterator[Entry]:
        if part.is_alone:
            self._end_worker()
        worker = self._worker = self._worker or Worker(self._command, self._scratch)
        # That status stays if this process is stopped, or the machine goes down.
        entry: Entry = {"name": part.name, "status": "unfinished", "findings": []}
        self.entries.append(entry)
        self._save()
        started = time.monotonic()
        for item in worker.run(part):
            if isinstance(item, Part):
                listed.append(item)
            else:
                entry["findings"].append(self._for_the_public(item))
        entry |= {"status": _status(entry["findings"]), "seconds": round(time.monotonic() - started, 1)}
        if entry["status"] == "failed":
            entry["log"] = self._scrubber.text(worker.log()).splitlines()[-_MOST_LINES:]
        if entry["status"] == "failed" or part.is_alone:  # after an error, a GPU may refuse all further work
            self._end_worker()
        if entry["findings"]:
            yield entry
        else:
            self.entries.pop()

    def _for_the_public(self, finding: Finding) -> Finding:
        finding = {key: self._scrubber.values(value) for key, value in finding.items()}
        if "failure" in finding:
            finding["failure"] = finding["failure"].splitlines()[:_MOST_LINES]
        return finding

    def _end_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    def _save(self) -> None:
        report = {"format": _FORMAT, "passed": self.passed, "ended": self._has_ended, "only": self._only}
        # The bare word NaN is no JSON.
        parts = json.loads(json.dumps(self.entries), parse_constant=str)
        try:
            durable.write_text(self._path, json.dumps(report | {"parts": parts}, indent=1) + "\n")
        finally:
            with contextlib.suppress(OSError):
                durable.aside(self._path).unlink()


def _status(findings: list[Finding]) -> str:
    if any("failure" in each for each in findings):
        return "failed"
    return "skipped" if any("skipped" in each for each in findings) else "passed"


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}", Phrase("give {report} a file in another folder"))
