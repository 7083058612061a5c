"""The gradient of an embedding: summed in fp32, and one tensor even where the output head shares the weight.

torch adds up a repeated token's rows in the weight's own dtype, so in bf16 a common token's sum soon stops growing.
It also gives a tied lookup a dense gradient of its own, nearly all zeros, and adds that to the head's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tinsmith.nn.instances import override_methods

_BLOCK_ELEMENTS = 1 << 21  # of each fp32 temporary in the backward pass
_LOOKUP = "_tinsmith_lookup"


class Lookup(TorchFunctionMode):
    """Takes over the lookup alone, so that a module's hooks and its scaling still run."""

    def __init__(self, tied: Tensor | None = None) -> None:
        super().__init__()
        self._tied = self.weight = tied

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_ours = func is functional.embedding and args[1].requires_grad
        if not is_ours or options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
            return func(*args, **options)
        if args[1] is self._tied:
            rows, self.weight = _SharedGradient.apply(args[0], self.weight, options["padding_idx"])
            return rows
        if args[1].element_size() < torch.float32.itemsize:
            return _OwnGradient.apply(*args, options["padding_idx"])
        return func(*args, **options)


def sum_lookups_in_fp32(model: nn.Module) -> None:
    """Has each embedding of the model, and each of peft's layers around one, sum its gradient in fp32."""
    for module in model.modules():
        if isinstance(module._modules.get("base_layer", module), nn.Embedding):
            override_methods(module, _looking_up)


@contextmanager
def shared_gradient(embedding: Any) -> Iterator[Any]:
    """Call the embedding within it. Afterwards the result's `weight` is what a tied head must use in place of its own.

    The gradient that reaches that is overwritten, so it must be a tensor that nothing else reads.
    """
    override_methods(embedding, _looking_up)
    vars(embedding)[_LOOKUP] = lookup = Lookup(embedding.weight)
    try:
        yield lookup
    finally:
        del vars(embedding)[_LOOKUP]


def _looking_up(base: Any) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler makes its own backward pass, which sums in fp32.
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return base.forward(self, *args, **kwargs)
        with vars(self).get(_LOOKUP) or Lookup():
            return base.forward(self, *args, **kwargs)

    return {"forward": forward}


def _remember(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    ctx.save_for_backward(tokens)
    ctx.padding, ctx.shape = None if padding is None else padding % len(weight), weight.shape
    return functional.embedding(tokens, weight)


def _add_rows(ctx: Any, total: Tensor, grad_rows: Tensor) -> Tensor:
    """Adds each token's rows to its own in `total`, with one rounding."""
    tokens = ctx.saved_tensors[0].flatten().long()
    grad_rows = grad_rows.reshape(len(tokens), total.shape[1])
    wide = torch.promote_types(total.dtype, torch.float32)
    # Equal tokens share a slot, and so write equal rows: no atomics, no wait, and no shape that depends on values.
    slots = torch.searchsorted(tokens.sort().values, tokens)
    step = max(1, _BLOCK_ELEMENTS // max(1, len(tokens)))
    for start in range(0, total.shape[1] if len(tokens) else 0, step):
        terms, totals = grad_rows[:, start : start + step].to(wide), total[:, start : start + step]
        if ctx.padding is not None:
            terms = terms.masked_fill((tokens == ctx.padding)[:, None], 0)
        sums = torch.ops.aten.embedding_dense_backward(terms, slots, len(tokens), -1, False)
        totals[tokens] = sums.index_select(0, slots).add_(totals[tokens]).to(total.dtype)
    return total


class _OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        return _remember(ctx, tokens, weight, padding)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[None, Tensor, None]:
        return None, _add_rows(ctx, grad_rows.new_zeros(ctx.shape), grad_rows), None


class _SharedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        return _remember(ctx, tokens, weight, padding), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_head: Tensor) -> tuple[None, Tensor, None]:
        return None, _add_rows(ctx, grad_head, grad_rows), None
