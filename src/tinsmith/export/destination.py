"""Where an export goes. It is written aside and renamed, so it is whole or absent, and it replaces nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tinsmith import durable
from tinsmith.errors import Phrase, UsageError
from tinsmith.sizes import disk_size


def check_free(out: Path, *, is_folder: bool) -> None:
    """Raises UsageError if something is at `out`, other than an empty folder where a folder is to go."""
    try:
        is_empty = is_folder and out.is_dir() and not any(out.iterdir()) and not out.samefile(".")
        taken = (out.exists() or out.is_symlink()) and not is_empty
    except OSError as error:
        raise _unwritable(out, error) from None
    if taken:
        raise _taken(out)


@contextmanager
def writing(out: Path, size: int, *, is_folder: bool) -> Iterator[Path]:
    """The path to write about `size` bytes to. A folder is there already. What is put beside it is deleted."""
    check_free(out, is_folder=is_folder)
    try:
        target = out.resolve()
        with _folder(target.parent):
            if (free := shutil.disk_usage(target.parent).free) < size:
                cause = f"the export needs {disk_size(size)}, but {target.parent} has {disk_size(free)} free"
                raise UsageError(cause, Phrase("make room, or give {out} a path on another disk"))
            with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent) as scratch:
                partial = Path(scratch, target.name)
                if is_folder:
                    partial.mkdir()
                yield partial
                for path in (*partial.rglob("*"), partial):
                    durable.sync(path)
                check_free(out, is_folder=is_folder)
                _move(partial, target)
    except OSError as error:
        raise _unwritable(out, error) from None


def _move(partial: Path, target: Path) -> None:
    """Renaming would replace a file that appeared a moment ago. It never replaces a folder that holds anything."""
    try:
        os.link(partial, target)
    except OSError as error:  # also for a folder, and on a file system without links
        if isinstance(error, FileExistsError) and not partial.is_dir():
            raise _taken(target) from None
        partial.rename(target)


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Makes it. After a failure, what was made goes again if it is empty."""
    made = [each for each in (path, *path.parents) if not each.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def _taken(out: Path) -> UsageError:
    return UsageError(f"{out} already exists", Phrase("an export never overwrites, so change {out}"))


def _unwritable(out: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write to {out} ({error.strerror or error})", Phrase("make room there, or change {out}"))
