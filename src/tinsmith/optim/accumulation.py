"""Adds up the bf16 gradients of many backward passes.

Autograd rounds the sum to 8 bits after each pass, so the later passes of a long step count for less and less. Here
each gradient has a residual beside it for as long as the passes last, which gives the sum 16 bits.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from tinsmith.ops.accumulate import accumulate, new_residual
from tinsmith.optim import shards

# So few roundings add about as much error as the last one, which no sum escapes. That is not worth the memory.
_MOST_PLAIN_PASSES = 4


def residual_bytes(parameter: Tensor, passes: int) -> int:
    """What a step of so many passes holds beside the parameter's gradient."""
    needs_one = passes > _MOST_PLAIN_PASSES and parameter.dtype == torch.bfloat16 and parameter.requires_grad
    return parameter.numel() if needs_one else 0


def reduces_in_fp32(processes: int) -> bool:
    """Whether so many processes average their gradients in fp32. The sum of two is rounded only once as it is."""
    return processes > 2


class GradientSums:
    """For one step. Run each pass within `adding()`; `.grad` is then the sum so far, rounded once."""

    def __init__(self, parameters: Iterable[Tensor], passes: int) -> None:
        self._parameters = [parameter for parameter in parameters if residual_bytes(parameter, passes)]
        self._residuals: dict[Tensor, Tensor] = {}
        self._set_aside: dict[Tensor, Tensor] = {}

    @contextmanager
    def adding(self) -> Iterator[None]:
        """A sum is set aside so that autograd stores the new term alone, and is back before DDP looks at it."""
        with ExitStack() as hooks:
            for parameter in self._parameters:
                if parameter.grad is None:
                    continue
                if shards.is_distributed(parameter):  # FSDP2 stores the term itself, and runs only the second hook
                    self._before(parameter, None)
                else:
                    hooks.enter_context(parameter.register_hook(partial(self._before, parameter)))
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._after))
            try:
                yield
            finally:
                while self._set_aside:  # those that this pass did not reach
                    parameter, parameter.grad = self._set_aside.popitem()

    def _before(self, parameter: Tensor, _term: Tensor | None) -> None:
        if parameter.grad is not None:
            self._set_aside[parameter], parameter.grad = parameter.grad, None

    @torch.no_grad()
    def _after(self, parameter: Tensor) -> None:
        if (total := self._set_aside.pop(parameter, None)) is None:
            return
        term, parameter.grad, own = parameter.grad, total, shards.local(total)
        if term is not None and own.numel():
            if parameter not in self._residuals:
                self._residuals[parameter] = new_residual(own)
            accumulate(own, self._residuals[parameter], shards.local(term))
