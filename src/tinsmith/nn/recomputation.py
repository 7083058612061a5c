"""The state, besides its inputs, that a recomputed call must find as it was in the forward pass.

An activation checkpoint runs a function again during backward. If anything that the function reads has changed by
then, the gradients are silently wrong. So each kind of state is recorded in the forward pass, and put back for the
length of the second run:

    TorchState           the CPU's and CUDA's generators, autocast, the default device (as torch's checkpoint does)
    with_backend_state   MPS's generator and Tinsmith's back end (which torch's checkpoint does not know)
    with_module_state    a module's attributes, for a checkpoint that the user has not asked for
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.backends import current_backend, use_backend

AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


class TorchState:
    """torch's global state at this moment, for a call whose inputs are on `devices`."""

    def __init__(self, devices: set[torch.device]) -> None:
        started = torch.cuda.default_generators  # none before CUDA has started, as with fake tensors
        of_cuda = [started[each.index] for each in devices if each.type == "cuda" and started]
        self._generators = [(each, each.get_state()) for each in (torch.default_generator, *of_cuda)]
        self._autocasts = {kind: _autocast(kind) for kind in AUTOCAST_DEVICES}
        self._default_device = torch.get_default_device()

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Puts the state back until `stack` closes."""
        for generator, state in self._generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        for kind, autocast in self._autocasts.items():
            # A device's thread inherits autocast, but only leaving the context frees the weights that it cast.
            if autocast[1] or autocast != _autocast(kind):
                stack.enter_context(torch.autocast(kind, *autocast))
        # In a backward pass, torch reports the device of `set_default_device` and does not use it.
        if self._default_device.type != "cpu" or torch.get_default_device().type != "cpu":
            stack.enter_context(self._default_device)


def _autocast(kind: str) -> tuple[torch.dtype, bool, bool]:
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled()


def with_backend_state(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    """Wraps `function`, so that later calls use the back end and the MPS random numbers (dropout) of the first."""
    if torch.compiler.is_compiling():
        return function
    backend, has_run = current_backend(), False
    mps_state = torch.mps.get_rng_state() if _any_on_mps(inputs) else None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if mps_state is not None:
                stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
                torch.mps.set_rng_state(mps_state)
            if backend != current_backend():
                stack.enter_context(use_backend(backend))
            return function(*args, **kwargs)

    return run


def _any_on_mps(inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(each, Tensor) and each.device.type == "mps" for each in inputs)


def with_module_state(module: nn.Module, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps `function`, which uses `module`, so that during backward it sees the module's attributes as they are now.

    By then `functional_call` may have swapped the weights back, peft removed its hooks, or `eval()` turned dropout off.
    No tensor is copied: only each submodule's `__dict__`, and the dicts in it that hold parameters and hooks.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return function
    parts = list(module.modules())
    recorded = [
        {name: value.copy() if isinstance(value, dict) else value for name, value in vars(part).items()}
        for part in parts
    ]

    def install(states: list[dict[str, Any]]) -> None:
        for part, state in zip(parts, states, strict=True):
            object.__setattr__(part, "__dict__", state)

    def run(*inputs: Tensor) -> Tensor:
        if not is_in_backward():
            return function(*inputs)
        current = [vars(part) for part in parts]
        install(recorded)
        try:
            return function(*inputs)
        finally:
            install(current)

    return run
