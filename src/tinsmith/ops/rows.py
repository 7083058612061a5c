"""Private: what the ops that work row by row have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.native.dtypes import FLOAT_DTYPES

# The portable paths hold a few fp32 temporaries of this many elements.
_BLOCK_ELEMENTS = 1 << 22


def check_floats(op: str, **tensors: Tensor) -> None:
    """Each is a dense floating-point tensor on the first one's device."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
            got = f"{tensor.dtype}, {tensor.layout}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise UsageError(f"{op}: {name} must be a dense float32, bfloat16, float16 or float64 tensor; got {got}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise UsageError(f"{op}: {name} is on {tensor.device}; move it to {device}, where the first tensor is")


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What a matmul of that dtype would run in."""
    kind = device.type
    is_cast = dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else dtype


def empty_like(tensor: Tensor, *_: object) -> Tensor:
    """Contiguous. It is also the fake of any op whose result is like its first argument."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def empty_heads(like: Tensor, width: int) -> Tensor:
    """`[batch, heads, length, width]`. Heads stay inside tokens if they are in `like`, so the next reshape is free."""
    batch, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided((batch, heads, length, width), (length * heads * width, width, heads * width, 1))
    return like.new_empty(batch, heads, length, width)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on this one is done in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_rows(tensor: Tensor) -> Tensor:
    """As a matrix whose rows are contiguous, though they may lie apart. It copies only if it must."""
    if (axes := tensor.dim()) != 2:
        tensor = tensor.flatten(0, -2) if axes > 2 else tensor.reshape(1, tensor.numel())
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def for_kernel(tensor: Tensor) -> Tensor:
    """The kernels also take a contiguous tensor of any rank, which spares the host a view."""
    return tensor if tensor.is_contiguous() else as_rows(tensor)


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Cuts so many rows of that width into ranges whose fp32 temporaries are small."""
    step = max(1, _BLOCK_ELEMENTS // max(1, width))
    return (slice(start, start + step) for start in range(0, rows, step))


def row_blocks(first: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """The same few rows of each tensor, block by block. They are views, where a tensor's rows are contiguous."""
    matrix, matrices = as_rows(first), [tensor if tensor is None else as_rows(tensor) for tensor in others]
    return ([each if each is None else each[rows] for each in (matrix, *matrices)] for rows in blocks(*matrix.shape))
