"""The token store, which csrc/data keeps: writing one, and its rows as padded or packed batches."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tinsmith.data.counts import Origins, Place
from tinsmith.data.rows.lengths import Lengths
from tinsmith.data.tokens.encoder import Encoder, Example, Tokens
from tinsmith.messages import first_line
from tinsmith.native import library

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


def _on_disk(op: Callable[..., Any], *arguments: Any) -> Any:
    """torch turns every error of C++ into a RuntimeError. Here it is a full disk, or a damaged store."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        raise OSError(first_line(error)) from None


class Writer:
    """Cuts tokens into rows as they arrive. csrc/data/store_writer.h says how."""

    def __init__(self, file: IO[bytes], scratch: IO[bytes], lengths: Lengths, bos_id: int | None) -> None:
        self._ops = library.ops()
        self._handle = self._ops._writer_open(file.fileno(), scratch.fileno(), lengths.example, lengths.text, bos_id)
        weakref.finalize(self, self._ops._writer_close, self._handle)

    def add_examples(
        self, tokens: Tokens, spans: Sequence[int], examples: Sequence[tuple[int, bool, int, int]], *, trains_all: bool
    ) -> list[list[int]]:
        """Each example is its number of spans, whether it opens a record, its file and its line.

        Returns for each the inputs that it needs, its targets, and those of them that were kept.
        """
        tables = (torch.from_numpy(np.array(each, np.int64)) for each in (spans, examples))
        outcomes = _on_disk(self._ops._writer_add_examples, self._handle, torch.from_numpy(tokens), *tables, trains_all)
        return list(outcomes.view(-1, 3).tolist())

    def add_judged(self, tokens: Tokens, spans: Sequence[int], rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Likewise. Each row has two numbers of spans: those of its good sample, and of its bad one."""
        tables = (torch.from_numpy(np.array(each, np.int64)) for each in (spans, rows))
        outcomes = _on_disk(self._ops._writer_add_judged, self._handle, torch.from_numpy(tokens), *tables)
        return list(outcomes.view(-1, 3).tolist())

    def add_text(self, tokens: Tokens, line_breaks: NDArray[np.uint8], place: Place) -> None:
        _on_disk(self._ops._writer_add_text, self._handle, *map(torch.from_numpy, (tokens, line_breaks)), *place)

    def end_text(self, closing: int | None, place: Place) -> bool:
        """Whether the text was long enough to have a target."""
        return bool(_on_disk(self._ops._writer_end_text, self._handle, closing, *place))

    def begin_evaluation(self) -> None:
        _on_disk(self._ops._writer_begin_evaluation, self._handle)

    def finish(self, summary: str) -> None:
        _on_disk(self._ops._writer_finish, self._handle, summary)


class Store:
    """A checked and mapped token store, which needs `file` no longer. A group is a record, or a row of text."""

    def __init__(self, file: IO[bytes]) -> None:
        ops = library.ops()
        self.handle: int = _on_disk(ops._store_open, file.fileno())
        weakref.finalize(self, ops._store_close, self.handle)
        self.summary: str = ops._store_summary(self.handle)
        self.groups, self.evaluation_groups, self.targets, self.largest_token = ops._store_contents(self.handle)

    def split(self, groups: int, tokens: int, origins: Origins) -> "Split":
        """Holds out so many groups, or fewer once they reach so many tokens. csrc/data/split.h says which."""
        *sizes, _, repeated, first, second = library.ops()._store_split(self.handle, groups, tokens)
        parts = (Rows(self, origins, bool(part), sizes[part], sizes[2 + part]) for part in (0, 1))
        return Split(next(parts), next(parts), repeated, f"{first % 2**64:016x}{second % 2**64:016x}")


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows to train on, or those held out. Each has its inputs, and one token more."""

    store: Store
    origins: Origins
    is_held_out: bool
    count: int
    longest: int  # the most inputs in a row

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int], *, packed: bool = False, fine: bool = False) -> TokenBatch:
        """If `packed`, short rows are laid end to end, for a model that keeps them apart by their positions.

        `fine` pads less, and so gives more shapes, which cost a CPU little.
        """
        chosen = [*map(int, indices)]
        *tensors, sizes = library.ops()._store_batch(self.store.handle, self.is_held_out, chosen, packed, fine)
        (values, places, labels), (rows, width, token_count, target_count) = (each.numpy() for each in tensors), sizes
        inputs, targets, positions = values.reshape(3, rows, width)
        restarts = positions if rows < len(indices) else None
        return TokenBatch(inputs, targets, token_count, restarts, target_count, places, labels)

    def origin(self, index: int) -> str:
        """Where a row comes from, as "FILE, line N"."""
        file, line = self._row(index)[:2].tolist()
        return self.origins.name((file, line))

    def example(self, index: int) -> Example:
        """The tokens of a row, and which of them are trained on."""
        return Example(self._row(index)[2:])

    def shown(self, index: int, encoder: Encoder, *, whole: bool = False) -> str:
        """To follow a colon."""
        return " " + encoder.show(self.example(index), whole=whole)

    def _row(self, index: int) -> NDArray[np.int64]:
        row: NDArray[np.int64] = library.ops()._store_row(self.store.handle, self.is_held_out, int(index)).numpy()
        return row


class Split(NamedTuple):
    train: Rows
    held_out: Rows
    repeated_groups: int  # of those given for evaluation: passed over, as they are trained on too
    fingerprint: str  # of the tokens, the masks and the split; the same on every machine
