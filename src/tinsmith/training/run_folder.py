"""The folder that a run writes: claimed before anything heavy happens, and locked for as long as the run lives."""

import fcntl
import functools
import itertools
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.training.checkpoint import newest_first
from tinsmith.training.notes import disk_size, note

RUNS = Path("runs")
_MODEL_FILES = ("config.json", "adapter_config.json", "model_index.json")
_FINDER_FILE = ".DS_Store"  # macOS leaves it in any folder that was once looked at
_LOCK = ".lock"  # a file of its own, since on an SMB share nothing else can read or write one that is locked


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


@contextmanager
def claim_run_folder(out: Path | None, name: str, *, resume: bool = False) -> Iterator[RunFolder]:
    """Take `out`, or else the first free runs/NAME-1, runs/NAME-2 and so on. Only `resume` takes a run's folder.

    A new run that ends before its first step gives the folder back, so that the corrected command can use it.
    """
    candidates = (RUNS / f"{name}-{number}" for number in itertools.count(1)) if out is None else (out,)
    for path in candidates:
        folder = RunFolder(path)
        if str(path) != str(path).encode(errors="replace").decode():  # safetensors and tokenizers take no other name
            raise UsageError(f"the name {str(path)!a} is not UTF-8; give --out another")
        try:
            created = [each for each in (path, *path.parents) if not each.exists()]
            is_new = _claim(folder)
            is_run = not is_new and any(each.exists() for each in (folder.metrics, folder.checkpoints))
            if is_new or (is_run and resume and out is not None):
                folder.metrics.touch()
                lock = (path / _LOCK).open("ab")
                break
        except OSError as error:
            raise UsageError(f"cannot write to {path} ({error.strerror}); give --out a folder you can write") from None
    else:
        if resume:
            raise UsageError(f"{out} is not a run's folder; give --out the one that holds checkpoints/")
        remedy = "add --resume to continue that run, or change --out" if is_run else "change --out"
        raise UsageError(f"{out} already exists and is not an empty folder; a run never overwrites, so {remedy}")
    with lock:
        _lock(lock.fileno(), path)
        try:
            yield folder
        finally:
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                if is_new and folder.metrics.stat().st_size == 0:
                    _give_back(folder, created)


def _give_back(folder: RunFolder, created: list[Path]) -> None:
    for path in (folder.settings, durable.aside(folder.settings), folder.metrics):
        path.unlink(missing_ok=True)
    for path in (folder.tensorboard, folder.samples):
        shutil.rmtree(path, ignore_errors=True)
    # What is left is an --offload-dir within it, which is empty by now, or else is not the run's to remove.
    for path in (*filter(Path.is_dir, folder.path.iterdir()), *created):
        path.rmdir()


def _claim(folder: RunFolder) -> bool:
    path = folder.path
    if path.exists() and (not path.is_dir() or any(entry.name != _FINDER_FILE for entry in path.iterdir())):
        return False
    path.mkdir(parents=True, exist_ok=True)
    try:
        folder.metrics.touch(exist_ok=False)  # of two runs that start together, only one can create it
    except FileExistsError:
        return False
    return True


def _lock(descriptor: int, path: Path) -> None:
    """The system lifts the lock when the process ends, so a killed run leaves none behind."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_held = os.fstat(descriptor).st_nlink > 0  # unless a run that has just ended has removed the file
    except BlockingIOError:
        is_held = False
    except OSError:
        return  # a network file system with no locks
    if not is_held:
        raise UsageError(f"{path} is in use by a run that is still going; stop that one, or change --out")


def latest_run(name: str) -> Path | None:
    """The folder that `claim_run_folder` last chose for this name."""
    matches = (re.fullmatch(rf"{re.escape(name)}-([1-9][0-9]*)", path.name) for path in RUNS.glob("*"))
    numbers = [int(match[1]) for match in matches if match]
    return RUNS / f"{name}-{max(numbers)}" if numbers else None


def locate_model(name: str) -> str:
    """What to hand to transformers for a `--model`: a run's folder stands for its final model."""
    try:
        return _locate(name, Path(name).expanduser())
    except (OSError, RuntimeError) as error:  # RuntimeError: a ~name of no known user
        raise UsageError(f"cannot read {name} ({error}); check the path given to --model") from None


@functools.cache
def _note_once(text: str) -> None:
    note(text)


def _locate(name: str, path: Path) -> str:
    if any((path / file).is_file() for file in _MODEL_FILES):
        return str(path)
    run = RunFolder(path)
    saved = max((step for step, _ in newest_first(run.checkpoints)), default=0)
    ending = f"`tinsmith finetune --resume --out {shlex.quote(str(path))} --steps {saved}` ends it at its checkpoint"
    if run.final.is_dir():
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (step := json.loads(run.summary.read_bytes())["steps"]) < saved:
                _note_once(f"warning: {run.final} is of step {step:,}, and the run has gone on since; {ending}")
        return str(run.final)
    if run.metrics.is_file():
        remedy = f"let it end; or if it has stopped, {ending}" if saved else "give --model a run that has ended"
        raise UsageError(f"the run in {name} has saved no final/ model; {remedy}")
    if path.exists():
        raise UsageError(f"{name} is not a folder with a config.json; give --model a model's or a run's folder")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:  # no name on the Hub looks like this
        raise UsageError(f"the folder {name} does not exist; check the path given to --model")
    return name
