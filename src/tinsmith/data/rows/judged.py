"""The rows of preference data, and their batches. csrc/data/judged_rows.h lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tinsmith.data.rows.lengths import padded_size
from tinsmith.data.rows.store import Rows
from tinsmith.data.tokens.encoder import Encoder, Example
from tinsmith.native import library

_VERDICT_MARK = -(1 << 31)


class AnswerBatch(NamedTuple):
    """Its samples are each row's good one, and then its bad one."""

    inputs: Tensor  # [rows, width]
    positions: Tensor | None  # only if some row holds several samples
    targets: Tensor  # [3, targets]: the place of each, its label and its sample
    # Only where prompts are shared. Attention sees other rows, in which every sample is whole.
    spread: Tensor | None  # [rows, width] of those: each place's input
    segments: Tensor | None  # and its sample, if some row holds several
    gather: Tensor | None  # each input's place there
    samples: int
    token_count: int


@dataclass(frozen=True, eq=False)
class JudgedRows(Rows):
    """Each is a pair of samples, or one good or bad sample. `longest` is of a sample."""

    sizes: NDArray[np.int64]  # [rows, 3]: the inputs of the good sample and of the bad, and those that they share

    @staticmethod
    def of(rows: Rows) -> "JudgedRows":
        sizes = library.ops()._store_judged_sizes(rows.store.handle, rows.is_held_out).numpy().reshape(-1, 3)
        return JudgedRows(rows.store, rows.origins, rows.is_held_out, rows.count, int(sizes.max(initial=0)), sizes)

    @property
    def is_good(self) -> NDArray[np.bool_]:
        return self.sizes[:, 0] > 0

    def width(self, index: int, *, shared: bool) -> int:
        """The most places that a row takes in a batch."""
        good, bad, both = self.sizes[index].tolist()
        return padded_size(good + bad - both) if shared else padded_size(max(good, bad)) * (2 if good and bad else 1)

    def widest(self, *, shared: bool) -> int:
        needs = self.sizes @ (1, 1, -1) if shared else self.sizes.max(1)
        return self.width(int(needs.argmax()), shared=shared) if self.count else 0

    def answers(
        self,
        indices: Sequence[int],
        *,
        packed: bool,
        fine: bool,
        shared: bool = False,
        scores_prompts: bool = False,
        answers_of: Sequence[int] = (),
    ) -> AnswerBatch:
        """If `shared`, a pair's prompt stands once. With `answers_of`, each row takes that other row's answer."""
        rows_asked = (self.store.handle, self.is_held_out, [*map(int, indices)], [*map(int, answers_of)])
        made = library.ops()._store_judged_batch(*rows_asked, packed, shared, scores_prompts, fine)
        values, targets, whole, gather, (rows, whole_rows, samples, token_count) = made
        inputs, positions = values.view(2, rows, -1)
        spread, segments = whole.view(2, whole_rows, -1) if shared else (None, None)
        restarts, segments = positions if rows < samples else None, segments if whole_rows < samples else None
        return AnswerBatch(
            inputs, restarts, targets.view(3, -1), spread, segments, gather if shared else None, samples, token_count
        )

    def samples(self, index: int) -> dict[str, Example]:
        marked = self.example(index).marked
        mark = int(np.flatnonzero(marked == _VERDICT_MARK)[0])
        sides = {"good": marked[:mark], "bad": marked[mark + 1 :]}
        return {name: Example(each) for name, each in sides.items() if len(each)}

    def shown(self, index: int, encoder: Encoder, *, whole: bool = False) -> str:
        samples = self.samples(index).items()
        return "".join(f"\n  {name + ':':6}{encoder.show(each, whole=whole)}" for name, each in samples)
