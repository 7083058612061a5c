"""The safetensors format, a few megabytes at a time. The library's own writer wants all tensors on the host at once."""

import fcntl
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

WORD_BYTES = 8  # of the header's length, with which a file begins, and of the widest element
CHUNK_BYTES = 4 << 20
METADATA = {"format": "pt"}  # transformers asks for it
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_SIGNED = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_UNSIGNED = {"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8}
_OTHERS = {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64}
DTYPE_NAMES = {dtype: name for name, dtype in (FLOATS | _SIGNED | _UNSIGNED | _OTHERS).items()}
_THREADS = 4
_device_lock = threading.Lock()  # MPS takes work from one thread at a time


class Header:
    """Lists tensors in the order of their bytes."""

    def __init__(self, metadata: Mapping[str, str] | None = METADATA) -> None:
        self._entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
        self._end = 0

    def add(self, key: str, tensor: Tensor) -> None:
        start, self._end = self._end, self._end + tensor.nbytes
        dtype = DTYPE_NAMES[tensor.dtype]
        self._entries[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, self._end]}

    def encode(self, least_bytes: int = 0) -> bytes:
        """Padded with spaces to whole words, which aligns the tensors."""
        text = json.dumps(self._entries).encode().ljust(least_bytes - WORD_BYTES)
        text += b" " * (-len(text) % WORD_BYTES)
        return len(text).to_bytes(WORD_BYTES, "little") + text


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = METADATA) -> str:
    """Writes tensors of any device as one file, and returns its SHA-256. A full disk is an `OSError`."""
    header, keys = Header(metadata), widest_first(tensors)
    for key in keys:
        header.add(key, tensors[key])
    digest = hashlib.sha256(start := header.encode())
    with create(path) as file:
        file.write(start)
        for key in keys:
            for chunk in chunks(tensors[key]):
                digest.update(chunk)
                file.write(chunk)
    return digest.hexdigest()


def widest_first(tensors: Mapping[str, Tensor]) -> list[str]:
    """The order in which each is aligned, since the format allows no gaps."""
    return sorted(tensors, key=lambda key: -tensors[key].element_size())


def create(path: Path) -> BinaryIO:
    file = path.open("w+b")
    with suppress(AttributeError, OSError):  # on a Mac, the page cache competes with the GPU's memory
        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)  # type: ignore[attr-defined, unused-ignore]
    return file


def chunks(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes, copied to the host a few megabytes at a time."""
    with _device_lock:
        flat = tensor.detach().contiguous().view(-1)
    length = CHUNK_BYTES // flat.element_size()
    for start in range(0, len(flat), length):
        with _device_lock:
            chunk = flat[start : start + length].cpu()
        yield chunk.view(torch.uint8).numpy().data


def checksums(path: Path) -> dict[str, tuple[str, list[int], int]]:
    """By key, the dtype's name, the shape and the CRC-32 of each tensor in a file."""
    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as pool:
        header = json.loads(file.read(int.from_bytes(file.read(WORD_BYTES), "little")))
        header.pop("__metadata__", None)
        start, step = file.tell(), CHUNK_BYTES // _THREADS

        def describe(entry: dict[str, Any]) -> tuple[str, list[int], int]:
            (begin, end), checksum = entry["data_offsets"], 0
            for offset in range(begin, end, step):
                checksum = zlib.crc32(os.pread(file.fileno(), min(step, end - offset), start + offset), checksum)
            return entry["dtype"], entry["shape"], checksum

        return dict(zip(header, pool.map(describe, header.values()), strict=True))
