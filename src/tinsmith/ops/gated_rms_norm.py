"""The root-mean-square normalisation with a gate that follows a linear attention."""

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
from tinsmith.ops.rows import check_floats, empty_like, row_blocks, wide_dtype

ACTIVATIONS = ("silu", "sigmoid")

_SUMMED_ROWS = 16  # as in csrc/ops/gated_rms_norm.cpp


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, activation: str = "silu") -> Tensor:
    """`rms_norm(x, weight, eps) * activation(gate)`, computed in fp32 and rounded once.

    Args:
        x: `[..., width]`.
        gate: With the shape and dtype of `x`.
        weight: `[width]`, of any floating-point dtype. Its gradient is summed in fp32.
        eps: Added to the mean square.
        activation: "silu" or "sigmoid".

    Returns:
        A contiguous tensor with the shape and dtype of `x`.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit, `eps` is negative, or the activation is unknown.
    """
    check_floats("gated_rms_norm", x=x, gate=gate, weight=weight)
    if weight.dim() != 1 or x.shape[-1:] != weight.shape or (gate.shape, gate.dtype) != (x.shape, x.dtype):
        got = f"x {x.dtype} {tuple(x.shape)}, gate {gate.dtype} {tuple(gate.shape)} and weight {tuple(weight.shape)}"
        raise UsageError(f"gated_rms_norm: gate must be like x, and weight as long as their last axis; got {got}")
    if eps is None or not eps >= 0:
        raise UsageError(f"gated_rms_norm: eps must be a number that is not negative; got {eps}")
    if activation not in ACTIVATIONS:
        raise UsageError(f"gated_rms_norm: activation must be 'silu' or 'sigmoid'; got {activation!r}")
    if weight.dtype != x.dtype:
        weight = weight.to(wide_dtype(x.dtype))
    return _op(x, gate, weight, float(eps), activation == "silu", current_backend())


def _forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, backend: str) -> Tensor:
    kernel, output = GATED_RMS_NORM.select((x.dtype, weight.dtype), x.device, backend), empty_like(x)
    kernel(x.contiguous(), gate.contiguous(), weight.contiguous(), None, output, None, None, eps, silu)
    return output


def _backward(
    grad_output: Tensor, x: Tensor, gate: Tensor, weight: Tensor, trains: bool, eps: float, silu: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the gate and the weight. The last is empty unless the weight trains."""
    kernel = GATED_RMS_NORM_BACKWARD.select((x.dtype, weight.dtype), x.device, backend)
    bands = 1 if kernel is _portable else -(-x.numel() // max(1, _SUMMED_ROWS * len(weight)))
    sums = x.new_empty(bands, len(weight), dtype=wide_dtype(x.dtype)) if trains else None
    grad_x, grad_gate = empty_like(x), empty_like(x)
    x, gate, weight, grad_output = (each.contiguous() for each in (x, gate, weight, grad_output))
    kernel(x, gate, weight, grad_output, grad_x, grad_gate, sums, eps, silu)
    return grad_x, grad_gate, weight.new_empty(0) if sums is None else column_sum(sums, None, weight.dtype, backend)


def _fake_backward(_: Tensor, x: Tensor, gate: Tensor, weight: Tensor, trains: bool, *__: Any) -> tuple[Tensor, ...]:
    return empty_like(x), empty_like(gate), empty_like(weight) if trains else weight.new_empty(0)


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (x, gate, weight), trains = ctx.saved_tensors, ctx.needs_input_grad[2]
    grad_x, grad_gate, grad_weight = _backward_op(grad_output, x, gate, weight, trains, *ctx.options)
    return grad_x, grad_gate, grad_weight if trains else None


def _portable(
    xs: Tensor,
    gates: Tensor,
    weight: Tensor,
    grads: Tensor | None,
    outputs: Tensor,
    gate_grads: Tensor | None,
    sums: Tensor | None,
    eps: float,
    silu: bool,
) -> None:
    """With `grads`, this is the backward pass: `outputs` is the gradient of x, and one row of `sums` the weight's."""
    weight = weight.to(wide_dtype(xs.dtype))
    if sums is not None:
        sums.zero_()
    for x, gate, grad_output, output, grad_gate in row_blocks(xs, gates, grads, outputs, gate_grads):
        x, gate = x.to(weight.dtype), gate.to(weight.dtype)
        inverse = (x.square().mean(1, keepdim=True) + eps).rsqrt()
        unit, opening, slope = x * inverse, gate.sigmoid(), gate.sigmoid() * (-gate).sigmoid()
        if silu:
            opening, slope = gate * opening, gate * slope + opening
        if grad_output is None:
            output.copy_(unit * weight * opening)
            continue
        grad_gate.copy_(grad_output * unit * weight * slope)
        grad_unit = grad_output * opening * weight
        output.copy_((grad_unit - unit * (grad_unit * unit).mean(1, keepdim=True)) * inverse)
        if sums is not None:
            sums += (grad_output * opening * unit).sum(0)


def _cases(random: Random, dtypes: tuple[torch.dtype, ...], *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    for rows, width, silu in ((19, 77, True), (3, 128, False)):
        x, gate, grad_output, output, grad_gate = (random(dtypes[0], rows, width, deviation=2.0) for _ in range(5))
        sums, weight = random(torch.float32, -(-rows // _SUMMED_ROWS), width), random(dtypes[1], width)
        results = (grad_output, output, grad_gate, sums) if backward else (None, output, None, None)
        yield x, gate, weight, *results, 0.5, silu


GATED_RMS_NORM = Kernel("gated_rms_norm", DTYPE_PAIRS, _portable, _cases)
GATED_RMS_NORM_BACKWARD = Kernel(
    "gated_rms_norm_backward", DTYPE_PAIRS, _portable, functools.partial(_cases, backward=True)
)

_op = register("gated_rms_norm", _forward, empty_like, _autograd)
_backward_op = register("gated_rms_norm_backward", _backward, _fake_backward)
