"""Root-mean-square normalisation."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import DTYPE_PAIRS
from tinsmith.ops.column_sum import column_sum
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import check_floats, empty_like, for_kernel, row_blocks, wide_dtype

# The backward kernels sum the weight's gradient over bands of rows. A CPU needs a band for each core, and a large GPU
# holds this many groups at once.
_LEAST_BAND_ROWS = 4
_CPU_BANDS = 64
_GPU_BANDS = 256


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (offset + weight)` over the last axis, computed in fp32 and rounded once.

    Args:
        x: `[..., width]`.
        weight: `[width]`, of any floating-point dtype. Its gradient is summed in fp32.
        eps: Added to the mean square.
        offset: Added to the weight. Gemma's norms have 1.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.

    Raises:
        UsageError: The widths or devices differ, an input is not floating-point, or `eps` is negative.
    """
    check_floats("rms_norm", x=x, weight=weight)
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        raise UsageError(
            f"rms_norm: weight must be a vector as long as the last axis of x; got {tuple(weight.shape)} "
            f"for {tuple(x.shape)}"
        )
    if eps is None or not eps >= 0:
        raise UsageError(f"rms_norm: eps must be a number that is not negative; got {eps}")
    if weight.dtype != x.dtype:
        weight = weight.to(wide_dtype(x.dtype))
    return _op(x, weight, float(eps), float(offset), current_backend())


def _forward(x: Tensor, weight: Tensor, eps: float, offset: float, backend: str) -> Tensor:
    kernel, output = RMS_NORM.select((x.dtype, weight.dtype), x.device, backend), empty_like(x)
    kernel(for_kernel(x), weight.contiguous(), None, output, None, eps, offset)
    return output


def _backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, weight_trains: bool, eps: float, offset: float, backend: str
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight. The second is empty unless the weight trains."""
    kernel, grad_x = RMS_NORM_BACKWARD.select((x.dtype, weight.dtype), x.device, backend), empty_like(x)
    rows = x.numel() // max(1, weight.numel())
    bands = min(1 if kernel is _portable else _CPU_BANDS if x.is_cpu else _GPU_BANDS, -(-rows // _LEAST_BAND_ROWS))
    sums = x.new_empty(bands, weight.numel(), dtype=wide_dtype(x.dtype)) if weight_trains else None
    kernel(for_kernel(x), weight.contiguous(), for_kernel(grad_output), grad_x, sums, eps, offset)
    return grad_x, weight.new_empty(0) if sums is None else column_sum(sums, None, weight.dtype, backend)


def _fake_backward(grad_output: Tensor, x: Tensor, weight: Tensor, trains: bool, *_: object) -> tuple[Tensor, Tensor]:
    return empty_like(x), empty_like(weight) if trains else weight.new_empty(0)


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:
    (x, weight), weight_trains = ctx.saved_tensors, ctx.needs_input_grad[1]
    grad_x, grad_weight = _backward_op(grad_output, x, weight, weight_trains, *ctx.options)
    return grad_x, grad_weight if weight_trains else None


def _portable(
    xs: Tensor, weight: Tensor, grads: Tensor | None, outputs: Tensor, sums: Tensor | None, eps: float, offset: float
) -> None:
    """With `grads`, this is the backward pass: `outputs` is the gradient of x, and one row of `sums` the weight's."""
    gain = weight.to(wide_dtype(xs.dtype)) + offset
    if sums is not None:
        sums.zero_()
    for x, grad_output, output in row_blocks(xs, grads, outputs):
        x = x.to(gain.dtype)
        inverse = (x.square().mean(1, keepdim=True) + eps).rsqrt()
        unit = x * inverse
        if grad_output is None:
            output.copy_(unit * gain)
            continue
        grad_output = grad_output.to(gain.dtype)
        if sums is not None:
            sums += (grad_output * unit).sum(0)
        grad_unit = grad_output * gain
        output.copy_((grad_unit - unit * (grad_unit * unit).mean(1, keepdim=True)) * inverse)


def _cases(random: Random, dtypes: tuple[torch.dtype, ...], *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    # Rows within a SIMD group, of two SIMD groups, and of two tiles.
    for rows, width in ((7, 77), (19, 1032), (3, 8200)):
        x, output = random.rows(dtypes[0], rows, width, 8), random(dtypes[0], rows, width)
        grad_output = random.rows(dtypes[0], rows, width, 16) if backward else None
        sums = random(torch.float32, 2, width) if backward else None
        yield x, random(dtypes[1], width), grad_output, output, sums, 0.5, 0.25


RMS_NORM = Kernel("rms_norm", DTYPE_PAIRS, _portable, _cases)
RMS_NORM_BACKWARD = Kernel("rms_norm_backward", DTYPE_PAIRS, _portable, functools.partial(_cases, backward=True))

_op = register("rms_norm", _forward, empty_like, _autograd)
_backward_op = register("rms_norm_backward", _backward, _fake_backward)
