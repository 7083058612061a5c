"""The update rules' scalars: one parameter group's options at one step."""

import math
from typing import NamedTuple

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


Rule = AdamRule | MomentumRule
