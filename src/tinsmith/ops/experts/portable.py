"""The grouped matmuls in plain torch ops: the specification of csrc/core/expert_matmul.h.

Each expert's pairs are padded to whole tiles, which are then a batch of matmuls with copies of their experts' weights.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.ops.experts.sort import EXTRA_STARTS
from tinsmith.ops.rows import as_rows, wide_dtype

_MOST_TILE_ROWS = 512
_BATCH_ELEMENTS = 1 << 25  # of the weights' copies


def matmul(
    x: Tensor, words: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, experts: int, transposed: bool
) -> None:
    """Fills `output` with each pair's row of `x` times its expert's matrix."""
    pairs, width = len(words) - experts - EXTRA_STARTS, output.shape[-1]
    matrices = weight.view(experts, width, -1) if transposed else weight.view(experts, -1, width)
    results, wide = output.new_zeros(pairs + 1, width), wide_dtype(output.dtype)
    for expert, tiles in _tiles(words, experts, matrices[0].numel()):
        rows, right = _rows(x, tiles, pairs), matrices[expert].mT if transposed else matrices[expert]
        products = torch.bmm(rows.to(wide), right.to(wide))  # in 16 bits, a GPU may round a sum more than once
        results[tiles] = (products if bias is None else products + bias[expert].unsqueeze(1)).to(output.dtype)
    as_rows(output).copy_(results[:pairs])


def gradient(left: Tensor, right: Tensor, words: Tensor, output: Tensor) -> None:
    """Fills `output` with each expert's sum of the outer products of its pairs' rows."""
    dtype, pairs = wide_dtype(output.dtype), len(words) - len(output) - EXTRA_STARTS
    sums = torch.zeros_like(output, dtype=dtype)
    for expert, tiles in _tiles(words, len(output), output[0].numel()):
        products = torch.bmm(_rows(left, tiles, pairs).to(dtype).mT, _rows(right, tiles, pairs).to(dtype))
        sums.index_put_((expert,), products.to(dtype), accumulate=True)
    output.copy_(sums)


def _tiles(words: Tensor, experts: int, expert_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of tiles: the expert of each, and its `[tiles, rows]` pairs. The padding is a pair after the last."""
    starts, order = words[: experts + 1].long(), words[experts + EXTRA_STARTS :].long()
    pairs = len(order)
    rows = min(-(-pairs // experts), _MOST_TILE_ROWS)
    counts = (starts[1:] - starts[:-1] + rows - 1) // rows
    ends = counts.cumsum(0)
    tile = torch.arange(min(pairs, pairs // rows + experts), device=words.device)
    expert = (tile.unsqueeze(1) >= ends).sum(1).clamp(max=experts - 1)
    firsts = starts[expert] + (tile - (ends - counts)[expert]) * rows
    places = firsts.unsqueeze(1) + torch.arange(rows, device=words.device)
    tiles = torch.where(places < starts[expert + 1].unsqueeze(1), order[places.clamp(max=pairs - 1)], pairs)
    step = max(1, _BATCH_ELEMENTS // expert_size)
    return zip(expert.split(step), tiles.split(step), strict=True)


def _rows(tensor: Tensor, tiles: Tensor, pairs: int) -> Tensor:
    """`tensor` has a row for each pair, or for each token. The padding gets zeros."""
    rows = as_rows(tensor)
    return torch.where((tiles < pairs).unsqueeze(2), rows[tiles.clamp(max=pairs - 1) // (pairs // len(rows))], 0)
