"""How long rows may be."""

from typing import NamedTuple

from tinsmith.errors import UsageError

DEFAULT_SEQ_LEN = 512
_ANY_LENGTH = 1 << 30


class Lengths(NamedTuple):
    """The most inputs in a row."""

    example: int  # a longer one is cut
    text: int  # a longer one goes on in the next row
    reason: str  # for the first, such as "--seq-len 512"


def row_lengths(asked: int | None, positions: int | None, model: str, text: int = DEFAULT_SEQ_LEN) -> Lengths:
    """What `--seq-len` comes to for a model with so many positions. Unasked, rows of text have `text` tokens."""
    if asked is None:
        most = positions or _ANY_LENGTH
        return Lengths(most, min(text, most), f"the model's {most:,} positions")
    if positions is not None and asked > positions:
        raise UsageError(f"--seq-len {asked} is more than the {positions} positions of {model}; lower it")
    return Lengths(asked, asked, f"--seq-len {asked}")
