"""Quantizes a weight, and dequantizes any rectangle of it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native import library
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.quantization import portable
from tinsmith.ops.quantization.format import GROUP, SCHEMES, QuantizedLayout, check_scheme
from tinsmith.ops.rows import check_floats

VARIANTS = tuple(itertools.product(KERNEL_DTYPES, SCHEMES.values()))  # a dtype, and the bits of a code
UNQUANTIZABLE = "a weight that holds NaN, infinity or a value beyond 1e36 cannot be quantized"

_CHUNK_GROUPS = 4096
_PORTABLE_CHUNK_GROUPS = 256  # it holds a dozen 32-bit temporaries


def is_quantizable(weight: Tensor) -> bool:
    """Whether all its values are finite, and small enough for the format."""
    values = weight.detach()
    return values.is_meta or all(abs(float(extreme)) <= 1e36 for extreme in (values.amin(), values.amax()))


def quantize_weight(weight: Tensor, scheme: str, device: torch.device | str | None = None) -> Tensor:
    """The bytes of a matrix, on `device` or else its own. It crosses, and is widened, a few rows at a time."""
    check_scheme(scheme)
    check_floats("quantize", weight=weight)
    if weight.dim() != 2 or weight.numel() == 0:
        raise UsageError(f"quantize: the weight must be a matrix that is not empty; got {tuple(weight.shape)}")
    layout = QuantizedLayout(SCHEMES[scheme], *weight.shape)
    return quantize_pieces([weight], layout, weight.device if device is None else torch.device(device))


def quantize_pieces(pieces: Iterable[Tensor], layout: QuantizedLayout, device: torch.device) -> Tensor:
    """The bytes of the matrix whose rows these matrices hold in turn. Only one of them is needed at a time."""
    quantized = layout.allocate(device)
    if quantized.is_meta:
        return quantized
    done, left = 0, None  # a group may begin in one piece and end in the next
    for piece in pieces:
        dtype = torch.float32 if piece.dtype == torch.float64 else piece.dtype
        kernel = QUANTIZE.select(dtype, quantized.device, current_backend())
        step = _PORTABLE_CHUNK_GROUPS if kernel is portable.quantize else _CHUNK_GROUPS
        for rows in piece.detach().split(max(1, step * GROUP // layout.columns)):
            values = rows.reshape(-1).to(dtype).contiguous().to(quantized.device)
            values = values if left is None else torch.cat([left, values])
            count = len(values) if done + len(values) == layout.rows * layout.columns else len(values) // GROUP * GROUP
            if count:
                kernel(values[:count], quantized, *layout, done // GROUP)
            done, left = done + count, values[count:].clone() if count < len(values) else None
    if done != layout.rows * layout.columns:
        raise UsageError(f"quantize: the pieces do not make a matrix of {layout.rows} x {layout.columns}")
    if int(layout.parts(quantized)[2].max()) >= portable.UNQUANTIZABLE_BITS:
        raise UsageError(UNQUANTIZABLE)
    return quantized


def dequantize_weight(
    quantized: Tensor, layout: QuantizedLayout, dtype: torch.dtype, rows: slice = slice(None)
) -> Tensor:
    """Those rows of the weight, as a matrix of that dtype."""
    first, end, step = rows.indices(layout.rows)
    if step != 1:
        raise UsageError(f"the rows to dequantize must be neighbours; got {rows}")
    output = quantized.new_empty((max(0, end - first), layout.columns), dtype=dtype)
    if output.numel():
        dequantize_into(output, quantized, layout, first, 0, current_backend())
    return output


def dequantize_into(
    output: Tensor, quantized: Tensor, layout: QuantizedLayout, row: int, column: int, backend: str
) -> None:
    """Fills a contiguous matrix with the rectangle that begins at this row and column."""
    if not output.is_meta:
        DEQUANTIZE.select((output.dtype, layout.bits), output.device, backend)(quantized, output, *layout, row, column)


def _awkward_weight(layout: QuantizedLayout, dtype: torch.dtype) -> Tensor:
    weight = Random(torch.device("cpu"))(dtype, layout.rows, layout.columns)
    weight[1], weight[3], weight[5, 5] = 0, weight[3] * 1e-4, 300
    return weight


def self_test_weight(layout: QuantizedLayout, device: torch.device) -> Tensor:
    """Made by the CPU's kernel, whichever the back end."""
    quantized = layout.allocate(torch.device("cpu"))
    library.ops().quantize_kernel(_awkward_weight(layout, torch.float32), quantized, *layout, 0, False)
    return quantized.to(device)


def _quantize_cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for layout in (QuantizedLayout(bits, 33, 141) for bits in SCHEMES.values()):
        yield _awkward_weight(layout, dtype).to(random.device), layout.allocate(random.device), *layout, 0


def _dequantize_cases(random: Random, variant: tuple[torch.dtype, int]) -> Iterator[tuple[Any, ...]]:
    # Whole rows, columns in step with the codes' 32-bit words, and columns out of step.
    for columns, column, width in ((141, 0, 141), (200, 72, 104), (141, 3, 70)):
        layout = QuantizedLayout(variant[1], 70, columns)
        yield self_test_weight(layout, random.device), random(variant[0], 61, width), *layout, 8, column


QUANTIZE = Kernel("quantize", KERNEL_DTYPES, portable.quantize, _quantize_cases, agree=torch.equal)
DEQUANTIZE = Kernel("dequantize", VARIANTS, portable.dequantize, _dequantize_cases, agree=torch.equal)
