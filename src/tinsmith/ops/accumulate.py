"""Private: a sum of many bf16 terms that loses no small one, for one more byte an element."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.rows import blocks

# As in csrc/core/accumulate.h, which explains the format.
_RESIDUAL_BITS = 8
_NO_RESIDUAL = 0x80
_TOTAL_MASK = -(1 << 16)  # the bits of an fp32 that a bf16 has
_TEMPORARIES = 8


def new_residual(total: Tensor) -> Tensor:
    """For a total that has lost nothing yet."""
    return torch.full((total.numel(),), _NO_RESIDUAL, dtype=torch.uint8, device=total.device)


def accumulate(total: Tensor, residual: Tensor, term: Tensor) -> None:
    """`total += term`, both bf16 and of one shape. `residual` carries eight more bits from one call to the next."""
    dense = total.contiguous()
    ACCUMULATE.select(total.dtype, total.device, current_backend())(dense, residual, term.contiguous())
    if dense is not total:
        total.copy_(dense)


def _portable(totals: Tensor, residuals: Tensor, terms: Tensor) -> None:
    for part in blocks(len(residuals), _TEMPORARIES):
        total, residual = totals.view(-1)[part], residuals[part]
        before = total.float().view(torch.int32) + ((residual.int() - _NO_RESIDUAL) << _RESIDUAL_BITS)
        exact = before.view(torch.float32) + terms.view(-1)[part]
        bits = exact.view(torch.int32)
        to_even = bits + (_NO_RESIDUAL - 1) + (bits >> _RESIDUAL_BITS & 1)
        both = torch.where(exact.isfinite(), to_even, bits & _TOTAL_MASK) + (_NO_RESIDUAL << _RESIDUAL_BITS)
        total.copy_((both & _TOTAL_MASK).view(torch.float32))
        residual.copy_(both >> _RESIDUAL_BITS & 0xFF)


def _cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    # Aligned and longer than a group, then misaligned. Each ends inside a run.
    for count, offset in ((2101, 0), (77, 1)):
        residual = (torch.arange(count, device="cpu") * 37 % 256).to(torch.uint8).to(random.device)
        yield random(dtype, offset + count)[offset:], residual, random(dtype, count, deviation=0.1)


ACCUMULATE = Kernel("accumulate", [torch.bfloat16], _portable, _cases, agree=torch.equal)
