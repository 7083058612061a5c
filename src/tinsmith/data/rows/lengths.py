"""How long rows may be."""

from typing import NamedTuple

from tinsmith.errors import Phrase, Setting, UsageError

DEFAULT_SEQ_LEN = 512
_ANY_LENGTH = 1 << 30


class Lengths(NamedTuple):
    """The most inputs in a row."""

    example: int  # a longer one is cut
    text: int  # a longer one goes on in the next row
    reason: str | Setting  # what limits an example: the user's `seq_len`, or else a description


def row_lengths(asked: int | None, positions: int | None, model: str, text: int = DEFAULT_SEQ_LEN) -> Lengths:
    """The lengths for the user's `seq_len` and a model with so many positions. Without one, text is cut at `text`."""
    if asked is None:
        most = positions or _ANY_LENGTH
        return Lengths(most, min(text, most), f"the model's {most:,} positions")
    setting = Setting("seq_len", asked)
    if positions is not None and asked > positions:
        raise UsageError(Phrase("{} is more than the {} positions of {}", setting, positions, model), "lower it")
    return Lengths(asked, asked, setting)


def padded_size(size: int) -> int:
    """Round up to one of few sizes (16, 32 ... 128, 160 ... 256, 320 ...), as csrc/data/pack_rows.h does for batches.

    MPS keeps a compiled graph for each shape.
    """
    step = max(16, (1 << max(size - 1, 0).bit_length()) // 8)
    return -(-size // step) * step
