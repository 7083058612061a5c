"""Taking a folder for a run: before anything heavy happens, and under a lock for as long as the run lives."""

import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tinsmith.errors import Phrase, UsageError
from tinsmith.runs.folder import RunFolder

RUNS = Path("runs")
_FINDER_FILE = ".DS_Store"  # macOS leaves it in any folder that was once looked at
_LOCK = ".lock"  # a file of its own, since on an SMB share nothing else can read or write one that is locked


@contextmanager
def claim_run_folder(out: Path | None, name: str, *, resume: bool = False) -> Iterator[RunFolder]:
    """Take `out`, or else the first free runs/NAME-1, runs/NAME-2 and so on. Only `resume` takes a run's folder.

    A new run that ends before its first step gives the folder back, so that the corrected command can use it.
    """
    candidates = (RUNS / f"{name}-{number}" for number in itertools.count(1)) if out is None else (out,)
    for path in candidates:
        folder = RunFolder(path)
        if str(path) != str(path).encode(errors="replace").decode():  # safetensors and tokenizers take no other name
            raise UsageError(f"the name {str(path)!a} is not UTF-8", Phrase("give {out} another"))
        try:
            created = [each for each in (path, *path.parents) if not each.exists()]
            is_new = _claim(folder)
            is_run = not is_new and folder.holds_a_run()
            if is_new or (is_run and resume and out is not None):
                folder.metrics.touch()
                lock = (path / _LOCK).open("ab")
                break
        except OSError as error:
            raise UsageError(
                f"cannot write to {path} ({error.strerror})", Phrase("give {out} a folder you can write")
            ) from None
    else:
        if resume:
            raise UsageError(f"{out} is not a run's folder", Phrase("give {out} one that `tinsmith finetune` wrote"))
        remedy = Phrase("add {resume} to continue that run, or change {out}") if is_run else Phrase("change {out}")
        raise UsageError(
            f"{out} already exists and is not an empty folder", Phrase("a run never overwrites, so {}", remedy)
        )
    with lock:
        _lock(lock.fileno(), path)
        try:
            yield folder
        finally:
            with suppress(OSError):
                if os.fstat(lock.fileno()).st_size == 0:  # or else it is another program's
                    (path / _LOCK).unlink(missing_ok=True)
                if is_new and folder.metrics.stat().st_size == 0:
                    _give_back(folder, created)


def _give_back(folder: RunFolder, created: list[Path]) -> None:
    folder.written.remove_all()
    for path in (folder.metrics, *folder.tensorboard.glob("events.out.tfevents.*")):
        path.unlink()
    # The folders that are left, such as the optimizer's, are empty by now, or else are not the run's to remove.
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
        raise UsageError(f"{path} is in use by a run that is still going", Phrase("stop that one, or change {out}"))


def latest_run(name: str) -> Path | None:
    """The folder that `claim_run_folder` last chose for this name."""
    matches = (re.fullmatch(rf"{re.escape(name)}-([1-9][0-9]*)", path.name) for path in RUNS.glob("*"))
    numbers = [int(match[1]) for match in matches if match]
    return RUNS / f"{name}-{max(numbers)}" if numbers else None
