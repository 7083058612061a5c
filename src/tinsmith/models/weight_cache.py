"""Keeps a model's blocks in the form that they are used in, a file for each, so that they can be streamed.

A file is whole or absent, and never changes. Beside it is its seal: its SHA-256, and its time when that last held.
Any number of processes may share the folder.
"""

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.messages import note
from tinsmith.models.files.provenance import fingerprint
from tinsmith.models.files.stored_tensor import TensorFile, Tensors
from tinsmith.models.files.tensor_files import CHUNK_BYTES, save_tensors
from tinsmith.sizes import disk_size

_KEPT_SECONDS = 30 * 24 * 3600
_DIGITS = 32  # of a digest, in a name
_OURS = re.compile(rf"[0-9a-f]{{{_DIGITS}}}\.(safetensors|seal)")
_LOCK = "lock"
_SEAL = ".seal"
_HEADER_BYTES = 1 << 16  # at most, with the seal and the rest of a file's last block on the disk


class Entry(NamedTuple):
    """One block."""

    key: object  # its `repr` tells all that the bytes depend on
    nbytes: int
    make: Callable[[], Mapping[str, Tensor]]


def cached_blocks(folder: Path, entries: Sequence[Entry]) -> list[Tensors]:
    """The tensors of each entry. Those that the folder lacks are made and written first."""
    paths = [folder / f"{_digest(each.key)}.safetensors" for each in entries]
    found = list(map(_opened, paths))
    if not all(found):
        try:
            with _locked(folder):
                _write(folder, {path: each for path, each in zip(paths, entries, strict=True) if not _opened(path)})
                found = [TensorFile(path).tensors() for path in paths]
        except OSError as error:
            cause = f"the layers that stream cannot be cached in {folder} ({error.strerror or error})"
            raise UsageError(cause, "make room, or set TINSMITH_CACHE_DIR to a folder on another disk") from None
    with suppress(OSError):  # a stream takes a file whose time has changed for one that was written to
        os.utime(folder)
    return found


def remembered_fingerprint(cache: Path, files: Sequence[Path]) -> str:
    """Their `fingerprint`, for which they are read only if they have been touched since it was last asked for."""

    def stamps() -> list[object]:
        statuses = ((path.resolve(), path.stat()) for path in files)
        return [(path, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in statuses]

    path = cache / "fingerprints" / f"{_digest(before := stamps())}.fingerprint"
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := path.read_text()):
            return known
    digest = fingerprint(files)
    with suppress(OSError):
        if stamps() == before:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(digest)
    return digest


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:_DIGITS]


def _opened(path: Path) -> Tensors:
    """Nothing, if it is missing or is not as it was written."""
    try:
        return TensorFile(path).tensors() if _is_intact(path) else {}
    except (OSError, ValueError, SafetensorError):
        return {}


def _is_intact(path: Path) -> bool:
    """It is read only if it has been touched or copied since it was sealed."""
    sealed, sealed_at = path.with_suffix(_SEAL).read_text().split()
    if (changed_at := path.stat().st_mtime_ns) == int(sealed_at):
        return True
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    if is_intact := digest.hexdigest() == sealed:
        with suppress(OSError):  # the folder may be another user's
            _seal(path, sealed, changed_at)
    return is_intact


def _seal(path: Path, digest: str, changed_at: int) -> None:
    path.with_suffix(_SEAL).write_text(f"{digest} {changed_at}\n")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock however its process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"waiting for another process, which is writing to {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _write(folder: Path, missing: Mapping[Path, Entry]) -> None:
    if not missing:
        return
    for draft in folder.glob(durable.aside(Path("*")).name):  # of a process that was killed
        durable.discard(draft)
    if damaged := [path for path in missing if path.exists()]:
        note(f"{folder} is damaged: {len(damaged)} of its files must be made again")
    for path in damaged:
        path.unlink()
    os.utime(folder)
    _remove_unused(folder.parent)
    needed, free = sum(each.nbytes + _HEADER_BYTES for each in missing.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"they take {disk_size(needed)}, and {disk_size(free)} are free")
    note(f"caching {len(missing)} layer{'s' * (len(missing) > 1)} in {folder}, once: {disk_size(needed)}")
    for path, entry in missing.items():
        try:
            digest = save_tensors(entry.make(), draft := durable.aside(path))
            durable.sync(draft)
            _seal(path, digest, draft.stat().st_mtime_ns)
            draft.replace(path)
        finally:
            durable.discard(durable.aside(path))


def _remove_unused(cache: Path) -> None:
    """A process that has one of the files open can still read it."""
    for folder in cache.iterdir():
        with suppress(OSError):
            if folder.stat().st_mtime < time.time() - _KEPT_SECONDS and (folder / _LOCK).is_file():
                ours = [Path(each.name) for each in folder.iterdir() if _OURS.fullmatch(each.name)]
                durable.remove_files(folder, [*ours, Path(_LOCK)])
