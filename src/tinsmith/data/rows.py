"""Rows of tokens, and the padded or packed batches that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tinsmith.data.encoder import Example
from tinsmith.errors import KernelUnavailableError
from tinsmith.native import library

IGNORED = -100  # a target that carries no loss; torch's default `ignore_index`
_SMALLEST_STEP = 16
_SIZES_PER_DOUBLING = 4


@dataclass(frozen=True)
class TokenBatch:
    """Rows padded on the right, where a causal model cannot see it, so that no attention mask is needed."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]  # the token that follows each input, or IGNORED
    token_count: int  # inputs that are not padding
    positions: NDArray[np.int64] | None = None  # only if some row holds several samples: they restart at each

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


class Rows(Protocol):
    """All that training asks of a store of tokens."""

    def __len__(self) -> int: ...

    @property
    def longest(self) -> int:
        """The most inputs in a row."""

    def batch(self, indices: Sequence[int], *, packed: bool = False) -> TokenBatch:
        """If `packed`, short rows are laid end to end, for a model that keeps them apart by their positions."""

    def origin(self, index: int) -> str:
        """Where a row comes from, for a message."""


class MemoryRows:
    """Rows held in memory. Each has at most `max_length` inputs, so one token more than that."""

    def __init__(self, examples: Sequence[Example], max_length: int) -> None:
        self._tokens = np.concatenate([np.empty(0, np.int32), *(each.tokens for each in examples)], dtype=np.int32)
        self._trained = np.concatenate([np.empty(0, np.bool_), *(each.trained for each in examples)])
        self._bounds = np.cumsum([0, *(len(each.tokens) for each in examples)], dtype=np.int64)
        self._lengths = np.diff(self._bounds) - 1
        self._widths = [min(padded_size(1), max_length)]
        while self._widths[-1] < max_length:
            self._widths.append(min(padded_size(self._widths[-1] + 1), max_length))

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def longest(self) -> int:
        return int(self._lengths.max(initial=0))

    def batch(self, indices: Sequence[int], *, packed: bool = False) -> TokenBatch:
        chosen = list(indices)
        return self._packed(chosen) if packed else self._padded(chosen)

    def origin(self, index: int) -> str:
        return f"row {index + 1}"

    def _packed(self, chosen: list[int]) -> TokenBatch:
        store = map(torch.from_numpy, (self._tokens, self._trained, self._bounds))
        inputs, targets, positions = library.ops().pack_rows(*store, chosen, self._widths).cpu().numpy()
        shares_rows = len(inputs) < len(chosen)
        return TokenBatch(inputs, targets, int(self._lengths[chosen].sum()), positions if shares_rows else None)

    def _padded(self, chosen: list[int]) -> TokenBatch:
        lengths = self._lengths[chosen]
        shape = (len(chosen), min(padded_size(int(lengths.max())), self._widths[-1]))
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        for row, (start, length) in enumerate(zip(self._bounds[chosen], lengths, strict=True)):
            following = slice(start + 1, start + length + 1)
            inputs[row, :length] = self._tokens[start : start + length]
            targets[row, :length] = np.where(self._trained[following], self._tokens[following], IGNORED)
        return TokenBatch(inputs, targets, int(lengths.sum()))


def can_pack() -> bool:
    """Packing needs the C++ library. Without it, rows are padded, which gives the same loss."""
    try:
        library.ops()
    except KernelUnavailableError:
        return False
    return True


def padded_size(size: int) -> int:
    """Round up to one of few sizes (16, 32 ... 128, 160 ... 256, 320 ...): MPS keeps a compiled graph per shape."""
    power_below = 1 << max((size - 1).bit_length() - 1, 0)
    step = max(_SMALLEST_STEP, power_below // _SIZES_PER_DOUBLING)
    return -(-size // step) * step
