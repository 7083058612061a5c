"""A frozen weight whose bytes stay in files. nn/weight_stream.py brings them in for as long as its block runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tinsmith.errors import Phrase, UsageError

_PIECE_BYTES = 1 << 22
_aten = torch.ops.aten
_NEED_NO_VALUES = (_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full)


class OpenFile(Protocol):
    path: Path
    descriptor: int

    def fill(self, tensor: Tensor, offset: int) -> Tensor: ...


class Extent(NamedTuple):
    file: OpenFile
    offset: int
    nbytes: int


class StreamedWeight(Tensor):
    """It has a shape, a dtype and a device, but no memory. An op that reads it gets a copy; none may write to it."""

    extents: Sequence[Extent]  # its bytes, one after another

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, extents: Sequence[Extent], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.extents = extents
        return weight

    def pieces(self, most: int | None = None) -> Iterator[Tensor]:
        """Its bytes on the CPU, or the first `most`, a few megabytes at a time."""
        left = self.nbytes if most is None else most
        for file, offset, nbytes in self.extents:
            for start in range(0, min(nbytes, left), _PIECE_BYTES):
                size = min(nbytes - start, left - start, _PIECE_BYTES)
                yield file.fill(torch.empty(size, dtype=torch.uint8, device="cpu"), offset + start)
            left -= nbytes

    def read(self, rows: int | None = None) -> Tensor:
        """A plain tensor with its values, or with its first rows."""
        result = torch.empty(
            (len(self) if rows is None else rows, *self.shape[1:]), dtype=self.dtype, device=self.device
        )
        unfilled = result.view(-1).view(torch.uint8)
        for piece in self.pieces(result.nbytes):
            unfilled[: len(piece)] = piece
            unfilled = unfilled[len(piece) :]
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StreamedWeight({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, options = args[0], kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            given = args[index] if index < len(args) else options.get(argument.name)
            if argument.is_write and any(isinstance(each, cls) for each in tree_leaves(given)):
                raise UsageError(
                    "a weight that streams from disk cannot be changed", Phrase("give {stream_weights:off}")
                )
        if func is _aten.detach.default:
            return cls(first.extents, first.shape, first.dtype, first.device)
        if func.overloadpacket in _NEED_NO_VALUES:
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **options)
        if func is _aten.slice.Tensor and tuple(args[1:3]) == (0, 0) and len(args) == 4:  # as for a header
            return first.read(len(range(len(first))[: args[3]]))
        args, options = tree_map_only(cls, cls.read, (args, options))
        return func(*args, **options)
