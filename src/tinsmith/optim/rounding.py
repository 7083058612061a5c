"""Stochastic rounding and its noise in torch ops, bit for bit as in csrc/core/noise.h and formats.h, and the seed.

torch has few ops for unsigned integers, so 32-bit words are int32, whose arithmetic wraps alike.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.rows import blocks
from tinsmith.optim import shards
from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.options import Group

_STRIDE = 0x9E3779B1 - 2**32
_MIXER = 0x7FEB352D
_SECOND_MIXER = 0x915F77F5 - 2**32
_HALF_DROPPED_BITS = 13
_HALF_LEAST_NORMAL = 2.0**-14
_HALF_LARGEST = 65504.0
_HIGHEST_NAN = 0x7FFF0000  # that noise cannot carry into the sign
_TEMPORARIES = 16  # of `rounded` for each value, so that all of them together take the memory of one block
_MODULUS = 2**32  # of a seed: sums of such numbers are exact in the float64 that processes exchange


class Noise(NamedTuple):
    """For rounding each weight, and its first and second moment."""

    weight: Tensor
    first: Tensor
    second: Tensor


def _mix(value: int) -> int:
    """The finaliser of SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def noise_counter(seed: int, step: int, index: int, element: int) -> int:
    """The counter of one element of the optimizer's parameter number `index`, as an int32."""
    key = _mix(_mix(_mix(seed) ^ step) ^ index)
    return (key + element * _STRIDE + 2**31) % 2**32 - 2**31


def top_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (32 - count)) & ((1 << count) - 1)


def hashed(words: Tensor) -> Tensor:
    return (words ^ top_bits(words, 16)) * _MIXER


def sample_noise(first_counter: Tensor, like: Tensor) -> Noise:
    """Three random words for each element of `like`, of which the first has the counter `first_counter`."""
    offsets = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    words = hashed(offsets * _STRIDE + first_counter)
    return Noise(words, words << 16, words * _SECOND_MIXER)


def narrow(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round float32 values to `dtype`, away from zero with the probability that leaves no bias."""
    if dtype == torch.bfloat16:
        words = (values.view(torch.int32).clamp(max=_HIGHEST_NAN) + top_bits(noise, 16)) & -(1 << 16)
        return words.view(torch.float32).to(dtype)
    if dtype == torch.float16:
        # Below the least normal, the spacing is that of the octave above it: lift, round there, and come back.
        lift = torch.where(values.abs() < _HALF_LEAST_NORMAL, _HALF_LEAST_NORMAL, torch.zeros_like(values))
        words = (values.abs() + lift).view(torch.int32) + top_bits(noise, _HALF_DROPPED_BITS)
        rounded = ((words & -(1 << _HALF_DROPPED_BITS)).view(torch.float32) - lift).clamp(max=_HALF_LARGEST)
        return torch.where(values.isfinite(), rounded.copysign(values), values).to(dtype)
    return values


def rounded(total: Tensor, before: torch.dtype, dtype: torch.dtype) -> Tensor:
    """A changed weight in `dtype`, for saving or merging. `before` is the dtype that it had.

    One that was bf16 is the nearest bf16 to itself plus a small change, so nearest rounding would drop those.
    Stochastic rounding keeps them on average. Its noise is a hash of the element's index, so a result repeats.
    """
    if not (before == dtype == torch.bfloat16 and total.dtype == torch.float32):
        return total.to(dtype)
    result = total.new_empty(total.shape, dtype=dtype)
    values, narrowed = total.reshape(-1), result.view(-1)
    for part in blocks(len(values), _TEMPORARIES):
        counter = torch.tensor(noise_counter(0, 0, 0, part.start), dtype=torch.int32, device=total.device)
        narrowed[part] = narrow(values[part], dtype, sample_noise(counter, values[part]).weight)
    return result


def choose_seeds(groups: list[Group]) -> None:
    """Gives the groups without a seed a digest of their weights. A collective.

    With a constant, every optimizer that a program builds would sample the same noise at the same step. A weight whose
    noise was too low for a small update would then never move, in however many rounds. The weights differ from round to
    round, and are the same in a repeated run and in every replica. This is called at a step and not at construction,
    after which DDP may still broadcast them.
    """
    if unseeded := [group for group in groups if group["seed"] is None]:
        seed = _digest([each for group in unseeded for each in group["params"] if _trains(each)])
        for group in unseeded:
            group["seed"] = seed


def _trains(parameter: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.layout is not torch.strided:
        return False
    return parameter.is_floating_point() and (parameter.requires_grad or parameter.grad is not None)


def _digest(parameters: list[Tensor]) -> int:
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
