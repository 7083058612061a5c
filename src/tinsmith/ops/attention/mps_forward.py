"""torch's own kernels on MPS, for calls that need no gradient. Unlike ours, they reach an M5's matrix accelerators.

Its backward pass stores every score. So does its forward pass before torch 2.16, unless it has a kernel for the width.
"""

import itertools
import os

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.attention import kernel
from tinsmith.ops.attention.call import Call, without_padding
from tinsmith.ops.rows import empty_heads

_TAKES_EVERY_SHAPE = torch.__version__ >= "2.16"
_DECODING_WIDTHS = (64, 96, 128, 256)
_PREFILL_WIDTHS = (32, 72, 80, *_DECODING_WIDTHS)
_MOST_DECODING_QUERIES = 8
_FEW_KEYS = 16  # up to here torch 2.16 has one more decoding kernel, which reads hidden keys too
_MOST_ELEMENTS = 2**31 - 1


def suits(call: Call) -> bool:
    """For a call with no option that torch's function lacks."""
    tensors = [each for each in call[:4] if each is not None]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    if torch.compiler.is_compiling():  # a graph cannot end the command buffer
        return False
    if call.dropout or call.query.dtype not in KERNEL_DTYPES or any(each.numel() > _MOST_ELEMENTS for each in tensors):
        return False
    return _takes_masks(call) and _stores_no_scores(call) and _heads_per_slice(call) > 0


def _takes_masks(call: Call) -> bool:
    if sum(each is not None for each in (call.bias, call.key_mask, call.diagonal)) > 1:
        return False
    if call.bias is not None:
        # Before 2.16, a row of the least finite bias overflows. Any other layout would be copied for every head.
        dtypes = (torch.bool, call.query.dtype) if _TAKES_EVERY_SHAPE else (torch.bool,)
        return call.bias.dtype in dtypes and call.bias.stride(3) == 1 and call.bias.shape[3] == call.key.shape[2]
    # Clearing a cache's padding for each token would cost more than our kernel does.
    return call.key_mask is None or call.query.shape[2] > _MOST_DECODING_QUERIES or _skips_padding(call)


def _has_decoding_kernel(call: Call) -> bool:
    queries, width = call.query.shape[2:]
    is_short = queries <= min(_MOST_DECODING_QUERIES, call.key.shape[2])
    return is_short and width == call.value.shape[3] and width in _DECODING_WIDTHS


def _skips_padding(call: Call) -> bool:
    return _has_decoding_kernel(call) and call.key.shape[2] > _FEW_KEYS


def _stores_no_scores(call: Call) -> bool:
    if _TAKES_EVERY_SHAPE or _has_decoding_kernel(call):
        return True
    queries, width = call.query.shape[2:]
    has_kernel = queries > _MOST_DECODING_QUERIES and width == call.value.shape[3] and width in _PREFILL_WIDTHS
    return has_kernel and os.environ.get("PYTORCH_MPS_DISABLE_PREFILL_ATTENTION", "0") == "0"


def _heads_per_slice(call: Call) -> int:
    """torch does not slice its work for the watchdog of macOS. Zero if one head is too much."""
    queries, keys = call.query.shape[2], call.key.shape[2]
    hidden = 0 if call.diagonal is None else min(queries, keys) ** 2 // 2
    operations = 2 * (queries * keys - hidden) * (call.query.shape[3] + call.value.shape[3])
    return kernel.slice_operations(call.query.device) // operations


def attend(call: Call) -> Tensor:
    query, key, value = call[:3] if _skips_padding(call) else without_padding(call)
    mask = call.bias if call.key_mask is None else call.key_mask.contiguous()[:, None, None, :]
    batch, heads = query.shape[:2]
    most = _heads_per_slice(call)
    if most >= batch * heads:
        return _run(call, query, key, value, mask)

    group = heads // key.shape[1]
    count = max(each for each in range(1, min(most, heads) + 1) if each % group == 0 or group % each == 0)
    row_count = max(most // heads, 1)
    output = empty_heads(query, value.shape[3])
    for row, head in itertools.product(range(0, batch, row_count), range(0, heads, count)):
        rows = slice(row, row + row_count)
        own, shared = slice(head, head + count), slice(head // group, (head + count - 1) // group + 1)
        part = None if mask is None else mask.expand(batch, heads, -1, -1)[rows, own]
        output[rows, own] = _run(call, query[rows, own], key[rows, shared], value[rows, shared], part)
        end_command_buffer(query.device)
    return output


def _run(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    # In spite of its name this op runs the fused kernels, and `sdpa_kernel` cannot turn it to stored scores.
    output: Tensor = torch.ops.aten._scaled_dot_product_attention_math_for_mps(
        query,
        key,
        value,
        mask,
        is_causal=call.diagonal is not None,
        scale=call.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )[0]
    return output
