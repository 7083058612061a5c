"""The rows of a token store, and the padded or packed batches that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tinsmith.data import library
from tinsmith.data.examples import Example, span
from tinsmith.data.tally import Origins

IGNORED = -100  # a target that carries no loss; torch's default `ignore_index`


@dataclass(frozen=True)
class TokenBatch:
    """Rows padded on the right, where a causal model cannot see it, so that no attention mask is needed."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]  # the token that follows each input, or IGNORED
    token_count: int  # inputs that are not padding
    positions: NDArray[np.int64] | None  # only if some row holds several samples: they restart at each
    target_count: int
    places: NDArray[np.int64]  # of the targets in the flattened rows, and then of others up to one of few sizes
    labels: NDArray[np.int64]  # the target at each of those places


class Store(library.Handle):
    """A checked, mapped and split token store. It needs `file` no longer."""

    def __init__(self, file: IO[bytes], held_out_tokens: int) -> None:
        self.facts = library.StoreFacts()
        super().__init__("store", file.fileno(), held_out_tokens, self.facts)


class Rows:
    """The rows to train on, or those held out. Each has at most the store's limit of inputs, and one token more."""

    def __init__(self, store: Store, origins: Origins, *, held_out: bool) -> None:
        self._store = store
        self._origins = origins
        self._part = int(held_out)

    def __len__(self) -> int:
        return int(self._store.facts.sizes[self._part])

    @property
    def longest(self) -> int:
        """The most inputs in a row."""
        return int(self._store.facts.longest[self._part])

    def batch(self, indices: Sequence[int], *, packed: bool = False, fine: bool = False) -> TokenBatch:
        """If `packed`, short rows are laid end to end, for a model that keeps them apart by their positions.

        `fine` pads less, and so gives more shapes, which cost a CPU little.
        """
        facts = library.BatchFacts()
        self._store.call("batch", self._part, *span(np.array(indices, np.int64)), packed, fine, facts)
        values, places, labels = (
            np.frombuffer(bytearray(view.copy()), np.int64) for view in (facts.values, facts.places, facts.labels)
        )
        inputs, targets, positions = values.reshape(3, facts.rows, facts.width)
        restarts = positions if facts.rows < len(indices) else None
        return TokenBatch(inputs, targets, facts.inputs, restarts, facts.targets, places, labels)

    def origin(self, index: int) -> str:
        """Where a row comes from, as "FILE, line N"."""
        origin, _ = self._row(index)
        return self._origins.name((origin.file, origin.line))

    def example(self, index: int) -> Example:
        _, marked = self._row(index)
        return Example(marked)

    def _row(self, index: int) -> tuple[library.Origin, NDArray[np.int32]]:
        origin, marked = library.Origin(), library.View()
        self._store.call("row", self._part, int(index), origin, marked)
        return origin, np.frombuffer(marked.copy(), np.int32)


def padded_size(size: int) -> int:
    """Round up to one of few sizes (16, 32 ... 128, 160 ... 256, 320 ...): MPS keeps a compiled graph per shape."""
    return library.call("padded_size", int(size))
