"""A layer's arguments and results, as tensors and the rest."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tinsmith.replay.calls import NotReplayableError

_PLAIN = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device))


def described(value: Any, tensors: dict[Tensor, int]) -> Hashable:
    """All but its tensors, which are numbered in `tensors`. A class can offer its contents as `replay_parts()`."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Tensor):
        return tensors.setdefault(value, len(tensors))
    if kind in (tuple, list):
        return kind, *[described(each, tensors) for each in value]
    if isinstance(value, Mapping):
        return kind, *[(name, described(each, tensors)) for name, each in value.items()]
    if hasattr(kind, "replay_parts"):
        return kind, described(value.replay_parts(), tensors)
    raise NotReplayableError(f"it takes or returns a {kind.__name__}")


def mapped(value: Any, leaf: type, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, in which each `leaf` has gone through `function`."""
    if isinstance(value, leaf):
        return function(value)
    kind = type(value)
    if kind in (tuple, list):
        return kind(mapped(each, leaf, function) for each in value)
    if isinstance(value, Mapping):
        return kind({name: mapped(each, leaf, function) for name, each in value.items()})
    return value
