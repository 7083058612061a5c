"""`tinsmith.ops.attention`, and the checks that every path relies on."""

import math

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import FLOAT_DTYPES
from tinsmith.ops.attention import delegation, one_query, op
from tinsmith.ops.attention.call import Call
from tinsmith.ops.rows import autocast_dtype, wide_dtype


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    key_padding_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """softmax(cap(q k^T scale) + bias) v over the keys that each query sees, without storing the scores.

    Args:
        q: `[batch, heads, queries, width]`.
        k, v: `[batch, key heads, keys, width]`. Each key head serves `heads / key heads` neighbouring heads.
        causal: Hide later keys. The last query is aligned with the last key, as decoding with a cache needs.
        scale: `1 / sqrt(width)` by default.
        window: How many keys a query sees, its own included. Needs `causal`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        key_padding_mask: `[batch, keys]`; True, or not zero, where a key may be seen.
        segment_ids: `[batch, keys]`, 32-bit values. A query sees the keys with its own id; the queries have the
            last ids.
        bias: Broadcasts to `[batch, heads, queries, keys]`. Minus infinity hides a key.
        dropout_p: The share of the softmax's weights to drop.
        sinks: `[heads]`. One more logit in each softmax of its head, with no value. It is not scaled, capped or masked.

    Returns:
        `[batch, heads, queries, width of v]`. A query that sees no key gives zeros, and has no gradient.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit, or an option is out of range.
    """
    require(all(isinstance(each, Tensor) for each in (q, k, v)), "q, k and v must be tensors")
    require(scale is None or -math.inf < scale < math.inf, "scale must be finite")
    check_heads(q, k, v)
    if window is not None:
        require(causal, "a window needs causal=True")
        if isinstance(window, bool | float) or window < 1:
            raise UsageError(f"attention: window counts the current token, so give an integer from 1; got {window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise UsageError(f"attention: softcap must be positive and finite, or None for no cap; got {softcap}")
    if bias is not None:
        require(bias.is_floating_point(), "bias must be floating-point; give a boolean mask as key_padding_mask")
    if sinks is not None:
        _check_sinks(sinks, q)
    if key_padding_mask is not None:
        key_padding_mask = _per_key(key_padding_mask, "key_padding_mask", k, torch.bool)
    if segment_ids is not None:
        require(q.shape[2] <= k.shape[2], "segment_ids need at least as many keys as queries")
        segment_ids = _per_key(segment_ids, "segment_ids", k, torch.int32)
    diagonal = k.shape[2] - q.shape[2] if causal else None
    scale = default_scale(q) if scale is None else float(scale)
    tensors = (q, k, v, bias, sinks, key_padding_mask, segment_ids)
    return attend(Call(*tensors, None, scale, softcap, diagonal, window, dropout_p))


def attend(call: Call) -> Tensor:
    if not 0 <= call.dropout <= 1:
        raise UsageError(f"attention: dropout_p must lie between 0 and 1; got {call.dropout}")
    call = _simplified(call)
    backend = current_backend()
    is_delegated = delegation.suits(call, backend)
    # On MPS, torch has a kernel of the same kind.
    is_step = backend == "auto" and one_query.suits(call) and not (is_delegated and call.query.is_mps)
    if is_step and (stepped := one_query.attend(call, backend)) is not None:
        return stepped
    if is_delegated:
        return delegation.attend(call)
    if call.dropout:
        # From the CPU's generator, which activation checkpointing restores whatever the device.
        call = call._replace(seed=torch.randint(2**62, (), device="cpu"))
    output: Tensor = op.forward(*call, backend)[0]
    return output


def default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1))


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise UsageError(f"attention: {rule}")


def check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dim() == key.dim() == value.dim() == 4:
        rule = "q, k and v must be [batch, heads, length, width]"
    elif query.shape[0] != key.shape[0] or key.shape[:3] != value.shape[:3]:
        rule = "q, k and v must have one batch size, and k and v the same heads and length"
    elif query.shape[3] != key.shape[3]:
        rule = "q and k must have one width"
    elif key.shape[1] == 0 or query.shape[1] % key.shape[1] != 0:
        rule = "the heads of q (axis 1) must be a multiple of those of k and v"
    elif any(tensor.dtype not in FLOAT_DTYPES for tensor in (query, key, value)):
        rule = "q, k and v must be float32, bfloat16, float16 or float64"
    elif not query.device == key.device == value.device:
        rule = "q, k and v must be on one device"
    else:
        return
    raise UsageError(f"attention: {rule}; got {_describe(query)}, {_describe(key)} and {_describe(value)}")


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} ({tensor.dtype}, {tensor.device})"


def _check_sinks(sinks: Tensor, query: Tensor) -> None:
    require(isinstance(sinks, Tensor), "sinks must be a tensor")
    if sinks.shape != query.shape[1:2] or not sinks.is_floating_point() or sinks.device != query.device:
        raise UsageError(
            f"attention: sinks must be [heads] = {[query.shape[1]]}, floating-point, on {query.device}; "
            f"got {_describe(sinks)}"
        )


def _per_key(tensor: Tensor, name: str, key: Tensor, dtype: torch.dtype) -> Tensor:
    batch, _, keys, _ = key.shape
    fits = tensor.dim() == 2 and tensor.shape[1] == keys and (tensor.shape[0] == batch or tensor.shape[0] == 1)
    if not fits or tensor.is_floating_point() or tensor.device != key.device:
        raise UsageError(
            f"attention: {name} must be [batch, keys] = {[batch, keys]}, boolean or integer, on {key.device}; "
            f"got {_describe(tensor)}"
        )
    return tensor.to(dtype).expand(batch, keys)


def _with_four_axes(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    scores = (*query.shape[:3], key.shape[2])
    padded = (bias if torch.is_grad_enabled() else bias.detach())[(None,) * (4 - bias.dim())]
    fits = bias.dim() <= 4 and all(size == 1 or size == full for size, full in zip(padded.shape, scores, strict=True))
    if not fits or bias.device != query.device:
        raise UsageError(
            f"attention: the bias or mask must broadcast to the scores, {list(scores)}, on {query.device}; "
            f"got {_describe(bias)}"
        )
    return padded


def _simplified(call: Call) -> Call:
    """With one dtype, and without the masks that hide nothing."""
    widest = torch.promote_types(call.query.dtype, torch.promote_types(call.key.dtype, call.value.dtype))
    dtype = autocast_dtype(widest, call.query.device)
    keys = call.key.shape[2]
    window = None if call.window is None or call.window >= keys else call.window
    hides_nothing = call.diagonal is not None and window is None and call.diagonal >= keys - 1
    return call._replace(
        query=call.query.to(dtype),
        key=call.key.to(dtype),
        value=call.value.to(dtype),
        bias=None if call.bias is None else _with_four_axes(call.bias, call.query, call.key),
        sinks=None if call.sinks is None else call.sinks.to(wide_dtype(dtype)),
        diagonal=None if hides_nothing else call.diagonal,
        window=window,
    )
