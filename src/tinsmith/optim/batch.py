"""The work of one step, in the form that every back end takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.optim.state import State, field_names


class Variant(NamedTuple):
    """What picks a kernel."""

    weights: torch.dtype
    gradients: torch.dtype
    bits: int
    moments: int = 2

    def __str__(self) -> str:
        return f"{self.weights} weights, {self.gradients} gradients, {self.bits}-bit state".replace("torch.", "")

    @property
    def field_names(self) -> tuple[str, ...]:
        return field_names(self.bits, self.moments)


@dataclass
class Batch:
    """Parameters of one group that share a device and a variant. Each state's `step` is that of the step before."""

    device: torch.device
    variant: Variant
    weights: list[Tensor]
    gradients: list[Tensor]
    states: list[State]
    # The noise follows the parameter's place in the optimizer, and each element's in the whole parameter.
    indices: list[int]
    offsets: Sequence[int] = ()  # of each member's first element; empty where all are whole

    def offset(self, member: int) -> int:
        return self.offsets[member] if self.offsets else 0

    def tensors(self, member: int) -> list[Tensor]:
        return [self.states[member][name] for name in self.variant.field_names]


Update = Callable[[Batch], None]  # changes the weights and the state's tensors, but not its step counts
