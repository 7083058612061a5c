"""The optimizer that a run's settings ask for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from tinsmith import optim
from tinsmith.optim.base import Optimizer
from tinsmith.optim.state import factor_fields, state_bytes
from tinsmith.runs.settings import Settings

_NAMING_BYTES = 1024  # for the names and shapes of one parameter's tensors


class Rule(NamedTuple):
    build: Callable[..., Optimizer]
    moments: int
    momentum: float | None = None  # its default, if it takes one


RULES = {
    "adamw": Rule(optim.AdamW, 2),
    "adafactor": Rule(optim.Adafactor, 1, momentum=0.0),
    "lion": Rule(optim.Lion, 1),
    "sgd": Rule(optim.SGD, 1, momentum=0.9),
}


def momentum_of(settings: Settings) -> float | None:
    return RULES[settings.optimizer].momentum if settings.momentum is None else settings.momentum


def make_optimizer(
    parameters: list[nn.Parameter], settings: Settings, rate_scales: Mapping[nn.Parameter, float] | None = None
) -> Optimizer:
    """It does the clipping. If its `last_grad_norm` is not finite, it has skipped its step."""
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if settings.weight_decay:
        groups = [
            {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in parameters if each.ndim <= 1]},
        ]
    if rate_scales:  # the loop multiplies each group's rate by its own
        groups = [
            group | {"params": [p for p in group["params"] if rate_scales.get(p, 1.0) == scale], "lr_scale": scale}
            for scale in dict.fromkeys((1.0, *rate_scales.values()))
            for group in groups
        ]
    return RULES[settings.optimizer].build(
        [group for group in groups if group["params"]],
        lr=settings.lr,
        weight_decay=0.0,
        state_bits=settings.state_bits,
        seed=settings.seed,
        max_grad_norm=settings.clipping_norm,
        offload_dir=settings.offload_dir,
        **({} if (momentum := momentum_of(settings)) is None else {"momentum": momentum}),
    )


def moment_bytes(parameters: Iterable[nn.Parameter], settings: Settings) -> int:
    """Of the state that has a value for each weight. It is what can be sharded, or kept on disk."""
    moments = 0 if momentum_of(settings) == 0 else RULES[settings.optimizer].moments
    return sum(state_bytes(each.numel(), settings.state_bits, moments) for each in parameters)


def factor_bytes(parameters: Iterable[nn.Parameter], settings: Settings) -> int:
    """Of the rest."""
    fields = (field for each in parameters for field in factor_fields(each.shape))
    return sum(field.nbytes for field in fields) if settings.optimizer == "adafactor" else 0


def state_size(parameters: Collection[nn.Parameter], settings: Settings) -> int:
    """Bytes in a checkpoint."""
    return moment_bytes(parameters, settings) + factor_bytes(parameters, settings) + _NAMING_BYTES * len(parameters)


def describe_state(settings: Settings) -> str:
    if momentum_of(settings) == 0:
        return "factored optimizer state" if settings.optimizer == "adafactor" else "no optimizer state"
    return f"{settings.state_bits}-bit optimizer state"
