"""Activations that are made again in the backward pass, exactly as they were the first time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.backends import current_backend, use_backend
from tinsmith.nn.checkpoint import checkpoint, has_saving_hooks


def repeatable(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function`, for a checkpoint: later calls get the first one's back end and its random numbers on MPS.

    A checkpoint rewinds the generators of the CPU and CUDA, but not that of MPS, where dropout would draw another mask.
    """
    if torch.compiler.is_compiling():
        return function
    backend = current_backend()
    state = torch.mps.get_rng_state() if device.type == "mps" else None
    has_run = False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        with contextlib.ExitStack() as stack:
            if has_run and state is not None:
                stack.enter_context(_mps_generator_at(state))
            if backend != current_backend():
                stack.enter_context(use_backend(backend))
            has_run = True
            return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def _mps_generator_at(state: Tensor) -> Iterator[None]:
    present = torch.mps.get_rng_state()
    torch.mps.set_rng_state(state)
    try:
        yield
    finally:
        torch.mps.set_rng_state(present)


def pinned(module: nn.Module, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, which uses `module`: in a backward pass it sees the module as it is now.

    By then `functional_call` may have taken its weights back, peft its hooks, or `eval()` turned dropout off.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return function
    parts = list(module.modules())
    then = [
        {name: value.copy() if isinstance(value, dict) else value for name, value in vars(part).items()}
        for part in parts
    ]

    def install(states: list[dict[str, Any]]) -> None:
        for part, state in zip(parts, states, strict=True):
            object.__setattr__(part, "__dict__", state)

    def run(*inputs: Tensor) -> Tensor:
        if torch._C._current_graph_task_id() < 0:  # not in a backward pass
            return function(*inputs)
        present = [vars(part) for part in parts]
        install(then)
        try:
            return function(*inputs)
        finally:
            install(present)

    return run


def is_recomputed() -> bool:
    """Whether this code runs under a checkpoint: torch's usual kind takes what is saved, and its older kind runs it."""
    return has_saving_hooks() or torch._C._current_graph_task_id() >= 0


def checkpointed(function: Callable[..., Tensor], *inputs: Tensor, random: bool = True) -> Tensor:
    """`function(*inputs)`, saving only the inputs. `random` says whether it may draw random numbers."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(repeatable(function, inputs[0].device), *inputs, random=random)
    return output


def without_saving(
    consume: Callable[[Tensor], Tensor], value: Tensor, make: Callable[..., Tensor], *inputs: Tensor, random: bool
) -> Tensor:
    """`consume(value)`, where `value` is `make(*inputs)`. Neither it nor any copy of it is saved.

    A checkpoint stops once it has all that was saved, so a product that ends `consume` is not repeated.
    """
    if torch.compiler.is_compiling():
        return checkpointed(lambda *tensors: consume(make(*tensors)), *inputs)
    unused, differentiable = [value], value.requires_grad

    def run(*tensors: Tensor) -> Tensor:
        if unused:
            return consume(unused.pop())
        # Gradients flow through the first run's graph. This run only has to save what that one did.
        with torch.no_grad():
            remade = make(*tensors)
        return consume(remade.requires_grad_(differentiable))

    return checkpointed(run, *inputs, random=random)
