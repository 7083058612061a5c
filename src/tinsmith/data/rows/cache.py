"""Keeps token stores between runs. A store is whole or absent, so any number of processes may share the folder."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from tinsmith.data.rows.store import Store
from tinsmith.errors import UsageError

_DAY = 24 * 3600
# A draft that nothing has written to for so long is that of a process which was killed.
_KEPT_SECONDS = {".tokens": 30 * _DAY, ".entry": 30 * _DAY, ".draft": _DAY // 24}
# The folder may be one that the user keeps files in.
_OURS = re.compile(r"[0-9a-f]{64}\.(tokens|entry)|tmp\w{8}\.draft")

Write = Callable[[IO[bytes], IO[bytes]], None]


def cached_store(key: str, write: Write) -> Store:
    """The store kept under `key`, or else the one that `write` makes, given its file and a scratch file."""
    with suppress(OSError, RuntimeError):  # the latter if the user has no home
        path = cache_folder("tokens") / f"{key}.tokens"
        with suppress(OSError), path.open("rb") as file:
            store = Store(file)
            with suppress(OSError):
                os.utime(path)
            return store
        return _add(path, write)
    try:
        with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as scratch:
            write(file, scratch)
            return Store(file)
    except OSError as error:
        cause = f"cannot store the tokens, in the cache or in the temporary folder ({error.strerror or error})"
        remedy = "make room, or set TINSMITH_CACHE_DIR to a folder with 4 bytes free for each token"
        raise UsageError(cause, remedy) from None


def cache_folder(name: str) -> Path:
    """The folder of that name in Tinsmith's cache. It may not exist yet."""
    if own := os.environ.get("TINSMITH_CACHE_DIR"):
        return Path(own, name)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tinsmith", name)


def _add(path: Path, write: Write) -> Store:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_unused(path.parent)
    descriptor, name = tempfile.mkstemp(".draft", dir=path.parent)
    try:
        with os.fdopen(descriptor, "r+b") as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
            write(file, scratch)
            # No sync: a store that a power cut tears fails its checksum, and is made again.
            with suppress(OSError):
                Path(name).replace(path)
            return Store(file)
    finally:
        Path(name).unlink(missing_ok=True)


def remove_unused(folder: Path) -> None:
    """Deletes the cached files that have long gone unused. A process that has one open can still read it."""
    for path in folder.glob("*.*"):
        with suppress(OSError):
            if _OURS.fullmatch(path.name) and path.stat().st_mtime < time.time() - _KEPT_SECONDS[path.suffix]:
                path.unlink()
