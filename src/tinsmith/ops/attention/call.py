"""One call of attention, checked, as every path receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.rows import empty_heads, wide_dtype


class Call(NamedTuple):
    """The fields are the arguments of the op `tinsmith::attention`, in order."""

    query: Tensor  # [batch, heads, queries, width]
    key: Tensor  # [batch, key heads, keys, width]
    value: Tensor  # [batch, key heads, keys, value width]
    bias: Tensor | None = None  # four axes that broadcast to the scores; if boolean, False hides a key
    sinks: Tensor | None = None  # [heads], of the statistics' dtype
    key_mask: Tensor | None = None  # [batch, keys], boolean
    segments: Tensor | None = None  # [batch, keys], int32; the queries have the last of them
    seed: Tensor | None = None  # of the dropout, on the CPU
    scale: float = 1.0
    softcap: float | None = None
    diagonal: int | None = None  # query i sees no key past i + diagonal
    window: int | None = None  # nor any up to i + diagonal - window
    dropout: float = 0.0


def without_padding(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v for torch's kernels, which let a NaN through from padding, or from a query that sees no key."""
    if call.key_mask is None:
        return call.query, call.key, call.value
    present = call.key_mask[:, None, :, None]
    query = torch.where(present.any(2, keepdim=True), call.query, 0)
    return query, torch.where(present, call.key, 0), torch.where(present, call.value, 0)


def empty_results(call: Call) -> tuple[Tensor, Tensor]:
    """The output, and what the backward pass needs of each query's softmax (csrc/core/attention.h)."""
    statistics = call.query.new_empty((*call.query.shape[:3], 2), dtype=wide_dtype(call.query.dtype))
    return empty_heads(call.query, call.value.shape[3]), statistics


def empty_gradients(call: Call) -> list[Tensor]:
    return [empty_heads(tensor, tensor.shape[3]) for tensor in (call.query, call.key, call.value)]
