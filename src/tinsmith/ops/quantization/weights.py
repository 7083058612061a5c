"""Packs a weight, and unpacks any rectangle of it."""

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native import library
from tinsmith.native.routing import Route, route
from tinsmith.ops.quantization import portable
from tinsmith.ops.quantization.format import GROUP, SCHEMES, Packing, check_scheme
from tinsmith.ops.quantization.self_test import DEQUANTIZE, QUANTIZE
from tinsmith.ops.rows import check_floats, route_rows

UNPACKABLE = "a weight that holds NaN, infinity or a value beyond 1e36 cannot be quantised"

_CHUNK_GROUPS = 4096
_PORTABLE_CHUNK_GROUPS = 256  # it holds a dozen 32-bit temporaries


def is_packable(weight: Tensor) -> bool:
    values = weight.detach()
    return values.is_meta or all(abs(float(extreme)) <= 1e36 for extreme in (values.amin(), values.amax()))


def pack(weight: Tensor, scheme: str, device: torch.device | str | None = None) -> Tensor:
    """The bytes of a matrix, on `device` or else its own. It crosses, and is widened, a few rows at a time."""
    check_scheme(scheme)
    check_floats("quantize", weight=weight)
    if weight.dim() != 2 or weight.numel() == 0:
        raise UsageError(f"quantize: the weight must be a matrix that is not empty; got {tuple(weight.shape)}")
    packing = Packing(SCHEMES[scheme], *weight.shape)
    packed = packing.allocate(weight.device if device is None else torch.device(device))
    if packed.is_meta:
        return packed
    weight, width = weight.detach(), packing.columns
    dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
    way = route(QUANTIZE, dtype, packed.device)
    step = _PORTABLE_CHUNK_GROUPS if way is Route.PORTABLE else _CHUNK_GROUPS
    for group in range(0, packing.groups, step):
        start, end = group * GROUP, min((group + step) * GROUP, weight.numel())
        values = weight[start // width : -(-end // width)].reshape(-1)[start % width :][: end - start]
        values = values.to(dtype).contiguous().to(packed.device)
        if way is Route.PORTABLE:
            portable.quantize(values, packed, packing, group)
        else:
            library.ops().quantize_kernel.default(values, packed, *packing, group, way is Route.EMULATED)
    if int(packing.parts(packed)[2].max()) >= portable.UNPACKABLE_BITS:
        raise UsageError(UNPACKABLE)
    return packed


def unpack(packed: Tensor, packing: Packing, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
    first, end, step = rows.indices(packing.rows)
    if step != 1:
        raise UsageError(f"the rows to dequantise must be neighbours; got {rows}")
    output = packed.new_empty((max(0, end - first), packing.columns), dtype=dtype)
    if output.numel():
        unpack_into(output, packed, packing, first, 0, current_backend())
    return output


def unpack_into(output: Tensor, packed: Tensor, packing: Packing, row: int, column: int, backend: str) -> None:
    """Fills a contiguous matrix with the rectangle that begins at this row and column."""
    if output.is_meta:
        return
    way = route_rows(DEQUANTIZE, (output.dtype, packing.bits), output, backend)
    if way is Route.PORTABLE:
        portable.dequantize(packed, packing, row, column, output)
    else:
        library.ops().dequantize_kernel.default(packed, output, *packing, row, column, way is Route.EMULATED)
