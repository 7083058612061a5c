"""Stochastic rounding and its noise in torch ops, bit for bit as csrc/core/noise.h and formats.h have them.

torch has few ops for unsigned integers, so 32-bit words are int32, whose arithmetic wraps alike.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_STRIDE = 0x9E3779B1 - 2**32
_MIXER = 0x7FEB352D
_SECOND_MIXER = 0x915F77F5 - 2**32
_HALF_DROPPED_BITS = 13
_HALF_LEAST_NORMAL = 2.0**-14
_HALF_LARGEST = 65504.0
_HIGHEST_NAN = 0x7FFF0000  # that noise cannot carry into the sign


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
