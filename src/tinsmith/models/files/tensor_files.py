"""The safetensors format, a few megabytes at a time. The library's own writer wants all tensors on the host at once."""

import fcntl
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from tinsmith.models.files.folders import write_json

_WORD_BYTES = 8  # of the header's length, with which a file begins, and of the widest element
CHUNK_BYTES = 4 << 20
METADATA = {"format": "pt"}  # transformers asks for it
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_SIGNED = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_UNSIGNED = {"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8}
_OTHERS = {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64}
DTYPE_NAMES = {dtype: name for name, dtype in (FLOATS | _SIGNED | _UNSIGNED | _OTHERS).items()}
_SHARDS = 8
_LEAST_SHARD_BYTES = 1 << 27
_MOST_SHARD_BYTES = 1 << 31
# A header comes first in its file, but is known last. This share of a shard is left free for it, which is enough
# for tensors of about a megabyte. Smaller ones are moved afterwards.
_HEADER_SHARE = 8192
_THREADS = 4
_device_lock = threading.Lock()  # MPS takes work from one thread at a time


class _Header:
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
        text = json.dumps(self._entries).encode().ljust(least_bytes - _WORD_BYTES)
        text += b" " * (-len(text) % _WORD_BYTES)
        return len(text).to_bytes(_WORD_BYTES, "little") + text


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = METADATA) -> str:
    """Writes tensors of any device as one file, and returns its SHA-256. A full disk is an `OSError`."""
    header, keys = _Header(metadata), _widest_first(tensors)
    for key in keys:
        header.add(key, tensors[key])
    digest = hashlib.sha256(start := header.encode())
    with _create(path) as file:
        file.write(start)
        for key in keys:
            for chunk in chunks(tensors[key]):
                digest.update(chunk)
                file.write(chunk)
    return digest.hexdigest()


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], total_bytes: int, stem: str = "model") -> None:
    """Writes tensors as they come, and reads them back to compare: in one file, or in numbered ones with an index."""
    limit = min(max(total_bytes // _SHARDS, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES)
    reserved = min(limit, total_bytes) // _HEADER_SHARE
    shards = [_Shard(folder / f"{stem}-1", reserved)]
    try:
        for key, tensor in tensors:
            if shards[-1].size and shards[-1].size + tensor.nbytes > limit:
                shards[-1].finish()
                shards.append(_Shard(folder / f"{stem}-{len(shards) + 1}", reserved))
            shards[-1].add(key, tensor)
            del tensor  # or it would still be here while the next is made
        shards[-1].finish()
    finally:
        shards[-1].file.close()

    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        shard.path.rename(folder / file)
        files |= dict.fromkeys(shard.checksums, file)
    if len(shards) > 1:
        metadata, weight_map = {"total_size": sum(shard.size for shard in shards)}, dict(sorted(files.items()))
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def write_file(
    path: Path, tensors: Iterable[tuple[str, Tensor]], total_bytes: int, metadata: Mapping[str, str]
) -> None:
    """As `write_shards`, but into one file whatever their size."""
    shard = _Shard(path, total_bytes // _HEADER_SHARE + len(json.dumps(metadata)), metadata)
    with shard.file:
        for key, tensor in tensors:
            shard.add(key, tensor)
            del tensor
        shard.finish()


class _Shard:
    def __init__(self, path: Path, reserved: int, metadata: Mapping[str, str] = METADATA) -> None:
        self.path, self.file, self.size = path, _create(path), 0
        self.checksums: dict[str, tuple[str, list[int], int]] = {}
        self._header, self._reserved = _Header(metadata), self.file.seek(reserved - reserved % _WORD_BYTES)
        self._ragged: dict[str, Tensor] = {}  # not whole words, so they go last: they would misalign what follows

    def add(self, key: str, tensor: Tensor) -> None:
        self.size += tensor.nbytes
        if tensor.nbytes % _WORD_BYTES:
            self._ragged[key] = tensor
        else:
            self._write(key, tensor)

    def finish(self) -> None:
        for key in _widest_first(self._ragged):
            self._write(key, self._ragged.pop(key))
        with self.file:
            _insert(self.file, self._header.encode(self._reserved), self._reserved)
        found = checksums(self.path)
        if wrong := [key for key, expected in self.checksums.items() if found.get(key) != expected]:
            raise OSError(f"{wrong[0]} did not read back as it was written")

    def _write(self, key: str, tensor: Tensor) -> None:
        checksum = 0
        for chunk in chunks(tensor):
            checksum = zlib.crc32(chunk, checksum)
            self.file.write(chunk)
        self._header.add(key, tensor)
        self.checksums[key] = (DTYPE_NAMES[tensor.dtype], list(tensor.shape), checksum)


def _insert(file: BinaryIO, header: bytes, reserved: int) -> None:
    """Puts the header in place of the first `reserved` bytes. If it is longer, the rest moves up, from the end."""
    if shift := len(header) - reserved:
        for start in reversed(range(reserved, end := file.tell(), CHUNK_BYTES)):
            file.seek(start)
            chunk = file.read(min(CHUNK_BYTES, end - start))
            file.seek(start + shift)
            file.write(chunk)
    file.seek(0)
    file.write(header)


def is_finite(tensor: Tensor) -> bool:
    """Whether all its values are, without a temporary of the tensor's size."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def _widest_first(tensors: Mapping[str, Tensor]) -> list[str]:
    """The order in which each is aligned, since the format allows no gaps."""
    return sorted(tensors, key=lambda key: -tensors[key].element_size())


def _create(path: Path) -> BinaryIO:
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
        header = json.loads(file.read(int.from_bytes(file.read(_WORD_BYTES), "little")))
        header.pop("__metadata__", None)
        start, step = file.tell(), CHUNK_BYTES // _THREADS

        def describe(entry: dict[str, Any]) -> tuple[str, list[int], int]:
            (begin, end), checksum = entry["data_offsets"], 0
            for offset in range(begin, end, step):
                checksum = zlib.crc32(os.pread(file.fileno(), min(step, end - offset), start + offset), checksum)
            return entry["dtype"], entry["shape"], checksum

        return dict(zip(header, pool.map(describe, header.values()), strict=True))
