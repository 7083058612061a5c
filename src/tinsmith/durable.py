"""Writing that survives a kill or a power cut: aside, synced, then renamed. What others wrote is never removed."""

import fcntl
import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

# Names that nobody would choose for a copy of their own, as they might `.old` or `.partial`.
_NEW, _OLD = ".tinsmith-new", ".tinsmith-old"
_NOT_EXECUTABLE = 0o666

# Given a folder, the files in it that may be removed, relative to it.
OwnFiles = Callable[[Path], Iterable[Path]]


def aside(path: Path) -> Path:
    """The name of a file or folder while it is not whole."""
    return path.with_name(f".{path.name}{_NEW}")


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}{_OLD}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # macOS's fsync stops at the drive's own cache. Some of its file systems know nothing better.
        with suppress(AttributeError, OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined, unused-ignore]
            return
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # network file systems may refuse to sync a folder
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    aside(path).write_text(text, encoding="utf-8", errors="surrogateescape")
    sync(aside(path))
    aside(path).replace(path)
    sync(path.parent)


def begin_folder(path: Path) -> None:
    """Make `aside(path)`, empty."""
    discard(aside(path))
    aside(path).mkdir(parents=True)


def settle(folder: Path) -> None:
    """Sync a folder that was just made and filled. Its files get the umask's mode, which safetensors ignores."""
    mode = folder.stat().st_mode & _NOT_EXECUTABLE
    for entry in (*folder.rglob("*"), folder):
        if entry.is_file():
            with suppress(OSError):  # some file systems have no modes
                entry.chmod(mode)
        sync(entry)


def finish_folder(path: Path, own_files: OwnFiles) -> list[Path]:
    """Put `aside(path)` in the place of `path`. Whatever is found under that name is whole, at any moment.

    Of the folder that was there, all but `own_files` moves into the new one. Returns what had to take another name.
    """
    settle(aside(path))
    renamed, own = [], None
    if path.is_symlink():  # what it leads to was put there by the user
        path.unlink()
    elif path.is_dir():
        own = list(own_files(path))
        path.rename(_replaced(path))
    elif path.exists():
        renamed = [keep(path)]
    aside(path).rename(path)
    sync(path.parent)
    return renamed if own is None else _take_over(path, own)


def recover(parent: Path, own_files: OwnFiles) -> list[Path]:
    """Undo or complete whatever a kill interrupted in this folder. Returns what had to take another name."""
    renamed = []
    for partial in parent.glob(f".*{_NEW}"):
        discard(partial)
    for old in parent.glob(f".*{_OLD}"):
        if (path := old.with_name(usual_name(old))).exists():
            renamed += _take_over(path, own_files(old))
        else:
            old.rename(path)
    return renamed


def usual_name(folder: Path) -> str:
    """For `OwnFiles`, which may be given a folder that has just been replaced."""
    return folder.name.removeprefix(".").removesuffix(_OLD) if folder.name.endswith(_OLD) else folder.name


def discard(partial: Path) -> None:
    """Only for a path from `aside`."""
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(OSError):
        partial.unlink()


def remove_files(folder: Path, files: Iterable[Path]) -> None:
    """And the folders that this leaves empty, `folder` among them."""
    for file in files:
        (folder / file).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in file.parents:
                (folder / parent).rmdir()


def keep(entry: Path, beside: Path | None = None) -> Path:
    """Move something out of the way, to the first free name of NAME.kept, NAME.kept-2 and so on."""
    beside = beside or entry
    endings = itertools.chain([".kept"], (f".kept-{number}" for number in itertools.count(2)))
    names = (beside.with_name(beside.name + ending) for ending in endings)
    return entry.rename(next(name for name in names if not os.path.lexists(name)))


def _take_over(path: Path, own: Iterable[Path]) -> list[Path]:
    remove_files(old := _replaced(path), own)
    return _merge(old, path) if old.exists() else []


def _merge(old: Path, new: Path) -> list[Path]:
    renamed = []
    # What keeps its name goes first, so that `keep` cannot take that name.
    for entry in sorted(old.iterdir(), key=lambda entry: os.path.lexists(new / entry.name)):
        target = new / entry.name
        is_plain = not (entry.is_symlink() or target.is_symlink())
        if not os.path.lexists(target):
            entry.rename(target)
        elif is_plain and entry.is_dir() and target.is_dir():
            renamed += _merge(entry, target)
        elif is_plain and filecmp.cmp(entry, target, shallow=False):
            entry.unlink()
        else:
            renamed.append(keep(entry, target))
    old.rmdir()
    return renamed
