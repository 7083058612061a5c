"""Random numbers on a tape.

A checkpoint draws the same numbers again in the backward pass, by setting the generator in Python, which a tape does
not see. So a random call also returns the generator's state, and the call that repeats it takes that state.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tinsmith.replay.calls import listed

CPU = torch.device("cpu")


def state_of(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def undrawn(*devices: torch.device) -> Iterator[None]:
    """Afterwards, the generators are as they were."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.callback(_set_state, device, state_of(device))
        yield


@dataclass(frozen=True)
class Draw:
    op: Callable[..., Any]
    device: torch.device

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return [state_of(self.device), *listed(self.op(*args, **kwargs))]


@dataclass(frozen=True)
class DrawAgain:
    op: Callable[..., Any]
    device: torch.device

    def __call__(self, state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with undrawn(self.device):
            _set_state(self.device, state)
            return self.op(*args, **kwargs)
