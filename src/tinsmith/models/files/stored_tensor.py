"""A tensor that stays on disk until some of its rows are asked for, and tensors that are computed from such ones."""

import json
import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.models.files.tensor_files import DTYPE_NAMES

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"F8_E8M0": torch.float8_e8m0fnu}
_LENGTH_BYTES = 8  # of the header's length, with which a file begins
_MOST_READ_BYTES = 1 << 30  # macOS refuses a single read of 2 GiB
_CHUNK_ELEMENTS = 1 << 19  # whose 32-bit temporaries stay in the cache


@dataclass(frozen=True)
class StoredTensor:
    """Its rows are the slices along its first axis. Any number of threads may read at once."""

    shape: torch.Size
    dtype: torch.dtype
    rows: Callable[[int, int], Tensor]  # from a start to a stop, both in range, as a new contiguous tensor on the CPU

    def read(self) -> Tensor:
        return self.rows(0, self.shape[0] if self.shape else 1).view(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """How transformers reads what it is given in place of a tensor."""
        return self.read()[index]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return DTYPE_NAMES[self.dtype]


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    """One whose bytes lie in a file as they are."""

    file: "TensorFile"
    offset: int  # of its first byte

    def bytes(self, start: int, stop: int) -> Tensor:
        """A range of them, as uint8."""
        return self.file.fill(torch.empty(stop - start, dtype=torch.uint8, device="cpu"), self.offset + start)


@dataclass(frozen=True)
class DecodedRows(StoredTensor):
    """One of which any choice of rows can be made from the same rows of its parts, as of a quantized embedding."""

    parts: tuple[StoredTensor, ...]
    decode: Callable[..., Tensor]  # takes those rows of each part


Tensors = dict[str, StoredTensor]


class TensorFile:
    """A safetensors file. It stays open, so it may be moved or deleted."""

    def __init__(self, path: Path) -> None:
        safe_open(path, framework="pt", backend="pread")  # which checks the header against the file's size
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        length = int.from_bytes(os.pread(self.descriptor, _LENGTH_BYTES, 0), "little")
        self._header = json.loads(os.pread(self.descriptor, length, _LENGTH_BYTES))
        self._start, self._first_stamp = _LENGTH_BYTES + length, self._stamp()
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}

    def tensors(self) -> Tensors:
        """In the order of their bytes."""
        return {
            key: self._tensor(key) for key in sorted(self._header, key=lambda key: self._header[key]["data_offsets"])
        }

    def _tensor(self, key: str) -> FileTensor:
        entry = self._header[key]
        if entry["dtype"] not in _DTYPES:
            raise UsageError(f"{key} is stored as {entry['dtype']}, which Tinsmith does not read", "take the original")
        shape, dtype = torch.Size(entry["shape"]), _DTYPES[entry["dtype"]]
        offset, row_bytes = self._start + entry["data_offsets"][0], shape[1:].numel() * dtype.itemsize

        def rows(start: int, stop: int) -> Tensor:
            empty = torch.empty((stop - start, *shape[1:]), dtype=dtype, device="cpu")
            return self.fill(empty, offset + start * row_bytes)

        return FileTensor(shape, dtype, rows, self, offset)

    def fill(self, tensor: Tensor, offset: int) -> Tensor:
        """Reads the bytes from `offset` on into a contiguous tensor on the CPU, and returns it."""
        left = tensor.view(-1).view(torch.uint8).numpy().data
        while left and (count := os.preadv(self.descriptor, [left[:_MOST_READ_BYTES]], offset)):
            left, offset = left[count:], offset + count
        if left or self._stamp() != self._first_stamp:
            raise UsageError(f"{self.path} has been written to since it was opened", "restore it, and run this again")
        return tensor

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def computed(shape: Sequence[int], dtype: torch.dtype, compute: Callable[[int, int], Tensor]) -> StoredTensor:
    """`compute` gives the values of a range of rows, in any dtype. It is asked for a few rows at a time."""
    step = max(1, _CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))

    def rows(start: int, stop: int) -> Tensor:
        result = torch.empty((stop - start, *shape[1:]), dtype=dtype, device="cpu")
        for first in range(start, stop, step):
            part = result[first - start :][:step]
            part.copy_(compute(first, first + len(part)).reshape(part.shape))
        return result

    return StoredTensor(torch.Size(shape), dtype, rows)


def rowwise(shape: Sequence[int], function: Callable[..., Tensor], *parts: StoredTensor) -> StoredTensor:
    """Each row comes from the same row of the parts. The dtype is that of the first."""
    return computed(shape, parts[0].dtype, lambda start, stop: function(*(each.rows(start, stop) for each in parts)))


def transposed(matrices: Sequence[StoredTensor]) -> StoredTensor:
    """The stack of their transposes. torch's copy is several times as fast for a matrix as for a stack."""
    shape, dtype = torch.Size((len(matrices), *reversed(matrices[0].shape))), matrices[0].dtype

    def rows(start: int, stop: int) -> Tensor:
        result = torch.empty((stop - start, *shape[1:]), dtype=dtype, device="cpu")
        for index in range(start, stop):
            result[index - start].copy_(matrices[index].read().t())
        return result

    return StoredTensor(shape, dtype, rows)


def unstacked(stack: StoredTensor) -> list[StoredTensor]:
    """Each of its rows, as a tensor of its own."""

    def part(index: int) -> StoredTensor:
        return StoredTensor(
            stack.shape[1:], stack.dtype, lambda start, stop: stack.rows(index, index + 1)[0, start:stop]
        )

    return list(map(part, range(stack.shape[0])))
