"""Wording that errors share."""

from collections.abc import Iterable

_LISTED_NAMES = 3


def some_of(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:_LISTED_NAMES])


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
