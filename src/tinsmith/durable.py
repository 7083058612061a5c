"""Writing that survives a kill or a power cut: aside, synced, then renamed."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

_PARTIAL = ".partial"


def aside(path: Path) -> Path:
    """The name of a file or folder while it is not whole."""
    return path.with_name(path.name + _PARTIAL)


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
    shutil.rmtree(aside(path), ignore_errors=True)
    aside(path).mkdir(parents=True)


def finish_folder(path: Path) -> None:
    """Put `aside(path)` in the place of `path`. Whatever is found under that name is whole, at any moment."""
    for entry in (*aside(path).rglob("*"), aside(path)):
        sync(entry)
    replaced = path.with_name(f"{path.name}.old")
    if path.is_symlink():  # what it leads to was put there by the user
        path.unlink()
    elif path.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    aside(path).rename(path)
    sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)
