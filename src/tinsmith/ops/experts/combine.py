"""The weighted sum of each token's experts' outputs."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import blocks, check_floats, empty_like, wide_dtype

_VARIANTS = tuple(dict.fromkeys((dtype, other) for dtype in KERNEL_DTYPES for other in (dtype, torch.float32)))


def combine(rows: Tensor, weights: Tensor) -> Tensor:
    """`(rows * weights[..., None]).sum(1)`, summed in fp32 in the order of the choices, and rounded once.

    Args:
        rows: `[tokens, choices, width]`.
        weights: `[tokens, choices]`, of any floating-point dtype.

    Returns:
        `[tokens, width]`, in the dtype of `rows`.
    """
    check_floats("combine", rows=rows, weights=weights)
    if rows.dim() != 3 or weights.shape != rows.shape[:2]:
        got = f"{tuple(rows.shape)} and {tuple(weights.shape)}"
        raise UsageError(f"combine: needs [tokens, choices, width] rows and [tokens, choices] weights; got {got}")
    return combine_op(rows, combining_weights(weights, rows.dtype), current_backend())


def combining_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """In a dtype that the kernels take beside rows of `dtype`."""
    return weights if weights.dtype == dtype else weights.to(wide_dtype(dtype))


def _empty(rows: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape[0], rows.shape[2])


def _forward(rows: Tensor, weights: Tensor | None, backend: str) -> Tensor:
    output = _empty(rows)
    if rows.numel() == 0:
        return output.zero_()
    kernel = COMBINE.select((rows.dtype, (rows if weights is None else weights).dtype), rows.device, backend)
    kernel(rows.contiguous(), None if weights is None else weights.contiguous(), None, output, None)
    return output


def _backward(grad_output: Tensor, rows: Tensor, weights: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    grad_rows, grad_weights = empty_like(rows), empty_like(weights)
    if rows.numel() == 0:
        return grad_rows, grad_weights.zero_()
    kernel = COMBINE_BACKWARD.select((rows.dtype, weights.dtype), rows.device, backend)
    kernel(rows.contiguous(), weights.contiguous(), grad_output.contiguous(), grad_rows, grad_weights)
    return grad_rows, grad_weights


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
    rows, weights = ctx.saved_tensors
    if weights is None:
        return (grad_output.unsqueeze(1).expand_as(rows),)
    return combine_backward_op(grad_output, rows, weights, *ctx.options)


def _portable(
    rows: Tensor, weights: Tensor | None, grad_output: Tensor | None, output: Tensor, grad_weights: Tensor | None
) -> None:
    """With `grad_output`, this is the backward pass, and `output` is the rows' gradient."""
    dtype = wide_dtype(rows.dtype)
    for tokens in blocks(len(rows), rows[0].numel()):
        factors = 1.0 if weights is None else weights[tokens, :, None].to(dtype)
        if grad_output is None or grad_weights is None:
            output[tokens] = (rows[tokens].to(dtype) * factors).sum(1)
        else:
            gradient = grad_output[tokens, None].to(dtype)
            output[tokens] = gradient * factors
            grad_weights[tokens] = (rows[tokens].to(dtype) * gradient).sum(2)


def _cases(random: Random, variant: tuple[torch.dtype, ...], *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    dtype, weight_dtype = variant
    for width, weighted in ((520, True), (43, backward)):
        rows, weights, combined = random(dtype, 7, 3, width), random(weight_dtype, 7, 3), random(dtype, 7, width)
        if backward:
            yield rows, weights, combined, random(dtype, 7, 3, width), random(weight_dtype, 7, 3)
        else:
            yield rows, weights if weighted else None, None, combined, None


COMBINE = Kernel("expert_combine", _VARIANTS, _portable, _cases)
COMBINE_BACKWARD = Kernel("expert_combine_backward", _VARIANTS, _portable, functools.partial(_cases, backward=True))

combine_backward_op = register(
    "expert_combine_backward", _backward, lambda _, rows, weights, backend: (empty_like(rows), empty_like(weights))
)
# Without weights it is a plain sum.
combine_op = register("expert_combine", _forward, _empty, _autograd)
