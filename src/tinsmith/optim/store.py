"""Where an optimizer's state lives. By default that is the memory of its parameter's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tinsmith.optim.batch import Batch, Update
from tinsmith.optim.state import Field, State


class Store:
    def reserve(self, fields: Sequence[Field]) -> None:
        """Told of each new group's state before any of it is made."""

    def zeros(self, field: Field, device: torch.device) -> Tensor:
        """One tensor of the state of a parameter on `device`."""
        return torch.zeros(field.shape, dtype=field.dtype, device=device)

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `zeros` could have made it. Other state is copied in."""
        return tensor.device == device

    def lend(self) -> None:
        """Called before anything but a step reads or writes the state."""

    def begin(self, states: Sequence[State], *, backward: bool) -> None:
        """A step starts. It will probably visit these states, in this order."""

    def step(self, batch: Batch, update: Update) -> None:
        update(batch)

    def end(self) -> None:
        """The step is over, or has failed."""

    def close(self) -> None:
        """Give up whatever it holds outside the process."""
