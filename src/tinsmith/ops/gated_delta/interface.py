"""The public function, its checks and its autograd."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.gated_delta import kernel
from tinsmith.ops.registration import register
from tinsmith.ops.rows import check_floats, wide_dtype
from tinsmith.ops.segments import checked_segments


@overload
def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, return_state: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor: ...
def gated_delta(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    segment_ids: Tensor | None = None,
    scale: float = 1.0,
    norm_eps: float | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each token in turn: `S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = scale S^T q`, summed in fp32.

    Args:
        q: `[batch, length, key_heads, key_width]`. Each key head serves `heads / key_heads` neighbouring heads.
        k: Like `q`.
        v: `[batch, length, heads, value_width]`, of their dtype. Widths over 256 take the portable path.
        g: `[batch, length, heads]`: the logarithm of the decay.
        beta: `[batch, length, heads]`.
        segment_ids: Integers `[batch, length]`. A sample starts where they change, with `S = 0`.
        scale: Of the output.
        norm_eps: If given, q and k are first divided by `sqrt(sum(x^2) + norm_eps)`.
        state: S before the first token, as `[batch, heads, key_width, value_width]`; by default zero. It is only read.
        return_state: Whether to return S after the last token too, in fp32, to go on from. Gradients pass through both.

    Returns:
        A contiguous tensor with the shape and dtype of `v`; or that and the state.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit.
    """
    check_floats("gated_delta", q=q, k=k, v=v, g=g, beta=beta, **({} if state is None else {"state": state}))
    _check_shapes(q, k, v, g, beta, state)
    if not math.isfinite(scale) or not (norm_eps is None or norm_eps >= 0):
        raise UsageError(f"gated_delta: scale must be finite and norm_eps not negative; got {scale} and {norm_eps}")
    segments, wide = checked_segments("gated_delta", segment_ids, v), wide_dtype(v.dtype)
    state = None if state is None else state.to(wide)
    options = (float(scale), None if norm_eps is None else float(norm_eps), current_backend())
    output, final_state, _ = _op(q, k, v, g.to(wide), beta.to(wide), state, segments, *options)
    return (output, final_state) if return_state else output


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise UsageError(f"gated_delta: q, k and v must have one dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    is_shaped = q.dim() == v.dim() == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]
    if not is_shaped or not q.shape[2] or v.shape[2] % q.shape[2]:
        raise UsageError(
            "gated_delta: q, k and v must be [batch, length, heads, width], with q like k, and with a multiple of "
            f"their heads in v; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if not g.shape == beta.shape == v.shape[:3]:
        shapes = f"{tuple(g.shape)} and {tuple(beta.shape)}"
        raise UsageError(f"gated_delta: g and beta must be {tuple(v.shape[:3])}, one for each head of v; got {shapes}")
    if state is not None and state.shape != kernel.state_shape(k, v):
        raise UsageError(f"gated_delta: state must be {kernel.state_shape(k, v)}; got {tuple(state.shape)}")


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    *tensors, scale, eps, backend = inputs
    boundaries = outputs[2]
    ctx.save_for_backward(*tensors, boundaries)
    ctx.mark_non_differentiable(boundaries)
    ctx.set_materialize_grads(False)
    ctx.options = (scale, eps, backend)


def _autograd(ctx: Any, grad_output: Tensor | None, grad_final: Tensor | None, _: None) -> list[Tensor | None]:
    saved = ctx.saved_tensors
    grad_output = torch.zeros_like(saved[2]) if grad_output is None else grad_output
    *grads, states = _backward_op(grad_output, grad_final, *saved, *ctx.options)
    return [*grads, states if ctx.needs_input_grad[5] else None]


_op = register("gated_delta", kernel.forward, kernel.empty_results, _autograd, _save)
_backward_op = register("gated_delta_backward", kernel.backward, kernel.empty_gradients)
