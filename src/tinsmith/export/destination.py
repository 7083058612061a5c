"""Where an export goes. It is written aside and renamed, so it is whole or absent, and it replaces nothing."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.sizes import disk_size


def check_free(out: Path, *, is_folder: bool) -> None:
    try:
        is_empty = is_folder and out.is_dir() and not any(out.iterdir()) and not out.samefile(".")
        taken = (out.exists() or out.is_symlink()) and not is_empty
    except OSError as error:
        raise _unwritable(out, error) from None
    if taken:
        raise UsageError(f"{out} already exists; an export never overwrites, so change --out")


@contextmanager
def writing(out: Path, size: int, *, is_folder: bool) -> Iterator[Path]:
    """The path to write about `size` bytes to. A folder is there already."""
    check_free(out, is_folder=is_folder)
    try:
        target = out.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise UsageError(
                f"the export needs {disk_size(size)}, but {target.parent} has {disk_size(free)} "
                "free; make room, or give --out a path on another disk"
            )
        with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent) as scratch:
            partial = Path(scratch, target.name)
            if is_folder:
                partial.mkdir()
            yield partial
            for path in (*partial.rglob("*"), partial):
                durable.sync(path)
            check_free(out, is_folder=is_folder)
            partial.rename(target)
    except OSError as error:
        raise _unwritable(out, error) from None


def _unwritable(out: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write to {out} ({error.strerror or error}); make room there, or change --out")
