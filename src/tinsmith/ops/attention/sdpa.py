"""torch's `scaled_dot_product_attention` over Tinsmith's kernels, for models that are written by hand."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.ops.attention.call import Call
from tinsmith.ops.attention.delegation import torch_attention
from tinsmith.ops.attention.interface import attend, check_heads, default_scale, require
from tinsmith.ops.rows import autocast_dtype

_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in memory that is linear in the length.

    Args:
        query: `[..., heads, queries, width]`.
        key, value: `[..., key heads, keys, width]`.
        attn_mask: Broadcasts to `[..., heads, queries, keys]`. Added to the scores; or boolean, where False hides.
        dropout_p, scale: As in `attention`.
        is_causal: As in torch, and unlike in `attention`, it aligns the first query with the first key.
        enable_gqa: Let each key head serve `heads / key heads` heads.

    Returns:
        `[..., heads, queries, width of value]`.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit, or `dropout_p` is out of range.
    """
    transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    if transformed or query.is_nested or key.is_nested or type(query).__name__ not in _PLAIN_TENSORS:
        # Nested and distributed tensors, and torch.func, bring their own attention.
        return torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    require(min(query.dim(), key.dim(), value.dim()) >= 2, "query, key and value must be [..., length, width]")
    diagonal = 0 if is_causal else None
    if type(attn_mask).__name__ == "CausalBias":  # importing that class would load the compiler
        lower_right = getattr(attn_mask, "variant").name == "LOWER_RIGHT"  # noqa: B009
        diagonal, attn_mask = key.shape[-2] - query.shape[-2] if lower_right else 0, None

    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in (query, key, value))
    batch = _batch_shape(query, key, value)
    heads, key_heads = _head_counts(query, key, value, grouped=enable_gqa)
    query = _flat(_with_heads(query, heads), batch)
    key, value = _flat(_with_heads(key, key_heads), batch), _flat(_with_heads(value, key_heads), batch)
    check_heads(query, key, value)

    key_mask = None
    if attn_mask is not None:
        boolean = attn_mask.dtype == torch.bool
        require(boolean or attn_mask.is_floating_point(), "attn_mask must be boolean or floating-point")
        if attn_mask.dtype == torch.float32:  # as torch does: float32's least becomes -inf
            attn_mask = attn_mask.to(autocast_dtype(torch.float32, query.device))
        if len(batch) > 1 and attn_mask.dim() > 3:
            attn_mask = _flat(attn_mask, batch)
        if boolean and _hides_keys_only(attn_mask, key):
            key_mask, attn_mask = attn_mask.reshape(-1, key.shape[2]).expand(key.shape[0], -1), None
    scale = default_scale(query) if scale is None else float(scale)
    output = attend(
        Call(query, key, value, attn_mask, key_mask=key_mask, scale=scale, diagonal=diagonal, dropout=dropout_p)
    )
    return output if rank == 4 else output.reshape((*batch, *output.shape[1:])[-rank:])


def _batch_shape(*tensors: Tensor) -> tuple[int, ...]:
    shapes = [tensor.shape[:-3] for tensor in tensors]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError as error:
        raise UsageError(f"attention: the batch axes of query, key and value must broadcast; got {shapes}") from error


def _head_counts(query: Tensor, key: Tensor, value: Tensor, *, grouped: bool) -> tuple[int, int]:
    counts = heads, of_key, of_value = query.shape[-3], key.shape[-3], value.shape[-3]
    if grouped:
        return heads, of_key if of_key == of_value else math.lcm(of_key, of_value)
    if any(count != 1 and count != max(counts) for count in counts):
        raise UsageError(f"attention: query, key and value have {counts} heads; pass enable_gqa=True to group them")
    return max(counts), max(of_key, of_value)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[-3]
    if own == heads:
        return tensor
    return tensor.unsqueeze(-3).expand(*tensor.shape[:-2], heads // own, -1, -1).flatten(-4, -3)


def _flat(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == batch:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)


def _hides_keys_only(mask: Tensor, key: Tensor) -> bool:
    if not 1 <= mask.dim() <= 4 or mask.device != key.device or key.shape[2] == 0:
        return False
    batch, heads, queries, keys = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    return heads == 1 and queries == 1 and keys == key.shape[2] and (batch == 1 or batch == key.shape[0])


class Replacement:
    """What `replace_sdpa` returns. `remove()`, or the end of a `with` block, undoes it."""

    def remove(self) -> None:
        if self in _active:
            _active.remove(self)
            if not _active and torch.nn.functional.scaled_dot_product_attention is scaled_dot_product_attention:
                torch.nn.functional.scaled_dot_product_attention = _replaced

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_active: set[Replacement] = set()
_replaced: Any = torch_attention


def replace_sdpa() -> Replacement:
    """Make `torch.nn.functional.scaled_dot_product_attention` Tinsmith's, in the whole process.

    A module that has already imported the function by name keeps torch's.

    Returns:
        A handle, with `remove()`, that is also a context manager. torch's is back once every handle has been removed.
    """
    global _replaced
    if torch.nn.functional.scaled_dot_product_attention is not scaled_dot_product_attention:
        _replaced = torch.nn.functional.scaled_dot_product_attention
        torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention
    handle = Replacement()
    _active.add(handle)
    return handle
