"""Packs a weight, and unpacks any rectangle of it."""

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.quantization import portable
from tinsmith.ops.quantization.format import GROUP, SCHEMES, Packing, check_scheme
from tinsmith.ops.rows import check_floats

_CHUNK_GROUPS = 512


def pack(weight: Tensor, scheme: str, device: torch.device | str | None = None) -> Tensor:
    """The bytes of a matrix, on `device` or else its own. It crosses, and is widened, a few rows at a time."""
    check_scheme(scheme)
    check_floats("quantize", weight=weight)
    packing = Packing(SCHEMES[scheme], *weight.shape)
    packed = packing.allocate(weight.device if device is None else torch.device(device))
    if packed.is_meta:
        return packed
    weight, width = weight.detach(), packing.columns
    for group in range(0, packing.groups, _CHUNK_GROUPS):
        start, end = group * GROUP, min((group + _CHUNK_GROUPS) * GROUP, weight.numel())
        values = weight[start // width : -(-end // width)].reshape(-1)[start % width :][: end - start]
        portable.quantize(values.to(packed.device), packed, packing, group)
    if packing.groups and int(packing.parts(packed)[2].max()) >= portable.INFINITY_BITS:
        raise UsageError("a weight that holds NaN or infinity cannot be quantised; load an undamaged model")
    return packed


def unpack(packed: Tensor, packing: Packing, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
    first, end, step = rows.indices(packing.rows)
    if step != 1:
        raise UsageError(f"the rows to dequantise must be neighbours; got {rows}")
    output = packed.new_empty((max(0, end - first), packing.columns), dtype=dtype)
    unpack_into(output, packed, packing, first, 0, current_backend())
    return output


def unpack_into(output: Tensor, packed: Tensor, packing: Packing, row: int, column: int, backend: str) -> None:
    """Fills a contiguous matrix with the rectangle that begins at this row and column."""
    portable.dequantize(packed, packing, row, column, output)
