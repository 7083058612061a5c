"""What a recording consists of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NotReplayableError(Exception):
    """Why a pass runs eagerly, as a clause about it: "it reads a value on the host"."""


@dataclass(eq=False)
class Buffer:
    """A tensor that a pass is given, or that one of its calls returns."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    constant: Tensor | None = None
    is_shared: bool = False  # with a buffer of another dtype

    @classmethod
    def like(cls, tensor: Tensor, *, is_constant: bool = False) -> "Buffer":
        return cls(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride(), tensor if is_constant else None)

    def whole(self) -> "View":
        return View(self, 0, self.sizes, self.strides)


class View(NamedTuple):
    buffer: Buffer
    offset: int  # from the buffer's first element
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Call:
    """`op(*args, **kwargs)`, where views stand for the tensors."""

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Buffer | None] = field(default_factory=list)  # None for what is no new tensor

    def views(self) -> Iterator[View]:
        for value in (*self.args, *self.kwargs.values()):
            yield from (each for each in (value if type(value) is list else (value,)) if type(each) is View)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With a tensor for each of `views`. Returns the new ones."""
        given = iter(tensors)
        args = _filled(list(self.args), given)
        returned = self.op(*args, **{name: _filled(each, given) for name, each in self.kwargs.items()})
        return [each for each, buffer in zip(listed(returned), self.results, strict=True) if buffer is not None]


def _filled(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) is list:
        return [_filled(each, tensors) for each in value]
    return next(tensors) if type(value) is View else value


def listed(returned: Any) -> list[Any]:
    """An op's results, one by one."""
    if isinstance(returned, list | tuple):
        return [each for part in returned for each in (part if isinstance(part, list) else (part,))]
    return [] if returned is None else [returned]
