"""Sorts the token-expert pairs by expert. csrc/core/expert_sort.h describes the result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register

EXTRA_STARTS = 2  # after the experts': that of the pairs without one, and the end


class Routing(NamedTuple):
    """Which pairs each expert has. `words` holds where each expert's start in the sorted order, and then that order."""

    words: Tensor
    tokens: int
    choices: int
    experts: int


def sort_pairs(indices: Tensor, experts: int) -> Routing:
    """The routing for `[tokens, choices]` indices. A pair whose index names no expert gets outputs of zero."""
    if indices.dim() != 2 or indices.is_floating_point() or experts < 1:
        got = f"{indices.dtype} {tuple(indices.shape)} for {experts} experts"
        raise UsageError(f"sort_pairs: the indices must be [tokens, choices] integers; got {got}")
    return Routing(_op(indices, experts, current_backend()), indices.shape[0], indices.shape[1], experts)


def _empty(indices: Tensor, experts: int, *_: object) -> Tensor:
    return indices.new_empty(experts + EXTRA_STARTS + indices.numel(), dtype=torch.int32)


def _forward(indices: Tensor, experts: int, backend: str) -> Tensor:
    words = _empty(indices, experts)
    if indices.numel() == 0:
        return words.zero_()
    EXPERT_SORT.select(torch.int64, indices.device, backend)(indices.long().contiguous(), words, experts)
    return words


def portable_sort(indices: Tensor, words: Tensor, experts: int) -> None:
    named = torch.where((indices >= 0) & (indices < experts), indices, experts).flatten().int()
    ordered, order = torch.sort(named, stable=True)
    every = torch.arange(experts + EXTRA_STARTS, dtype=torch.int32, device=indices.device)
    words.copy_(torch.cat([torch.searchsorted(ordered, every), order]))


def uneven_indices(tokens: int, choices: int, experts: int) -> Tensor:
    """For self-tests: the first expert has about half of the pairs, the second has none, and a few name no expert."""
    indices = torch.randint(-experts, experts + 1, (tokens, choices), generator=torch.Generator().manual_seed(1))
    return torch.where(indices < 2, 0, indices)


def _cases(random: Random, _: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for tokens, choices, experts in ((1, 2, 3), (203, 3, 5)):
        indices = uneven_indices(tokens, choices, experts).to(random.device)
        yield indices, _empty(indices, experts).fill_(-1), experts


EXPERT_SORT = Kernel("expert_sort", (torch.int64,), portable_sort, _cases, agree=torch.equal)

_op = register("expert_sort", _forward, _empty)
