"""A folder of cached tensors. An entry is a file, checked when it is written and each time that it is read.

It is whole or absent, so any number of processes may share the folder.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note

Entry = dict[str, torch.Tensor]

_CHECKSUM = "checksum"


def read_entry(path: Path, key: str, description: str) -> Entry | None:
    """None for an entry that is absent or damaged."""
    try:
        entry = load(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, OSError, RuntimeError, SafetensorError, ValueError):
        fault = "is cut short or cannot be read"
    else:
        checksum = entry.pop(_CHECKSUM, torch.empty(0)).tolist()
        if _is_finite(entry) and checksum == _checksum(key, entry).tolist():
            with suppress(OSError):
                os.utime(path)
            return entry
        fault = "has changed since it was written" if _is_finite(entry) else "is not finite"
    note(f"warning: in the cache, {description} {fault}; it is made again")
    return None


def write_entry(path: Path, key: str, entry: Entry) -> bool:
    """Returns False, and writes nothing, if a value is not finite."""
    entry = {name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()}
    if not _is_finite(entry):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(".draft", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(save(entry | {_CHECKSUM: _checksum(key, entry)}))
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        cause = f"cannot write to {path.parent} ({error.strerror or error})"
        raise UsageError(cause, Phrase("make room, or change {cache_dir}")) from None
    return True


def _is_finite(entry: Entry) -> bool:
    return all(tensor.isfinite().all() for tensor in entry.values())


def _checksum(key: str, entry: Entry) -> torch.Tensor:
    digest = hashlib.sha256(key.encode())
    for name, tensor in sorted(entry.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)
