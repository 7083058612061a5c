"""Private: the last step of a gradient that was gathered in fp32."""

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.routing import Route
from tinsmith.ops.row_self_tests import COLUMN_SUM
from tinsmith.ops.rows import blocks, route_rows


def column_sum(parts: Tensor, factor: Tensor | None, dtype: torch.dtype, backend: str) -> Tensor:
    """`parts.sum(0) * factor`, rounded once, without a temporary of its size."""
    output = parts.new_empty(parts.shape[1:], dtype=dtype)
    if parts.numel() == 0:
        return output.zero_()
    way = route_rows(COLUMN_SUM, dtype, output if dtype == torch.float64 else parts, backend)
    if way is not Route.PORTABLE:
        library.ops().column_sum_kernel.default(parts, factor, output, way is Route.EMULATED)
        return output
    for rows in blocks(len(output), len(parts) * output.shape[1:].numel()):
        total = parts[:, rows].sum(0)
        output[rows] = total if factor is None else total * factor
    return output
