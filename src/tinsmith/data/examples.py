"""A prompt and its answer as tokens, marked by csrc/data/answers.h with what is trained on."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tinsmith.data import library

Tokens = NDArray[np.int32]


def span(values: NDArray[np.integer]) -> tuple[bytes, int]:
    """An array as the C++ library takes it."""
    return values.tobytes(), len(values)


@dataclass(frozen=True)
class Example:
    marked: Tokens  # a token whose prediction carries no loss stands as its complement

    def __len__(self) -> int:
        return len(self.marked)

    @property
    def tokens(self) -> Tokens:
        return np.where(self.trained, self.marked, ~self.marked)

    @property
    def trained(self) -> NDArray[np.bool_]:
        return self.marked >= 0

    def absorb(self, earlier: "Example") -> bool:
        """If this starts with all of `earlier`, it takes on that one's answers."""
        return bool(library.call("absorb", self.marked.ctypes.data, len(self), *span(earlier.marked)))


def mark_answer(prompt: Tokens, whole: Tokens, ending: int | None, stops: Sequence[int], *, is_turn: bool) -> Example:
    """`ending` closes an answer that none of `stops` does. If `is_turn`, what follows the last one is dropped."""
    room = (ctypes.c_int32 * (len(whole) + 1))()
    closing = library.optional_token(ending), *span(np.array(stops, np.int64))
    count = library.call("mark", *span(prompt), *span(whole), *closing, is_turn, room)
    return Example(np.frombuffer(memoryview(room), np.int32, count))


def shared_length(first: Tokens, second: Tokens) -> int:
    return library.call("shared_length", *span(first), *span(second))
