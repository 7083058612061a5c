"""Each pair's matmul with its expert's weight, and the gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.experts.combine import combine_op
from tinsmith.ops.experts.kernels import PLAIN_BITS, gradient_into, matmul_into
from tinsmith.ops.experts.sort import Routing
from tinsmith.ops.quantization import QuantizedLayout
from tinsmith.ops.quantization.trainable import as_floats
from tinsmith.ops.registration import register
from tinsmith.ops.rows import autocast_dtype, check_floats


class ExpertWeight(NamedTuple):
    """One projection of all experts, as the kernels take it."""

    stored: Tensor
    width: int
    depth: int
    bits: int
    transposed: bool  # whether an expert's matrix is [out, in]; else it is [in, out]

    @staticmethod
    def plain(weight: Tensor, *, transposed: bool = True) -> "ExpertWeight":
        """From `[experts, out, in]`, or else `[experts, in, out]`."""
        width, depth = weight.shape[1:] if transposed else weight.shape[:0:-1]
        if weight.stride(1) == 1 != weight.stride(2):
            weight, transposed = weight.mT, not transposed
        return ExpertWeight(weight, width, depth, PLAIN_BITS, transposed)

    @staticmethod
    def quantized(quantized: Tensor, layout: QuantizedLayout, experts: int) -> "ExpertWeight":
        return ExpertWeight(quantized, layout.rows // experts, layout.columns, layout.bits, transposed=True)

    def to(self, dtype: torch.dtype) -> "ExpertWeight":
        """For inputs of that dtype."""
        suits = self.bits != PLAIN_BITS or self.stored.dtype == dtype
        return self if suits else self._replace(stored=self.stored.to(dtype))

    def matmul(self, x: Tensor, routing: Routing, bias: Tensor | None = None) -> Tensor:
        """See `expert_matmul`."""
        check_floats("expert_matmul", x=x)
        (words, tokens, choices, experts), (stored, width, depth, bits, transposed) = routing, self
        if x.shape not in ((tokens, depth), (tokens, choices, depth)):
            wanted = f"[{tokens}, {depth}] or [{tokens}, {choices}, {depth}]"
            raise UsageError(f"expert_matmul: the input must be {wanted}; got {tuple(x.shape)}")
        if bias is not None and bias.shape != (experts, width):
            raise UsageError(f"expert_matmul: the bias must be [{experts}, {width}]; got {tuple(bias.shape)}")
        device = x.device
        if stored.device != device:
            raise UsageError(f"expert_matmul: the input is on {device}, and the experts on {stored.device}; move one")
        if (dtype := autocast_dtype(x.dtype, device)) != x.dtype:
            x = x.to(dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        stored = self.to(dtype).stored
        return matmul_op(x, words, stored, bias, experts, choices, width, bits, transposed, current_backend())


def expert_matmul(x: Tensor, routing: Routing, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear(x[token], weight[expert], bias[expert])` for each pair, summed in fp32 and rounded once.

    Args:
        x: `[tokens, in]`, or `[tokens, choices, in]`. It is saved only if the weight has a gradient.
        routing: From `sort_pairs`.
        weight: `[experts, out, in]`. It is not copied if it, or its transpose `weight.mT`, is contiguous.
        bias: `[experts, out]`.

    Returns:
        `[tokens, choices, out]`, in the dtype of `x` or that of autocast.
    """
    check_floats("expert_matmul", x=x, weight=weight)
    if weight.dim() != 3 or weight.shape[0] != routing.experts:
        raise UsageError(f"expert_matmul: the weight must be [{routing.experts}, out, in]; got {tuple(weight.shape)}")
    return ExpertWeight.plain(weight).matmul(x, routing, bias)


def quantized_expert_matmul(
    x: Tensor, routing: Routing, quantized: Tensor, layout: QuantizedLayout, bias: Tensor | None = None
) -> Tensor:
    """As `expert_matmul`, for a weight that was quantized as one `[experts * out, in]` matrix."""
    return ExpertWeight.quantized(quantized, layout, routing.experts).matmul(x, routing, bias)


def _empty(x: Tensor, *arguments: Any) -> Tensor:
    choices, width = arguments[4:6]
    return x.new_empty(x.shape[0], choices, width)


def _forward(
    x: Tensor,
    words: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    experts: int,
    choices: int,
    width: int,
    bits: int,
    transposed: bool,
    backend: str,
) -> Tensor:
    """`transposed` says that an expert's matrix is `[out, in]`; else it is `[in, out]`."""
    output = x.new_empty(x.shape[0], choices, width)
    if output.numel():
        bias = None if bias is None else bias.contiguous()
        matmul_into(
            output, x.contiguous(), words, as_floats(weight).contiguous(), bias, experts, bits, transposed, backend
        )
    return output


def _empty_gradient(left: Tensor, right: Tensor, words: Tensor, experts: int, *_: object) -> Tensor:
    return left.new_empty(experts, left.shape[-1], right.shape[-1])


def _gradient(left: Tensor, right: Tensor, words: Tensor, experts: int, backend: str) -> Tensor:
    output = _empty_gradient(left, right, words, experts)
    if left.numel() == 0 or right.numel() == 0:
        return output.zero_()
    gradient_into(output, left.contiguous(), right.contiguous(), words, backend)
    return output


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, words, weight = inputs[:3]
    ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, words, weight)
    ctx.options, ctx.input_shape = inputs[4:], x.shape


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, words, weight = ctx.saved_tensors
    experts, choices, _, bits, transposed, backend = ctx.options
    grad_x = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        depth = ctx.input_shape[-1]
        grad_x = matmul_op(grad_output, words, weight, None, experts, choices, depth, bits, not transposed, backend)
        if len(ctx.input_shape) == 2:
            grad_x = combine_op(grad_x, None, backend)
    if ctx.needs_input_grad[2]:
        left, right = (grad_output, x) if transposed else (x, grad_output)
        grad_weight = _gradient_op(left, right, words, experts, backend)
    if ctx.needs_input_grad[3]:  # a bias is the weight of an input that is always one
        ones = grad_output.new_ones(grad_output.shape[0], 1)
        grad_bias = _gradient_op(ones, grad_output, words, experts, backend).squeeze(1)
    return grad_x, None, grad_weight, grad_bias


matmul_op = register("expert_matmul", _forward, _empty, _autograd, _save)
_gradient_op = register("expert_gradient", _gradient, _empty_gradient)
