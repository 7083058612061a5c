"""What sets the optimizers apart. A rule is the scalars that a kernel takes: one group's options at one step."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tinsmith.errors import Phrase, UsageError
from tinsmith.optim import options
from tinsmith.optim.options import Group, non_negative

_NO_RATIO_LIMIT = 2.0**60


class AdamRule(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    gradient_scale: float  # clipping, a loss scale, and the sign of `maximize`
    seed: int

    @property
    def ratio_limit(self) -> float:
        """Exact Adam keeps |m| <= this times sqrt(v), by Cauchy-Schwarz. No bound holds once beta1^2 reaches beta2."""
        if self.beta1**2 >= self.beta2:
            return _NO_RATIO_LIMIT
        return (1 - self.beta1) / math.sqrt((1 - self.beta2) * (1 - self.beta1**2 / self.beta2))


class MomentumRule(NamedTuple):
    """Lion and SGD: the weight moves along `carry m + blend g`, and then `m = decay m + gain g`."""

    lr: float
    decay: float
    gain: float
    carry: float
    blend: float
    dampening: float  # the share of g that is dropped, from the second step on
    weight_decay: float
    signed: bool  # Lion: only the direction's sign counts, and the weight decay is decoupled
    gradient_scale: float
    seed: int


class AdafactorRule(NamedTuple):
    """The first five are the update kernel's, and the rest decide the factors."""

    lr: float
    momentum: float
    weight_decay: float
    gradient_scale: float
    seed: int
    beta2: float
    beta2_decay: float
    eps: float
    clip_threshold: float


Rule = AdamRule | MomentumRule | AdafactorRule


class Algorithm(NamedTuple):
    """All that the base class knows of an optimizer."""

    name: str
    moments: int
    make_rule: Callable[[Group], Rule]
    required: tuple[str, ...]  # options that every saved group of this algorithm has
    refused: tuple[str, ...]  # the options of the others
    torch_defaults: Mapping[str, Any]  # what torch's optimizer of this name expects besides
    is_factored: bool = False
    format_version: int = 1

    def rule_of(self, group: Group) -> Rule:
        """The group's options as they are now; a scheduler may have changed any of them."""
        options.check_foreign_options(group, self.refused)
        return self.make_rule(group)

    @property
    def may_lack_moments(self) -> bool:
        return self is SGD or self is ADAFACTOR

    def state_bits(self, group: Group) -> Any:
        return 0 if self.may_lack_moments and group["momentum"] == 0 else group["state_bits"]

    def check_group(self, group: Group) -> None:
        self.rule_of(group)
        options.check_settings(group)


def _common_scalars(group: Group) -> tuple[float, float, float, int]:
    """The learning rate, the weight decay, the gradient's sign and the seed."""
    sign = -1.0 if group["maximize"] else 1.0
    return non_negative(group, "lr"), non_negative(group, "weight_decay"), sign, options.seed_of(group)


def _adam_rule(group: Group) -> AdamRule:
    lr, weight_decay, sign, seed = _common_scalars(group)
    eps, decoupled = non_negative(group, "eps"), bool(group["decoupled_weight_decay"])
    return AdamRule(lr, *options.betas_of(group), eps, weight_decay, decoupled, sign, seed)


def _lion_rule(group: Group) -> MomentumRule:
    lr, weight_decay, sign, seed = _common_scalars(group)
    carry, decay = options.betas_of(group)
    gain, blend, dampening = 1 - decay, 1 - carry, 0.0
    return MomentumRule(lr, decay, gain, carry, blend, dampening, weight_decay, True, sign, seed)


def _sgd_rule(group: Group) -> MomentumRule:
    lr, weight_decay, sign, seed = _common_scalars(group)
    momentum, dampening = (non_negative(group, name, below=1) for name in ("momentum", "dampening"))
    if group["nesterov"] and (momentum == 0 or dampening != 0):
        raise UsageError(Phrase("{nesterov} needs a {momentum} above 0 and no {dampening}"))
    carry, blend = (momentum * momentum, 1 + momentum) if group["nesterov"] else (momentum, 1.0)
    gain, dampening = 1.0, dampening if momentum else 0.0
    return MomentumRule(lr, momentum, gain, carry, blend, dampening, weight_decay, False, sign, seed)


def _adafactor_rule(group: Group) -> AdafactorRule:
    lr, weight_decay, sign, seed = _common_scalars(group)
    momentum, beta2 = (non_negative(group, name, below=1) for name in ("momentum", "beta2"))
    decay, clip = (options.number(group[name], name) for name in ("beta2_decay", "clip_threshold"))
    if not -1 <= decay <= 0:
        raise UsageError(Phrase("{beta2_decay} must be from -1 to 0, got {}", decay))
    if not clip > 0:
        raise UsageError(Phrase("{clip_threshold} must be above 0, got {}", clip))
    return AdafactorRule(lr, momentum, weight_decay, sign, seed, beta2, decay, non_negative(group, "eps"), clip)


_TORCH_DEFAULTS = {"foreach": None, "differentiable": False, "fused": None}
_TORCH_ADAM_DEFAULTS = _TORCH_DEFAULTS | {"amsgrad": False, "capturable": False}
_OF_ADAM = ("eps", "decoupled_weight_decay")
_OF_SGD = ("momentum", "nesterov")

ADAM = Algorithm("Adam", 2, _adam_rule, ("betas", "eps"), _OF_SGD, _TORCH_ADAM_DEFAULTS)
LION = Algorithm("Lion", 1, _lion_rule, ("betas",), (*_OF_ADAM, *_OF_SGD), {})
SGD = Algorithm("SGD", 1, _sgd_rule, ("momentum",), (*_OF_ADAM, "betas"), _TORCH_DEFAULTS)
ADAFACTOR = Algorithm("Adafactor", 1, _adafactor_rule, ("clip_threshold", "beta2"), ("betas", "nesterov"), {}, True, 2)
