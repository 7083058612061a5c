"""Writes a model's tensors as they come, in safetensors shards, each of which is read back and compared."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from tinsmith.models.files import tensor_files
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.tensor_files import CHUNK_BYTES, DTYPE_NAMES, WORD_BYTES, Header

_SHARDS = 8
_LEAST_SHARD_BYTES = 1 << 27
_MOST_SHARD_BYTES = 1 << 31
# A header comes first in its file, but is known last. This share of a shard is left free for it, which is enough
# for tensors of about a megabyte. Smaller ones are moved afterwards.
_HEADER_SHARE = 8192


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], total_bytes: int, stem: str = "model") -> None:
    """In the layout of transformers and diffusers: one file, or numbered ones with an index."""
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


class _Shard:
    def __init__(self, path: Path, reserved: int) -> None:
        self.path, self.file, self.size = path, tensor_files.create(path), 0
        self.checksums: dict[str, tuple[str, list[int], int]] = {}
        self._header, self._reserved = Header(), self.file.seek(reserved - reserved % WORD_BYTES)
        self._ragged: dict[str, Tensor] = {}  # not whole words, so they go last: they would misalign what follows

    def add(self, key: str, tensor: Tensor) -> None:
        self.size += tensor.nbytes
        if tensor.nbytes % WORD_BYTES:
            self._ragged[key] = tensor
        else:
            self._write(key, tensor)

    def finish(self) -> None:
        for key in tensor_files.widest_first(self._ragged):
            self._write(key, self._ragged.pop(key))
        with self.file:
            _insert(self.file, self._header.encode(self._reserved), self._reserved)
        found = tensor_files.checksums(self.path)
        if wrong := [key for key, expected in self.checksums.items() if found.get(key) != expected]:
            raise OSError(f"{wrong[0]} did not read back as it was written")

    def _write(self, key: str, tensor: Tensor) -> None:
        checksum = 0
        for chunk in tensor_files.chunks(tensor):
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
