"""The experts' last matmul and the sum over each token's choices, as one node of autograd, for a frozen weight.

The gradient of a choice's weight is <grad_output, x W^T>, which is also <grad_output W, x>. So backward needs neither
result, and an activation checkpoint that ends with these two does not compute them again.
"""

from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.ops.experts.combine import combine, combine_backward_op, combining_weights
from tinsmith.ops.experts.matmul import ExpertWeight, matmul_op
from tinsmith.ops.experts.sort import Routing
from tinsmith.ops.registration import direct_apply
from tinsmith.ops.rows import autocast_dtype


def combined_matmul(x: Tensor, routing: Routing, weight: ExpertWeight, weights: Tensor) -> Tensor:
    """`combine(weight.matmul(x, routing), weights)`, where `x` is `[tokens, choices, in]`."""
    x = x if (dtype := autocast_dtype(x.dtype, x.device)) == x.dtype else x.to(dtype)
    weight, weights = weight.to(dtype), combining_weights(weights, dtype)
    # A checkpoint stops recomputing once the node has saved its inputs, so its output is filled afterwards.
    options = (routing.experts, weight.width, weight.bits, weight.transposed, current_backend())
    output: Tensor = _apply_node(x, weights, routing.words, weight.stored, options)
    with torch.no_grad():
        output.detach().copy_(combine(weight.matmul(x, routing), weights))
    return output


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, words: Tensor, stored: Tensor, options: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x, weights, words, stored)
        return x.new_empty(len(x), options[1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Tinsmith's experts cannot be differentiated twice; leave out create_graph=True")
        x, weights, words, stored = ctx.saved_tensors
        (experts, _, bits, transposed, backend), (_, choices, depth) = ctx.options, x.shape
        pulled = matmul_op(grad_output, words, stored, None, experts, choices, depth, bits, not transposed, backend)
        # Each pair stands as a token with one choice.
        pairs = pulled.flatten(0, 1), x.flatten(0, 1)[:, None], weights.flatten()[:, None]
        grad_x, grad_weights = combine_backward_op(*pairs, backend)
        return grad_x.view(x.shape), grad_weights.view(weights.shape), None, None, None


_apply_node = direct_apply(_Node)
