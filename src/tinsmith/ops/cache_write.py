"""Private: stores a decoding step's key and value in their caches, in one launch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random


def cache_write(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, slot: Tensor) -> None:
    """The caches are contiguous, [batch, heads, capacity, width]. `slot` is one int64, and is read on the device."""
    if keys.dtype != values.dtype:  # as under autocast, where RoPE has widened the keys
        _write([keys], [key], slot)
        _write([values], [value], slot)
    else:
        _write([keys, values], [key, value], slot)


def _write(caches: list[Tensor], tokens: list[Tensor], slot: Tensor) -> None:
    kernel = CACHE_WRITE.select(caches[0].dtype, slot.device, current_backend())
    kernel(caches, [(each if each.stride(3) == 1 else each.contiguous()).to(caches[0].dtype) for each in tokens], slot)


def _portable(caches: list[Tensor], tokens: list[Tensor], slot: Tensor) -> None:
    for cache, token in zip(caches, tokens, strict=True):
        cache.scatter_(2, slot.expand(token.shape), token)


def _cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    tokens = [random(dtype, 3, 1, 4, 50).transpose(1, 2)[..., :width] for width in (50, 7)]
    yield [random(dtype, 3, 4, 5, width) for width in (50, 7)], tokens, torch.tensor([3], device=random.device)


CACHE_WRITE = Kernel("cache_write", KERNEL_DTYPES, _portable, _cases)
