"""The seed of an optimizer that was given none: a digest of the weights before its first step.

With a constant, every optimizer that a program builds would sample the same noise in its first step, its second, and so
on. A weight whose noise was too low for a small update would then never move, in however many rounds. The weights
differ from round to round, and are the same in a repeated run and in every replica.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tinsmith.optim import shards
from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.options import Group
from tinsmith.optim.rounding import hashed

_MODULUS = 2**32  # sums of such numbers are exact in the float64 that processes exchange


def choose_seeds(groups: Sequence[Group]) -> None:
    """Called at a step and not at construction, after which DDP may still broadcast the weights. A collective."""
    if unseeded := [group for group in groups if group["seed"] is None]:
        seed = _digest([each for group in unseeded for each in group["params"] if _trains(each)])
        for group in unseeded:
            group["seed"] = seed


def _trains(parameter: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.layout is not torch.strided:
        return False
    return parameter.is_floating_point() and (parameter.requires_grad or parameter.grad is not None)


def _digest(parameters: Sequence[Tensor]) -> int:
    """A sum of each element's hash, so that neither strides, devices nor shards change it."""
    sums: dict[tuple[shards.Split, torch.device], Tensor] = {}
    for parameter in parameters:
        weights = shards.local(parameter).detach()
        place = shards.split_of(parameter), weights.device
        if place not in sums:
            sums[place] = torch.zeros((), dtype=torch.int64, device=weights.device)
        for start, stop in chunks(weights.numel()):
            words = read_range(weights, start, stop).float().view(torch.int32)
            sums[place] += hashed(hashed(words)).sum()  # one round is nearly linear
    return sum(int(split.total(int(total) % _MODULUS)) for (split, _), total in sums.items()) % _MODULUS
