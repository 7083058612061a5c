"""A cache of tensors, a file to an entry. Each is checked when it is written, and again each time that it is read."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tinsmith.data.rows.cache import cache_folder, remove_unused
from tinsmith.errors import UsageError

Entry = dict[str, Tensor]

# Part of every key, so that no other version of Tinsmith's format is ever opened.
_FORMAT = 1
_CHECKSUM = "checksum"


class BadEntryError(Exception):
    """The message completes "the entry ..."."""


def key_of(*ingredients: object) -> str:
    return hashlib.sha256(repr((_FORMAT, *ingredients)).encode()).hexdigest()


class EntryCache:
    """An entry is whole or absent, so any number of processes may share the folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = cache_folder("images") if folder is None else folder
        if folder is None:  # the user's own may hold anything
            remove_unused(self.folder)

    def read(self, key: str) -> Entry:
        """Raises FileNotFoundError or BadEntryError."""
        try:
            entry = load(self._path(key).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(key) from None
        except (KeyError, OSError, RuntimeError, SafetensorError, ValueError):
            raise BadEntryError("is cut short or cannot be read") from None
        checksum = entry.pop(_CHECKSUM, None)
        _require_finite(entry)
        if checksum is None or checksum.tolist() != _checksum(key, entry).tolist():
            raise BadEntryError("has changed since it was written")
        with suppress(OSError):
            os.utime(self._path(key))
        return entry

    def write(self, key: str, entry: Entry) -> None:
        """Raises BadEntryError, and writes nothing, if a value is not finite."""
        entry = {name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()}
        _require_finite(entry)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(".draft", dir=self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(save(entry | {_CHECKSUM: _checksum(key, entry)}))
                Path(draft).replace(self._path(key))
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            cause = error.strerror or error
            raise UsageError(f"cannot write to {self.folder} ({cause}); make room, or change --cache-dir") from None

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"


def _require_finite(entry: Entry) -> None:
    if not all(tensor.isfinite().all() for tensor in entry.values()):
        raise BadEntryError("is not finite")


def _checksum(key: str, entry: Entry) -> Tensor:
    digest = hashlib.sha256(key.encode())
    for name, tensor in sorted(entry.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)
