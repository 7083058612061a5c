"""The output head and its loss in one op, which never holds all the logits."""

import math
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.column_sum import column_sum
from tinsmith.ops.cross_entropy_chunks import Options, allocate, chunked_loss, headroom
from tinsmith.ops.registration import register
from tinsmith.ops.rows import as_rows, autocast_dtype, check_floats

_REDUCTIONS = ("mean", "sum", "none")
_TARGET_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? grad_losses, bool summed, bool[] wanted, "
    "ScalarType dtype, SymInt ignore_index, float softcap, float logit_scale, str backend) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """The cross-entropy, in fp32, of the logits `(hidden @ weight.T + bias) * logit_scale`, made a chunk at a time.

    For "mean" and "sum" the gradients are computed in the forward pass, so evaluate under `torch.no_grad()`.

    Args:
        hidden: `[..., width]`.
        weight: `[vocab_size, width]`.
        target: `[...]`, token ids. Nothing is shifted.
        bias: `[vocab_size]`. Minus infinity bans a token.
        ignore_index: Such targets count for nothing.
        reduction: "sum", "none", or "mean" over the targets that count, which is 0 if there are none.
        softcap: A scaled logit z becomes `softcap * tanh(z / softcap)`.
        logit_scale: Applied before the cap.

    Returns:
        A scalar, or for "none" a tensor shaped like `target`; in fp32, unless an input is float64.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit, or an option is out of range. On the CPU, a target is
            outside the vocabulary; on a GPU its loss is NaN instead.
    """
    _check_tensors(hidden, weight, target, bias)
    if reduction not in _REDUCTIONS:
        raise UsageError(f"linear_cross_entropy: reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise UsageError(f"linear_cross_entropy: softcap must be positive and finite, or None; got {softcap}")
    if not -math.inf < logit_scale < math.inf:
        raise UsageError(f"linear_cross_entropy: logit_scale must be finite; got {logit_scale}")

    dtype = autocast_dtype(torch.promote_types(hidden.dtype, weight.dtype), hidden.device)
    # The gradients of a sum are known up to one factor, which saves the backward pass from making the logits again.
    early = reduction != "none" and torch.is_grad_enabled()
    wanted = [early and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
    labels = target.reshape(-1).long()
    options = (dtype, ignore_index, float(softcap or 0), float(logit_scale), current_backend())
    loss = _loss(as_rows(hidden), weight, bias, labels, None, reduction != "none", wanted, *options)[0]
    if not torch.compiler.is_compiling() and type(loss) is Tensor and loss.grad_fn is not None:
        vars(loss.grad_fn)["owns_sums"] = True  # the op's other results were dropped, so they may become the gradients
    if reduction == "mean":
        return loss / (labels != ignore_index).sum().clamp(min=1).to(loss.dtype)
    return loss if reduction == "sum" else loss.view(target.shape)


def _check_tensors(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    op = "linear_cross_entropy"
    check_floats(op, hidden=hidden, weight=weight, **({} if bias is None else {"bias": bias}))
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:] or weight.numel() == 0:
        raise UsageError(
            f"{op}: hidden must be [..., width] and weight [vocab_size, width], with at least one of each; got "
            f"{tuple(hidden.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"{op}: bias must have one value for each of {len(weight)} tokens; got {tuple(bias.shape)}")
    if not isinstance(target, Tensor) or target.dtype not in _TARGET_DTYPES:
        got = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise UsageError(f"{op}: target must be a tensor of token ids, such as int64; got {got}")
    if target.shape != hidden.shape[:-1]:
        raise UsageError(f"{op}: target must be {tuple(hidden.shape[:-1])}, like hidden; got {tuple(target.shape)}")
    if target.device != hidden.device:
        raise UsageError(f"{op}: target is on {target.device}; move it to {hidden.device}, where hidden is")


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad_losses: Tensor | None, *scalars: Any
) -> tuple[Tensor, ...]:
    """The loss, then the wanted gradients of `sum(grad_losses * losses)`, not yet times `logit_scale`.

    Without `grad_losses`, the dtype's `headroom` stands for it.
    """
    summed, wanted, options = scalars[0], scalars[1], Options(*scalars[2:])
    if target.is_cpu:  # elsewhere looking would stall the queue, and the loss is NaN instead
        stray = target[(target != options.ignore_index) & ((target < 0) | (target >= len(weight)))]
        if len(stray):
            raise UsageError(
                f"linear_cross_entropy: target holds {int(stray[0])}, but the head has {len(weight)} tokens and "
                f"ignore_index is {options.ignore_index}; check that the tokenizer belongs to the model"
            )
    with torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        losses, *sums = chunked_loss(hidden, weight, bias, target, grad_losses, wanted, options)
    return losses.sum() if summed else losses, *sums


def _fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    summed, wanted, dtype = rest[3:6]
    losses, *sums = allocate(hidden, weight, wanted, dtype)
    return losses.sum() if summed else losses, *sums


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.summed, _, *ctx.options = inputs[5:]
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs[:3]]
    ctx.owns_sums = False
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(output[1:] if ctx.summed else inputs[:4]))


def _backward(ctx: Any, grad_losses: Tensor | None, *_: None) -> list[Tensor | None]:
    grads: list[Tensor | None] = [None] * 3
    if grad_losses is None:
        return grads
    wanted = list(ctx.needs_input_grad[:3])
    logit_scale, backend = ctx.options[3:]
    if ctx.summed:
        sums, factor = ctx.saved_tensors, grad_losses * (logit_scale / headroom(ctx.options[0]))
    else:
        sums = _loss(*ctx.saved_tensors, grad_losses, False, wanted, *ctx.options)[1:]
        factor = grad_losses.new_full((), logit_scale)
    is_spent = ctx.owns_sums and not torch.compiler.is_compiling() and not _keeps_graph()
    for index in filter(wanted.__getitem__, range(3)):
        total, dtype = sums[index], ctx.dtypes[index]
        if total.dtype != dtype:
            grads[index] = _column_sum(total.unsqueeze(0), factor, dtype, backend)
        else:
            grads[index] = total.mul_(factor) if is_spent else total * factor
    return grads


_loss = register("linear_cross_entropy", _forward, _fake, _backward, _save, _SCHEMA)
_column_sum = register(
    "column_sum", column_sum, lambda parts, _, dtype, backend: parts.new_empty(parts.shape[1:], dtype=dtype)
)
