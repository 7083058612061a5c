"""The optimizer that a run's settings ask for."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from tinsmith import optim
from tinsmith.optim.base import Optimizer
from tinsmith.optim.state import state_bytes
from tinsmith.runs.settings import Settings

_NAMING_BYTES = 1024  # for the names and shapes of one parameter's tensors


class Rule(NamedTuple):
    build: Callable[..., Optimizer]
    moments: int


RULES = {"adamw": Rule(optim.AdamW, 2), "lion": Rule(optim.Lion, 1), "sgd": Rule(partial(optim.SGD, momentum=0.9), 1)}


def make_optimizer(parameters: list[nn.Parameter], settings: Settings) -> Optimizer:
    """It does the clipping. If its `last_grad_norm` is not finite, it has skipped its step."""
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if settings.weight_decay:
        groups = [
            {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in parameters if each.ndim <= 1]},
        ]
    return RULES[settings.optimizer].build(
        [group for group in groups if group["params"]],
        lr=settings.lr,
        weight_decay=0.0,
        state_bits=settings.state_bits,
        seed=settings.seed,
        max_grad_norm=settings.clipping_norm,
        offload_dir=settings.offload_dir,
    )


def state_size(parameters: Iterable[nn.Parameter], settings: Settings) -> int:
    """Bytes in a checkpoint."""
    moments = RULES[settings.optimizer].moments
    return sum(state_bytes(each.numel(), settings.state_bits, moments) + _NAMING_BYTES for each in parameters)
