"""A decoding step's attention over a cache with a mask of keys, in one launch (csrc/core/one_query_attention.h)."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.attention import kernel
from tinsmith.ops.attention.call import Call
from tinsmith.ops.kernel import Kernel, Random

_WIDTHS = (64, 128, 256)
_WIDTH_MULTIPLE = 8
# Of one head's padded keys. A group reads them all; beyond, the general kernel shares them among groups and is quicker.
_MOST_ELEMENTS_ON_GPU = 1 << 16


def suits(call: Call) -> bool:
    query, key, value = call[:3]
    if query.shape[2] != 1 or call.key_mask is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if call.dropout or any(each is not None for each in (call.bias, call.segments, call.diagonal, call.window)):
        return False
    is_plain = all(type(each) is Tensor and not each.is_meta and each.numel() for each in call[:3])
    if not is_plain or torch._C._are_functorch_transforms_active() or query.dtype not in KERNEL_DTYPES:
        return False
    if key.shape[3] % _WIDTH_MULTIPLE or value.shape[3] % _WIDTH_MULTIPLE or (width := _padded_width(call)) is None:
        return False
    return (
        key.is_contiguous() and value.is_contiguous() and (key.is_cpu or key.shape[2] * width <= _MOST_ELEMENTS_ON_GPU)
    )


def attend(call: Call, backend: str) -> Tensor | None:
    """For a call that `suits`. None where the kernel cannot run."""
    run = ONE_QUERY.select((call.query.dtype, _padded_width(call)), call.query.device, backend)
    if run is None or call.key_mask is None:
        return None
    query, key, value = map(kernel.aligned, call[:3])
    output = query.new_empty(*query.shape[:3], value.shape[3])
    sinks = None if call.sinks is None else call.sinks.contiguous()
    run(query, key, value, call.key_mask.contiguous(), sinks, output, call.scale, call.softcap)
    return output


def _padded_width(call: Call) -> int | None:
    return next((each for each in _WIDTHS if max(call.key.shape[3], call.value.shape[3]) <= each), None)


def _cases(random: Random, variant: tuple[torch.dtype, int]) -> Iterator[tuple[Any, ...]]:
    dtype, width = variant
    # Several rounds of keys, of which the last is short; then a part of one, with narrower values, sinks and a cap.
    for keys, value_width, is_plain in ((300, width, True), (11, width - 24, False)):
        query, key = random(dtype, 2, 1, 2, width).transpose(1, 2), random(dtype, 2, 1, keys, width)
        value, output = (random(dtype, 2, heads, length, value_width) for heads, length in ((1, keys), (2, 1)))
        mask, sinks = random(torch.float32, 2, keys) > -0.5, None if is_plain else random(torch.float32, 2)
        yield query, key, value, mask, sinks, output, 0.125, None if is_plain else 2.0


ONE_QUERY = Kernel("one_query_attention", itertools.product(KERNEL_DTYPES, _WIDTHS), None, _cases)
