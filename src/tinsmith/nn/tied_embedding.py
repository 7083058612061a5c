"""An embedding whose weight is also the output head's, with one gradient for both.

torch gives the lookup a dense gradient of its own, nearly all zeros, and adds the two. Here the few rows that were
looked up are added to the head's gradient in place.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TEMPORARIES = 3  # of the backward pass, each with a row for every token


def embed_tied(embedding: nn.Module, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """`embedding(tokens)`, and what the head must use in place of `weight`.

    The gradient that reaches the latter is overwritten, so it must be a tensor that nothing else reads.
    """
    if not torch.is_grad_enabled() or not weight.requires_grad or _TEMPORARIES * tokens.numel() > len(weight):
        return embedding(tokens), weight
    with _Lookup(weight) as lookup:
        return embedding(tokens), lookup.weight


class _Lookup(TorchFunctionMode):
    """Takes over the lookup alone, so that the module's hooks and its scaling still run."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_ours = func is functional.embedding and args[1] is self.weight
        if not is_ours or options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
            return func(*args, **options)
        rows, self.weight = _SharedGradient.apply(*args, options["padding_idx"])
        return rows


class _SharedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        ctx.padding = None if padding is None else padding % len(weight)
        return functional.embedding(tokens, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_head: Tensor) -> tuple[None, Tensor, None]:
        tokens = ctx.saved_tensors[0].flatten()
        grad_rows = grad_rows.reshape(len(tokens), grad_head.shape[1])
        if ctx.padding is not None:
            grad_rows = grad_rows.masked_fill((tokens == ctx.padding)[:, None], 0)
        # Equal tokens share a slot, and so write equal rows: no atomics, no wait, and no shape that depends on values.
        slots = torch.searchsorted(tokens.sort().values, tokens)
        sums = torch.ops.aten.embedding_dense_backward(grad_rows, slots, len(tokens), -1, False)
        grad_head[tokens] = grad_head.index_select(0, tokens).add_(sums.index_select(0, slots))
        return None, grad_head, None
