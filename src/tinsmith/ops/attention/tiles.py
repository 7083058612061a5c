"""How the portable path cuts the scores into tiles, and which of them it can skip."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.attention.call import Call

_MOST_KEYS = 4096
_LEAST_KEYS = 16
# A tile's side, in queries or keys (one with few queries has more keys), and its most elements over heads and batch
# rows. The CPU's should stay in its cache; a GPU's must outweigh their launches.
_CPU_TILE = (256, 2**20)
_GPU_TILE = (512, 2**24)


class Span(NamedTuple):
    """Queries or keys. Tiles are padded to a power of two, because MPS keeps a graph for every shape that it meets."""

    start: int
    stop: int
    padded: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> slice:
        return slice(self.start, self.stop)


class Heads(NamedTuple):
    batch: slice
    query: slice
    key: slice


def padded(tensor: Tensor, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A contiguous copy whose last axes are filled up to `sizes` with zeros."""
    tile = tensor.new_zeros((*tensor.shape[: -len(sizes)], *sizes), dtype=dtype)
    tile[tuple(map(slice, tensor.shape))].copy_(tensor)
    return tile


class Tiling:
    def __init__(self, call: Call) -> None:
        self._call = call
        side, self._elements = _CPU_TILE if call.query.is_cpu else _GPU_TILE
        self.queries = _spans(call.query.shape[2], side, 1)
        self._rows = self.queries[0].padded if self.queries else 1
        self._keys = _spans(call.key.shape[2], min(side * side // self._rows, _MOST_KEYS), _LEAST_KEYS)
        self._segments = None if call.segments is None else call.segments.cpu()

    def heads(self) -> Iterator[Heads]:
        batch, heads, _, width = self._call.query.shape
        key_heads = self._call.key.shape[1]
        group = heads // key_heads
        columns = self._keys[0].padded if self._keys else 1
        each = max(group * self._rows, width, 1) * max(columns, width)
        count = max(1, self._elements // each)
        batch_step = max(1, count // key_heads)
        for row, head in itertools.product(range(0, batch if heads else 0, batch_step), range(0, key_heads, count)):
            yield Heads(
                slice(row, row + batch_step), slice(head * group, (head + count) * group), slice(head, head + count)
            )

    def keys(self, heads: Heads, queries: Span) -> list[Span]:
        """Those of which the queries may see any."""
        first, stop = self._reach(queries.start)[0], self._reach(queries.stop - 1)[1]
        spans = [keys for keys in self._keys if keys.start < stop and keys.stop > first]
        if self._segments is None:
            return spans
        ids = self._segments[heads.batch]
        own = ids[:, -self._call.query.shape[2] :][:, queries.indices]
        least, most = own.aminmax(dim=1, keepdim=True)
        return [keys for keys in spans if ((ids[:, keys.indices] >= least) & (ids[:, keys.indices] <= most)).any()]

    def present(self, heads: Heads, keys: Span) -> Tensor | None:
        """`[batch, 1, 1, keys]`: False for keys that no query sees. None if there are none."""
        first, stop = self._reach(0)[0], min(self._reach(self._call.query.shape[2] - 1)[1], keys.stop)
        masks = []
        if first > keys.start or stop < keys.start + keys.padded:
            positions = self._positions(keys)
            masks.append(((positions >= first) & (positions < stop))[None])
        if self._call.key_mask is not None:
            masks.append(padded(self._call.key_mask[heads.batch, keys.indices], (keys.padded,), torch.bool))
        return _all_of([mask[:, None, None] for mask in masks])

    def seen(self, heads: Heads, queries: Span, keys: Span, masks: list[Tensor | None]) -> Tensor | None:
        """Which query sees which key, given that `masks` must allow it too. None if all do."""
        call = self._call
        masks = masks.copy()
        inside = self._reach(queries.stop - 1)[0] <= keys.start and keys.stop <= self._reach(queries.start)[1]
        if call.diagonal is not None and not inside:
            ages = self._positions(queries)[:, None] + call.diagonal - self._positions(keys)
            masks += [ages >= 0, None if call.window is None else ages < call.window]
        if call.segments is not None:
            ids = call.segments[heads.batch]
            own = padded(ids[:, -call.query.shape[2] :][:, queries.indices], (queries.padded,), ids.dtype)
            masks.append(
                own[:, None, :, None] == padded(ids[:, keys.indices], (keys.padded,), ids.dtype)[:, None, None]
            )
        return _all_of([mask for mask in masks if mask is not None])

    def _reach(self, query: int) -> tuple[int, int]:
        """The first key of a query, and the one after its last."""
        if self._call.diagonal is None:
            return 0, self._call.key.shape[2]
        stop = query + self._call.diagonal + 1
        return 0 if self._call.window is None else stop - self._call.window, stop

    def _positions(self, span: Span) -> Tensor:
        return torch.arange(span.padded, device=self._call.query.device) + span.start


def _spans(length: int, most: int, least: int) -> list[Span]:
    bounds = ((start, min(start + most, length)) for start in range(0, length, most))
    return [Span(start, stop, max(least, 1 << (stop - start - 1).bit_length())) for start, stop in bounds]


def _all_of(masks: list[Tensor]) -> Tensor | None:
    return functools.reduce(torch.bitwise_and, masks) if masks else None
