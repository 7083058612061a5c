"""The gated linear unit between an expert's two matmuls."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import check_floats, empty_like, row_blocks, wide_dtype

_SATURATED = 1e4  # the sigmoid is exactly 0 or 1 long before, and the cube is still finite


class Gate(NamedTuple):
    """`x sigmoid(x (linear + cubic x^2)) (clamp(up, -limit, limit) + offset)`, where x is `min(gate, limit)`.

    The defaults are SwiGLU, with all gates ahead of all ups. `interleaved` says that they alternate.
    """

    interleaved: bool = False
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


# GELU in its tanh form, since (1 + tanh y) / 2 = sigmoid 2y.
GELU_GATE = Gate(linear=2 * math.sqrt(2 / math.pi), cubic=0.044715 * 2 * math.sqrt(2 / math.pi))


def expert_glu(gate_up: Tensor, gate: Gate) -> Tensor:
    """From `[..., 2 width]` to `[..., width]`, computed in fp32 and rounded once. Only the input is saved."""
    check_floats("expert_glu", gate_up=gate_up)
    if gate_up.dim() == 0 or gate_up.shape[-1] % 2:
        raise UsageError(f"expert_glu: the input must have as many ups as gates; got {tuple(gate_up.shape)}")
    return _op(gate_up, *gate, current_backend())


def _empty(gate_up: Tensor, *_: object) -> Tensor:
    return gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))


def _forward(gate_up: Tensor, *options: Any) -> Tensor:
    kernel, output = EXPERT_GLU.select(gate_up.dtype, gate_up.device, options[-1]), _empty(gate_up)
    kernel(gate_up.contiguous(), None, output, *options[:-1])
    return output


def _backward(gate_up: Tensor, grad_output: Tensor, *options: Any) -> Tensor:
    kernel, gradient = EXPERT_GLU_BACKWARD.select(gate_up.dtype, gate_up.device, options[-1]), empty_like(gate_up)
    kernel(gate_up.contiguous(), grad_output.contiguous(), gradient, *options[:-1])
    return gradient


def _portable(inputs: Tensor, grad_outputs: Tensor | None, outputs: Tensor, *options: Any) -> None:
    """With `grad_outputs`, this is the backward pass, and `outputs` is the gradient of the inputs."""
    interleaved, linear, cubic, limit, offset = options
    for gate_up, grad_output, output in row_blocks(inputs, grad_outputs, outputs):
        wide = gate_up.to(wide_dtype(gate_up.dtype))
        gate, up = (wide[:, 0::2], wide[:, 1::2]) if interleaved else wide.chunk(2, 1)
        x, shifted = gate.clamp(max=limit), up.clamp(-limit, limit) + offset
        bounded = x.clamp(-_SATURATED, _SATURATED)
        argument = bounded * (linear + cubic * bounded * bounded)
        sigmoid = torch.sigmoid(argument)
        if grad_output is None:
            output.copy_(x * sigmoid * shifted)
        else:
            slope = sigmoid * (1 + torch.sigmoid(-argument) * bounded * (linear + 3 * cubic * bounded * bounded))
            grad_gate = torch.where(gate >= limit, 0.0, grad_output * shifted * slope)
            grad_up = torch.where(up.abs() >= limit, 0.0, grad_output * (x * sigmoid))
            output.copy_(torch.stack([grad_gate, grad_up], 2 if interleaved else 1).flatten(1))


def _cases(random: Random, dtype: torch.dtype, *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    clamped = Gate(interleaved=True, linear=1.702, limit=1.5, offset=1.0)
    for gate, width in ((Gate(), 520), (GELU_GATE, 43), (clamped, 72), (clamped, 45)):
        gate_up, product = random(dtype, 5, 2 * width, deviation=2.0), random(dtype, 5, width)
        yield gate_up, *((product, random(dtype, 5, 2 * width)) if backward else (None, product)), *gate


EXPERT_GLU = Kernel("expert_glu", KERNEL_DTYPES, _portable, _cases)
EXPERT_GLU_BACKWARD = Kernel("expert_glu_backward", KERNEL_DTYPES, _portable, functools.partial(_cases, backward=True))

_OPTIONS = "bool interleaved, float linear, float cubic, float limit, float offset, str backend"
_backward_op = register(
    "expert_glu_backward", _backward, empty_like, schema=f"(Tensor gate_up, Tensor grad_output, {_OPTIONS}) -> Tensor"
)
_op = register(
    "expert_glu",
    _forward,
    _empty,
    lambda ctx, grad: _backward_op(*ctx.saved_tensors, grad, *ctx.options),
    schema=f"(Tensor gate_up, {_OPTIONS}) -> Tensor",
)
