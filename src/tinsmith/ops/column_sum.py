"""Private: the last step of a gradient that was gathered in fp32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.rows import blocks


def column_sum(parts: Tensor, factor: Tensor | None, dtype: torch.dtype, backend: str) -> Tensor:
    """`parts.sum(0) * factor`, rounded once, without a temporary of its size."""
    output = parts.new_empty(parts.shape[1:], dtype=dtype)
    if parts.numel() == 0:
        return output.zero_()
    variant = dtype if parts.dtype == torch.float32 else torch.float64
    COLUMN_SUM.select(variant, parts.device, backend)(parts, factor, output)
    return output


def _portable(parts: Tensor, factor: Tensor | None, output: Tensor) -> None:
    for rows in blocks(len(output), len(parts) * output.shape[1:].numel()):
        total = parts[:, rows].sum(0)
        output[rows] = total if factor is None else total * factor


def _cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for rows, width, scaled in ((1, 2301, True), (70, 75, False), (3, 72, True)):
        factor, output = random(torch.float32, 1) if scaled else None, random(dtype, width)
        yield random(torch.float32, rows, width), factor, output


COLUMN_SUM = Kernel("column_sum", KERNEL_DTYPES, _portable, _cases)
