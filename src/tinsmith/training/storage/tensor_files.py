"""Writing and hashing tensors a few megabytes at a time. safetensors' own writer wants them all on the host at once."""

import fcntl
import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from tinsmith.runs.written import THREADS

_CHUNK_BYTES = 4 << 20
_FILE_BYTES = 512 << 20
_WORD_BYTES = 8  # of the header's length, and of the widest element
_DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
}
_device_lock = threading.Lock()  # MPS takes work from one thread at a time


def write_tensors(
    folder: Path, stem: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Write safetensors files. Return each tensor's file, and each file's SHA-256."""
    files: dict[str, dict[str, Tensor]] = {}
    size = 0
    # The widest first, so that each is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        files.setdefault(f"{stem}-{size // _FILE_BYTES:04d}.safetensors", {})[name] = tensor
        size += tensor.nbytes
    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(_write_file, [folder / file for file in files], files.values(), repeat(metadata))
        return {name: file for file in files for name in files[file]}, dict(zip(files, digests, strict=True))


def _write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> str:
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    size = 0
    for name, tensor in tensors.items():
        offsets = [size, size := size + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _WORD_BYTES)
    header = len(header).to_bytes(_WORD_BYTES, "little") + header
    digest = hashlib.sha256(header)
    with path.open("wb") as file:
        with suppress(AttributeError, OSError):  # on a Mac, the page cache competes with the GPU's memory
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)  # type: ignore[attr-defined, unused-ignore]
        file.write(header)
        for tensor in tensors.values():
            for chunk in _chunks(tensor):
                digest.update(chunk)
                file.write(chunk)
    return digest.hexdigest()


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and the bytes, whatever the device."""

    def hashed(name: str) -> bytes:
        digest = hashlib.sha256(name.encode())
        for chunk in _chunks(tensors[name]):
            digest.update(chunk)
        return digest.digest()

    with ThreadPoolExecutor(THREADS) as pool:
        return hashlib.sha256(b"".join(pool.map(hashed, sorted(tensors)))).hexdigest()


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    with _device_lock:
        flat = tensor.detach().contiguous().view(-1)
    length = _CHUNK_BYTES // flat.element_size()
    for start in range(0, len(flat), length):
        with _device_lock:
            chunk = flat[start : start + length].cpu()
        yield chunk.view(torch.uint8).numpy().data
