"""Makes an int8 weight that trains, from floats."""

from torch import Tensor

from tinsmith.ops.quantization.trainable import Int8Weight
from tinsmith.optim.optimizers import SGD

_SEED = -1  # which no run has


def as_int8(values: Tensor) -> Int8Weight:
    """By a step from zero. That gives each weight its ninth bit, and each block a scale with room to grow."""
    weight = Int8Weight.zeros_like(values)
    weight.requires_grad = True
    if not values.is_meta:
        weight.grad = values.detach()
        SGD([weight], lr=1.0, maximize=True, seed=_SEED).step()
        weight.grad = None
    return weight
