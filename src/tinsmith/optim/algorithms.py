"""What sets Adam, Lion and SGD apart: their options, and the rule that follows from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UsageError
from tinsmith.optim import options
from tinsmith.optim.options import Group
from tinsmith.optim.rules import AdamRule, MomentumRule, Rule


@dataclass(frozen=True)
class Algorithm:
    name: str
    moments: int
    read: Callable[[Group], Rule]
    required: tuple[str, ...]  # options that every saved group of this algorithm has
    refused: tuple[str, ...]  # the options of the others
    torch_defaults: Mapping[str, Any]  # what torch's optimizer of this name expects besides

    def rule_of(self, group: Group) -> Rule:
        """The group's options as they are now; a scheduler may have changed any of them."""
        options.check_foreign_options(group, self.refused)
        return self.read(group)

    def state_bits(self, group: Group) -> Any:
        return 0 if self is SGD and group["momentum"] == 0 else group["state_bits"]

    def check_group(self, group: Group) -> None:
        self.rule_of(group)
        options.check_settings(group)


def _adam_rule(group: Group) -> AdamRule:
    return AdamRule(
        _amount(group, "lr"),
        *options.betas_of(group),
        eps=_amount(group, "eps"),
        weight_decay=_amount(group, "weight_decay"),
        decoupled=bool(group["decoupled_weight_decay"]),
        gradient_scale=_sign(group),
        seed=options.seed_of(group),
    )


def _lion_rule(group: Group) -> MomentumRule:
    beta1, beta2 = options.betas_of(group)
    return MomentumRule(
        _amount(group, "lr"),
        decay=beta2,
        gain=1 - beta2,
        carry=beta1,
        blend=1 - beta1,
        dampening=0.0,
        weight_decay=_amount(group, "weight_decay"),
        signed=True,
        gradient_scale=_sign(group),
        seed=options.seed_of(group),
    )


def _sgd_rule(group: Group) -> MomentumRule:
    momentum, dampening = (options.within(group[name], name, 1) for name in ("momentum", "dampening"))
    if group["nesterov"] and (momentum == 0 or dampening != 0):
        raise UsageError("nesterov needs a momentum above 0 and no dampening")
    look_ahead = momentum if group["nesterov"] else 1.0
    return MomentumRule(
        _amount(group, "lr"),
        decay=momentum,
        gain=1.0,
        carry=look_ahead * momentum,
        blend=1 + momentum if group["nesterov"] else 1.0,
        dampening=dampening if momentum else 0.0,
        weight_decay=_amount(group, "weight_decay"),
        signed=False,
        gradient_scale=_sign(group),
        seed=options.seed_of(group),
    )


def _amount(group: Group, name: str) -> float:
    return options.within(group[name], name, math.inf)


def _sign(group: Group) -> float:
    return -1.0 if group["maximize"] else 1.0


_TORCH_DEFAULTS = {"foreach": None, "differentiable": False, "fused": None}
_OF_ADAM = ("eps", "decoupled_weight_decay")
_OF_SGD = ("momentum", "nesterov")

ADAM = Algorithm(
    "Adam", 2, _adam_rule, ("betas", "eps"), _OF_SGD, _TORCH_DEFAULTS | {"amsgrad": False, "capturable": False}
)
LION = Algorithm("Lion", 1, _lion_rule, ("betas",), (*_OF_ADAM, *_OF_SGD), {})
SGD = Algorithm("SGD", 1, _sgd_rule, ("momentum",), (*_OF_ADAM, "betas"), _TORCH_DEFAULTS)
