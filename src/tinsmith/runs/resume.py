"""Opening a run, in a folder that it holds locked: new, or from where it was saved and as the same run."""

import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from tinsmith import objectives
from tinsmith.allocators import swap_in_use
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import note
from tinsmith.processes import ALONE, Processes
from tinsmith.runs.checkpoint import Checkpoint, last_whole_checkpoint, read_checkpoint
from tinsmith.runs.config import Options, options_of, overlay, read_config, settings_of, to_toml, typed_options
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.settings import OPTIONS, Settings

_PATHS = ("model", "data", "eval_data", "class_data", "offload_dir", "cache_dir")
_OF_ONE_COMMAND = ("out", "resume", "allow_changes")
RUNS = Path("runs")
_FINDER_FILE = ".DS_Store"  # macOS leaves it in any folder that was once looked at
_LOCK = ".lock"  # a file of its own, since on an SMB share nothing else can read or write one that is locked


class Complete(Protocol):
    def __call__(self, options: Options, *, saved: bool = False) -> Settings:
        """Fill in the defaults. Options that lie over what a run `saved` must keep their meaning of that time."""


@dataclass(frozen=True)
class Run:
    settings: Settings
    folder: RunFolder
    checkpoint: Checkpoint | None = None
    processes: Processes = ALONE
    swap_before: int = field(default_factory=swap_in_use)  # the model was loaded
    is_reopened: bool = False  # whether an earlier command saved its settings


@contextmanager
def open_run(
    given: Options,
    complete: Complete,
    start_model: Callable[[str, RunFolder, bool], str],
    processes: Processes = ALONE,
    name: str | None = None,
) -> Iterator[Run]:
    """Claim a run's folder, and settle its settings and the checkpoint to go on from.

    Args:
        given: The options that the user gave.
        complete: Fills in what neither the user nor a saved run says.
        start_model: From the model's name, the folder and whether the run has begun, the model to load.
        processes: Those that share the run.
        name: Names the folder, where none is given. By default that is the data's name.
    """
    with ExitStack() as held:

        def open_on_main() -> tuple[Options, str, str | None, bool]:
            settings = None if given.get("resume") and "out" in given else complete(given)
            stem = name or (_name_of(settings.data) if settings else "")
            out = given.get("out") or (_latest_run(stem) if given.get("resume") else None)
            folder = held.enter_context(claim_run_folder(out, stem, resume=bool(given.get("resume"))))
            checkpoint = None
            if settings is None or settings.resume:
                settings, checkpoint = _reopen(folder, given, complete)
            settings = replace(settings, model=start_model(settings.model, folder, bool(checkpoint)))
            if not (is_reopened := folder.settings.exists()):
                save_settings(folder, settings)
            return options_of(settings), str(folder.path), str(checkpoint.path) if checkpoint else None, is_reopened

        options, path, saved, is_reopened = processes.on_main(open_on_main)
        agreed, folder = settings_of(typed_options(options, "the run")), RunFolder(Path(path))
        if saved:
            processes.each(lambda: _require_visible(Path(saved), "or copy that folder to each"))
        if agreed.parallel == "fsdp" and agreed.keep_checkpoints:
            processes.each(lambda: _require_visible(folder.metrics, "since each writes its own shard of a checkpoint"))
        yield Run(agreed, folder, read_checkpoint(Path(saved)) if saved else None, processes, is_reopened=is_reopened)


def _name_of(data: Path) -> str:
    return (data.resolve() if data.name in ("", "..") else data).stem


def _require_visible(path: Path, remark: str) -> None:
    if not path.exists():
        raise UsageError(f"not every machine has {path}", Phrase("put {out} on a shared disk, {}", remark))


def _reopen(folder: RunFolder, given: Options, complete: Complete) -> tuple[Settings, Checkpoint | None]:
    folder.recover()
    checkpoint = last_whole_checkpoint(folder.checkpoints)
    has_settings = folder.settings.exists()
    if checkpoint is None:
        if folder.final.exists() or (folder.metrics.stat().st_size and not has_settings):
            remedy = Phrase("start from its weights with {model} {} and another {out}", folder.path)
            raise UsageError(f"the run in {folder.path} has no checkpoint to resume", remedy)
        if not has_settings and not given.keys() & {"model", "data", "from_scratch"}:
            if "out" not in given:
                raise UsageError(Phrase("{resume} does not say which run to continue"), Phrase("give {out} its folder"))
            raise UsageError(f"{folder.path} holds no run to resume", Phrase("check {out}, or give {model} and {data}"))
        note(f"{folder.path} has no checkpoint, so the run starts at its first step")
        if "out" not in given and "model" in given and os.path.isfile(RunFolder(Path(given["model"])).metrics):  # noqa: PTH113
            note(Phrase("warning: to continue the run in {}, name it with {out} and not {model}", given["model"]))
        return complete(overlay(read_config(folder.settings) if has_settings else {}, given), saved=has_settings), None
    # The file comes first, since it knows of a new length as soon as that is asked for.
    began = typed_options(checkpoint.manifest.options, checkpoint.path)
    settings = complete(overlay(read_config(folder.settings) if has_settings else began, given), saved=True)
    if settings.dtype == "auto":  # which may mean another dtype on this device
        settings = replace(settings, dtype=began["dtype"])
    if settings.objective == "auto":  # which the data has settled
        settings = replace(settings, objective=began.get("objective", "auto"))
    _refuse_changes(settings_of(began), settings, folder)
    return settings, checkpoint


def _refuse_changes(old: Settings, new: Settings, folder: RunFolder) -> None:
    def changes(*names: str) -> list[str]:
        return describe_changes(_meaning(old), _meaning(new), names)

    fixed = changes(*(name for name, option in OPTIONS.items() if option.resume == "fixed"))
    tunable = changes(*(name for name, option in OPTIONS.items() if option.resume == "tunable"))
    if old.batch_size * old.grad_accum != new.batch_size * new.grad_accum:
        fixed += changes("batch_size", "grad_accum")
    if new.clipping_norm and (old.step_in_backward == "on") != (new.step_in_backward == "on"):
        tunable += changes("step_in_backward")  # which clips each tensor by itself
    if fixed or (tunable and not new.allow_changes):
        anew = Phrase("start from its weights with {model} {} and another {out}, without {resume}", folder.path)
        remedy = anew if fixed else Phrase("add {allow_changes}")
        cause = f"cannot resume {folder.path}: {'; '.join(fixed or tunable)}"
        raise UsageError(cause, Phrase("leave that out, or {}", remedy))
    for change in tunable:
        note(change)


def _meaning(settings: Settings) -> Options:
    """The options, alike whether a default was spelt out or not."""
    chosen = {"objective": objectives.resolve(settings.objective), "max_grad_norm": settings.clipping_norm or 0.0}
    return {"quantize": "none"} | options_of(settings) | chosen


def describe_changes(old: Options, new: Options, names: tuple[str, ...]) -> list[str]:
    return [
        f"{Setting(name)} was {old.get(name, 'not given')} and is now {new.get(name, 'not given')}"
        for name in names
        if old.get(name) != new.get(name)
    ]


def portable_options(settings: Settings) -> Options:
    """What repeats the run from any directory, into any folder."""
    options = {name: value for name, value in options_of(settings).items() if name not in _OF_ONE_COMMAND}
    for name in _PATHS:
        # Anything else is a name on the Hub. Unlike pathlib's, this check never raises.
        if name in options and (name.endswith("_dir") or os.path.exists(options[name])):  # noqa: PTH110
            options[name] = str(Path(options[name]).absolute())
    return options


def save_settings(folder: RunFolder, settings: Settings) -> None:
    options = portable_options(settings)
    with suppress(UsageError):
        if read_config(folder.settings) == typed_options(options, "the run"):
            return  # so the user's own edits stay as they are
    folder.write_text(folder.settings, to_toml(options))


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
            raise UsageError(f"cannot write to {path} ({error.strerror})", Phrase("give {out} another")) from None
    else:
        if resume:
            raise UsageError(f"{out} is not a run's folder", Phrase("give {out} one that `tinsmith finetune` wrote"))
        resuming = Phrase("add {resume} to continue that run, or ") if is_run else ""
        remedy = Phrase("a run never overwrites, so {}change {out}", resuming)
        raise UsageError(f"{out} already exists and is not an empty folder", remedy)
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


def _latest_run(name: str) -> Path | None:
    """The folder that `claim_run_folder` last chose for this name."""
    matches = (re.fullmatch(rf"{re.escape(name)}-([1-9][0-9]*)", path.name) for path in RUNS.glob("*"))
    numbers = [int(match[1]) for match in matches if match]
    return RUNS / f"{name}-{max(numbers)}" if numbers else None
