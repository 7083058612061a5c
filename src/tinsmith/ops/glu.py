"""The gated linear unit of a transformer's MLP."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import check_floats, empty_like, for_kernel, row_blocks, wide_dtype

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_SATURATED = 1e4  # the sigmoid is exactly 0 or 1 long before, and the cube is still finite


def glu(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, computed in fp32 and rounded once. Only the inputs are saved for the backward pass.

    Args:
        gate, up: Of one shape. They may be the halves of one projection, which costs no copy.
        activation: "silu" or "gelu_tanh".

    Returns:
        A contiguous tensor of that shape, in the wider of the two dtypes.

    Raises:
        UsageError: The shapes or devices differ, an input is not floating-point, or the activation is unknown.
    """
    check_floats("glu", gate=gate, up=up)
    if activation not in ("silu", "gelu_tanh"):
        raise UsageError(f"glu: activation must be 'silu' or 'gelu_tanh'; got {activation!r}")
    if gate.shape != up.shape:
        raise UsageError(f"glu: gate and up must have one shape; got {tuple(gate.shape)} and {tuple(up.shape)}")
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return glu_forward(gate, up, activation, current_backend())


def _forward(gate: Tensor, up: Tensor, activation: str, backend: str) -> Tensor:
    kernel, output = GLU.select(gate.dtype, gate.device, backend), empty_like(gate)
    kernel(for_kernel(gate), for_kernel(up), None, output, None, activation == "gelu_tanh")
    return output


def _backward(grad_output: Tensor, gate: Tensor, up: Tensor, activation: str, backend: str) -> tuple[Tensor, Tensor]:
    kernel, grads = GLU_BACKWARD.select(gate.dtype, gate.device, backend), (empty_like(gate), empty_like(gate))
    kernel(for_kernel(gate), for_kernel(up), for_kernel(grad_output), *grads, activation == "gelu_tanh")
    return grads


def _portable(gates: Tensor, *others: Any) -> None:
    """With `grad_output`, this is the backward pass, and `output` is the gate's gradient."""
    *tensors, gelu = others
    # Each activation is x sigmoid(x (linear + cubic x^2)), since (1 + tanh y) / 2 = sigmoid 2y.
    linear, cubic = (_GELU_SLOPE, 0.044715 * _GELU_SLOPE) if gelu else (1.0, 0.0)
    for gate, up, grad_output, output, grad_up in row_blocks(gates, *tensors):
        x = gate.to(wide_dtype(gate.dtype))
        bounded = x.clamp(-_SATURATED, _SATURATED)
        square = bounded * bounded
        argument = bounded * (linear + cubic * square)
        sigmoid = torch.sigmoid(argument)
        if grad_output is None:
            output.copy_(x * sigmoid * up.to(x.dtype))
        else:
            slope = sigmoid * (1 + torch.sigmoid(-argument) * bounded * (linear + 3 * cubic * square))
            grad_output = grad_output.to(x.dtype)
            output.copy_(grad_output * up.to(x.dtype) * slope)
            grad_up.copy_(grad_output * (x * sigmoid))


def _cases(random: Random, dtype: torch.dtype, *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    for gelu, width in ((False, 520), (True, 203)):
        gate, up, output = random.rows(dtype, 5, width, 8), random.rows(dtype, 5, width, 16), random(dtype, 5, width)
        grad_output, grad_up = (random.rows(dtype, 5, width, 24), random(dtype, 5, width)) if backward else (None, None)
        yield gate, up, grad_output, output, grad_up, gelu


GLU = Kernel("glu", KERNEL_DTYPES, _portable, _cases)
GLU_BACKWARD = Kernel("glu_backward", KERNEL_DTYPES, _portable, functools.partial(_cases, backward=True))

# For callers that recompute the output instead of saving it. All tensors have one shape and dtype.
glu_backward = register("glu_backward", _backward, lambda _, gate, *rest: (empty_like(gate), empty_like(gate)))
glu_forward = register(
    "glu", _forward, empty_like, lambda ctx, grad: glu_backward(grad, *ctx.saved_tensors, *ctx.options)
)
