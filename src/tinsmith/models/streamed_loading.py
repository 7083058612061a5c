"""Loads a model some of whose blocks stay on disk: in the base's own files where they can, and else in a cache."""

import copy
import functools
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tinsmith.errors import KernelUnavailableError, Phrase, UsageError
from tinsmith.models.files.stored_tensor import FileTensor, StoredTensor
from tinsmith.models.weight_cache import Entry, cached_blocks, remembered_fingerprint
from tinsmith.native import library
from tinsmith.nn.streamed import Extent, StreamedWeight
from tinsmith.nn.weight_stream import spread, streamable_weights
from tinsmith.ops.quantization.format import VERSION

_OPEN_FILES = 4096  # a Mac starts with 256, and each block's file is open twice


class Supply(NamedTuple):
    """How one weight gets from the files into a model."""

    read: Callable[[], Tensor]  # as the model keeps it, on its device
    place: Callable[[Tensor], None]
    shape: torch.Size  # before it is quantized
    dtype: torch.dtype  # likewise
    scheme: str = "none"  # that `read` quantizes it to
    parts: Sequence[StoredTensor] = ()  # whose elements, one after another, are those that it is made from

    @property
    def is_in_place(self) -> bool:
        """Whether the files hold the very bytes."""
        is_plain = all(isinstance(each, FileTensor) and each.dtype == self.dtype for each in self.parts)
        return self.scheme == "none" and bool(self.parts) and is_plain


@dataclass(frozen=True)
class Streaming:
    """What a caller asks for."""

    cache: Path
    count: Callable[[nn.Module], int]  # of the blocks that stream, given the quantized model on the meta device

    def choose(self, empty: nn.Module, quantize: Callable[[nn.Module], None], files: Sequence[Path]) -> "Blocks | None":
        """None if nothing streams. `quantize` is given a copy of the `empty` model, whose weights `files` hold."""
        quantize(planned := copy.deepcopy(empty))
        if not (count := self.count(planned)):
            return None
        try:
            library.ops()
        except KernelUnavailableError as error:
            raise UsageError(Phrase("{stream_weights} needs Tinsmith's C++ library. {}", error)) from error
        sizes = streamable_weights(planned)
        return Blocks(sizes, spread(count, len(sizes)), self.cache, files)


@dataclass(frozen=True)
class Blocks:
    sizes: list[dict[str, int]]  # for each block, the bytes of its matrices by name
    streamed: list[int]
    cache: Path
    files: Sequence[Path]

    @functools.cached_property
    def fingerprint(self) -> str:
        return remembered_fingerprint(self.cache, self.files)

    @property
    def names(self) -> set[str]:
        return {name for block in self.sizes for name in block}

    def take_over(self, supplies: dict[str, Supply], device: torch.device) -> None:
        """Fills the cache, and has the blocks' supplies read what is on disk, or give a `StreamedWeight`.

        The blocks that stay in memory are cached too, so that no later run quantizes anything, whatever its memory.
        """
        _allow_open_files()
        made = [{name: supplies[name] for name in block if name in supplies} for block in self.sizes]
        stored = {name: each.parts for block in made for name, each in block.items() if each.is_in_place}
        made = [{name: each for name, each in block.items() if name not in stored} for block in made]
        if any(made):
            entries = [self._entry(block, sizes) for block, sizes in zip(made, self.sizes, strict=True) if block]
            largest = max((each for block in made for each in block.values()), key=lambda each: each.shape.numel())
            name = f"{self.fingerprint[:16]}-{largest.scheme}-{str(largest.dtype).removeprefix('torch.')}"
            cached = cached_blocks(self.cache / name, entries)
            stored |= {name: [each] for block in cached for name, each in block.items()}
        for index, block in enumerate(self.sizes):
            for name in block.keys() & stored.keys():
                weight = _streamed(stored[name], supplies[name].shape, device)
                supplies[name] = supplies[name]._replace(read=weight.detach if index in self.streamed else weight.read)

    def _entry(self, block: dict[str, Supply], sizes: dict[str, int]) -> Entry:
        forms = [(name, tuple(each.shape), each.dtype, each.scheme) for name, each in block.items()]
        nbytes = sum(sizes[name] for name in block)
        return Entry((self.fingerprint, VERSION, forms), nbytes, lambda: {n: each.read() for n, each in block.items()})


def _streamed(parts: Sequence[StoredTensor], shape: torch.Size, device: torch.device) -> StreamedWeight:
    dtype = parts[0].dtype
    in_files = (each for each in parts if isinstance(each, FileTensor))
    extents = [Extent(each.file, each.offset, each.shape.numel() * dtype.itemsize) for each in in_files]
    indexed = torch.empty(0, device=device).device  # as "cuda:0"
    weight: StreamedWeight = StreamedWeight(extents, parts[0].shape if dtype == torch.uint8 else shape, dtype, indexed)
    return weight


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))
