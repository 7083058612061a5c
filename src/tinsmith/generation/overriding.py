"""Gives layers another `forward` for the length of a step. A prompt finds them as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = dict[nn.Module, Callable[..., Any]]


@contextmanager
def overridden(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """None stands for the class's own."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    try:
        _set(forwards)
        yield
    finally:
        _set(before)


def _set(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> None:
    for layer, forward in forwards.items():
        if forward is None:
            vars(layer).pop("forward", None)
        else:
            vars(layer)["forward"] = forward
