"""Attention in plain torch ops, one tile of scores at a time: the specification, and the fallback.

Scores are in powers of two, and the statistics are the kernel's, so either backward pass can follow either forward.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.attention.call import Call, empty_gradients, empty_results
from tinsmith.ops.attention.tiles import Heads, Span, Tiling, padded
from tinsmith.ops.rows import wide_dtype

_LOG2_E = math.log2(math.e)
# As in csrc/core/attention.h, which explains them.
_LEAST_BIAS = -2e38
_LEAST_PEAK = -3.2e38
_NO_KEYS = 1e30


class _Tile(NamedTuple):
    """The heads that share a key head are stacked along the queries: `[batch, key heads, group * queries, keys]`."""

    key: Tensor
    value: Tensor
    scores: Tensor
    slope: Tensor | None  # of the soft-cap
    kept: Tensor | None  # dropout's factors


class _Pass:
    """Both passes visit the same tiles in the same order, and so sample the same dropout."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tiling = Tiling(call)
        self.dtype = wide_dtype(call.query.dtype)
        self._group = call.query.shape[1] // call.key.shape[1]
        self._noise = None if call.seed is None else torch.Generator(call.query.device).manual_seed(int(call.seed))

    def read_rows(self, tensor: Tensor, heads: Heads, queries: Span) -> Tensor:
        rows = padded(tensor[heads.batch, heads.query, queries.indices], (queries.padded, tensor.shape[3]), self.dtype)
        return torch.unflatten(rows, 1, (-1, self._group)).flatten(2, 3)

    def write_rows(self, tensor: Tensor, heads: Heads, queries: Span, rows: Tensor) -> None:
        tensor[heads.batch, heads.query, queries.indices] = self.by_head(rows)[:, :, : queries.size]

    def sink_scores(self, sinks: Tensor, heads: Heads, queries: Span) -> Tensor:
        """`[key heads, group * queries, 1]`."""
        return (
            (sinks[heads.query, None] * _LOG2_E).expand(-1, queries.padded).reshape(-1, self._group * queries.padded, 1)
        )

    def by_head(self, stacked: Tensor) -> Tensor:
        return torch.unflatten(stacked, 2, (self._group, -1)).flatten(1, 2)

    def tile(self, query: Tensor, heads: Heads, queries: Span, keys: Span) -> _Tile:
        call = self.call
        present = self.tiling.present(heads, keys)
        key, value = (self._read_keys(tensor, heads, keys, present) for tensor in (call.key, call.value))
        scores, slope = query @ key.mT, None
        if call.softcap is None:
            scores *= call.scale * _LOG2_E
        else:
            slope = 1 - scores.mul_(call.scale / call.softcap).tanh_().square()
            scores *= call.softcap * _LOG2_E
        allowed = None if call.bias is None else self._add_bias(scores, call.bias, heads, queries, keys)
        seen = self.tiling.seen(heads, queries, keys, [present, allowed])
        if seen is not None:
            self.by_head(scores).masked_fill_(~seen, -math.inf)
        kept = None
        if self._noise is not None:
            kept = (torch.empty_like(scores).uniform_(generator=self._noise) >= call.dropout).to(self.dtype)
            kept *= 1 / (1 - call.dropout) if call.dropout < 1 else 0
        return _Tile(key, value, scores, slope, kept)

    def _read_keys(self, tensor: Tensor, heads: Heads, keys: Span, present: Tensor | None) -> Tensor:
        rows = padded(tensor[heads.batch, heads.key, keys.indices], (keys.padded, tensor.shape[3]), self.dtype)
        return rows if present is None else rows.masked_fill_(~present.mT, 0)  # a zero weight would not stop a NaN

    def _add_bias(self, scores: Tensor, bias: Tensor, heads: Heads, queries: Span, keys: Span) -> Tensor:
        """Returns where the bias lets a key be seen."""
        sizes = (queries.padded if bias.shape[2] > 1 else 1, keys.padded if bias.shape[3] > 1 else 1)
        if bias.dtype == torch.bool:
            return padded(_part(bias, heads, queries, keys), sizes, torch.bool)
        part = padded(_part(bias, heads, queries, keys), sizes, self.dtype)
        self.by_head(scores).add_(part.clamp(min=_LEAST_BIAS) * _LOG2_E)
        return part != -math.inf


def _part(bias: Tensor, heads: Heads, queries: Span, keys: Span) -> Tensor:
    wanted = (heads.batch, heads.query, queries.indices, keys.indices)
    return bias[tuple(part if size > 1 else slice(None) for part, size in zip(wanted, bias.shape, strict=True))]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    output, statistics = empty_results(call)
    walk = _Pass(call)
    for heads in walk.tiling.heads():
        for queries in walk.tiling.queries:
            query = walk.read_rows(call.query, heads, queries)
            peak = query.new_full((*query.shape[:3], 1), _LEAST_PEAK)
            total = torch.zeros_like(peak)
            mixed = query.new_zeros(*query.shape[:3], output.shape[3])
            for keys in walk.tiling.keys(heads, queries):
                tile = walk.tile(query, heads, queries, keys)
                earlier, peak = peak, torch.maximum(peak, tile.scores.amax(3, keepdim=True))
                weights, fade = tile.scores.sub_(peak).exp2_(), (earlier - peak).exp2()
                total = total * fade + weights.sum(3, keepdim=True)
                mixed.mul_(fade).add_((weights if tile.kept is None else weights * tile.kept) @ tile.value)
            empty = total == 0
            if call.sinks is not None:
                sink = walk.sink_scores(call.sinks, heads, queries)
                earlier, peak = peak, torch.maximum(peak, sink)
                fade = (earlier - peak).exp2()
                mixed, total = mixed.mul_(fade), total * fade + (sink - peak).exp2()
            walk.write_rows(output, heads, queries, (mixed / total).masked_fill_(empty, 0))
            summary = [peak.masked_fill(empty, 0), total.log2().masked_fill(empty, _NO_KEYS)]
            walk.write_rows(statistics, heads, queries, torch.cat(summary, 3))
    return output, statistics


def backward(call: Call, grad_output: Tensor, output: Tensor, statistics: Tensor, *, bias_trains: bool) -> list[Tensor]:
    gradients = grad_query, grad_key, grad_value = empty_gradients(call)
    walk = _Pass(call)
    bias_sum = call.bias.new_zeros(call.bias.shape, dtype=walk.dtype) if bias_trains and call.bias is not None else None
    grad_sinks = None if call.sinks is None else call.sinks.new_zeros(call.sinks.shape)
    if call.query.shape[1] == 0:
        grad_key.zero_(), grad_value.zero_()
    for heads in walk.tiling.heads():
        key_sum = torch.zeros_like(grad_key[heads.batch, heads.key], dtype=walk.dtype)
        value_sum = torch.zeros_like(grad_value[heads.batch, heads.key], dtype=walk.dtype)
        for queries in walk.tiling.queries:
            peak, log_total = walk.read_rows(statistics, heads, queries).split(1, 3)
            walk.by_head(log_total)[:, :, queries.size :] = _NO_KEYS
            empty = log_total >= _NO_KEYS
            query = walk.read_rows(call.query, heads, queries).masked_fill_(empty, 0)
            grad_rows = walk.read_rows(grad_output, heads, queries).masked_fill_(empty, 0)
            expected = (grad_rows * walk.read_rows(output, heads, queries)).sum(3, keepdim=True)
            if call.sinks is not None and grad_sinks is not None:
                sink_weight = (walk.sink_scores(call.sinks, heads, queries) - peak - log_total).exp2()
                grad_sinks[heads.query] -= walk.by_head((sink_weight * expected).masked_fill_(empty, 0)).sum((0, 2, 3))
            query_sum = torch.zeros_like(query)
            for keys in walk.tiling.keys(heads, queries):
                tile = walk.tile(query, heads, queries, keys)
                weights, grad_scores = tile.scores.sub_(peak).sub_(log_total).exp2_(), grad_rows @ tile.value.mT
                if tile.kept is not None:
                    grad_scores *= tile.kept
                grad_scores.sub_(expected).mul_(weights)
                if bias_sum is not None:
                    part = _part(bias_sum, heads, queries, keys)
                    part += walk.by_head(grad_scores)[:, :, : queries.size, : keys.size].sum_to_size(part.shape)
                if tile.slope is not None:
                    grad_scores *= tile.slope
                if tile.kept is not None:
                    weights *= tile.kept
                query_sum += grad_scores @ tile.key
                key_sum[:, :, keys.indices] += (grad_scores.mT @ query)[:, :, : keys.size]
                value_sum[:, :, keys.indices] += (weights.mT @ grad_rows)[:, :, : keys.size]
            walk.write_rows(grad_query, heads, queries, (query_sum * call.scale).masked_fill_(empty, 0))
        grad_key[heads.batch, heads.key] = key_sum.mul_(call.scale)
        grad_value[heads.batch, heads.key] = value_sum
    grad_bias = None if bias_sum is None or call.bias is None else bias_sum.to(call.bias.dtype)
    return gradients + [each for each in (grad_bias, grad_sinks) if each is not None]
