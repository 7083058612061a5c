"""Rotary position embedding."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import DTYPE_PAIRS
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import blocks, check_floats, empty_heads, wide_dtype

Pair = tuple[Tensor, Tensor]


@overload
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor: ...
@overload
def rope(x: Pair, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Pair: ...
def rope(x: Tensor | Pair, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor | Pair:
    """Rotate the first r channels of `x` in pairs, in fp32 with one rounding, and pass the others through.

    Args:
        x: `[batch, heads, length, width]`; or a tuple of queries and keys, which are rotated in one launch.
        cos, sin: `[length, r/2]` or `[batch, length, r/2]`, best in fp32.
        interleaved: Channel 2i pairs with 2i + 1, instead of i with i + r/2.

    Returns:
        A tensor with the shape and dtype of `x`, and its order of axes in memory; or a tuple of two.

    Raises:
        UsageError: The tables do not fit `x`, the devices differ, or an input is not floating-point.
    """
    if isinstance(x, tuple) and len(x) == 2:
        return _rope_both(*x, cos, sin, bool(interleaved))
    check_floats("rope", x=x, cos=cos, sin=sin)
    _check_shapes(x, cos, sin)
    wide = wide_dtype(x.dtype)
    if cos.dtype != sin.dtype or cos.dtype not in (x.dtype, wide):
        cos, sin = cos.to(wide), sin.to(wide)
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return _rotated(x, cos, sin, interleaved).to(x.dtype)  # learned angles are left to autograd
    return _op(x, cos, sin, bool(interleaved), False, current_backend())


def _rope_both(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Pair:
    check_floats("rope", queries=queries, keys=keys, cos=cos, sin=sin)
    dtype = queries.dtype
    alike = keys.dtype == dtype and keys.requires_grad == queries.requires_grad and type(keys) is type(queries)
    plain_tables = cos.dtype == sin.dtype in (dtype, wide_dtype(dtype)) and not (cos.requires_grad or sin.requires_grad)
    if not (alike and plain_tables):
        return rope(queries, cos, sin, interleaved=interleaved), rope(keys, cos, sin, interleaved=interleaved)
    _check_shapes(queries, cos, sin)
    _check_shapes(keys, cos, sin)
    return _both_op(queries, keys, cos, sin, interleaved, False, current_backend())


def _check_shapes(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if x.dim() != 4:
        raise UsageError(f"rope: x must be [batch, heads, length, width]; got {tuple(x.shape)}")
    batch, _, length, width = x.shape
    shape = tuple(cos.shape)
    if shape != sin.shape or shape[:-1] not in ((length,), (1, length), (batch, length)):
        raise UsageError(
            f"rope: cos and sin must both be [{length}, r/2] or [{batch}, {length}, r/2] for x of {tuple(x.shape)}; "
            f"got {shape} and {tuple(sin.shape)}"
        )
    if 2 * shape[-1] > width:
        raise UsageError(
            f"rope: cos and sin have {shape[-1]} angles, but x has only {width} channels; give one angle for "
            "each pair (of tables that repeat themselves, as transformers' do, the first half)"
        )


def _forward(*arguments: Any) -> Any:
    """Takes one input or two, and returns as many."""
    *inputs, cos, sin, interleaved, inverse, backend = arguments
    kernel = ROPE.select((inputs[0].dtype, cos.dtype), cos.device, backend)
    outputs = [empty_heads(x, x.size(3)) for x in inputs]
    strides = cos.stride()
    if strides != sin.stride() or strides[-1] != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    if cos.size(-1) == 0:
        outputs = [output.copy_(x) for x, output in zip(inputs, outputs, strict=True)]
    else:
        kernel([x if x.stride(3) == 1 else x.contiguous() for x in inputs], cos, sin, outputs, interleaved, inverse)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _fake(*arguments: Any) -> Any:
    outputs = tuple(empty_heads(x, x.size(3)) for x in arguments[:-5])
    return outputs[0] if len(outputs) == 1 else outputs


def _portable(
    inputs: list[Tensor], cos: Tensor, sin: Tensor, outputs: list[Tensor], interleaved: bool, inverse: bool
) -> None:
    for x, output in zip(inputs, outputs, strict=True):
        batch, heads, length, width = x.shape
        for part in blocks(length, batch * heads * width):
            sines = -sin[..., part, :] if inverse else sin[..., part, :]
            output[:, :, part] = _rotated(x[:, :, part], cos[..., part, :], sines, interleaved)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    wide, pairs = wide_dtype(x.dtype), cos.shape[-1]
    x, cos, sin = x.to(wide), cos.unsqueeze(-3).to(wide), sin.unsqueeze(-3).to(wide)
    axis = -1 if interleaved else -2
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis).flatten(-2)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def _cases(random: Random, dtypes: tuple[torch.dtype, ...]) -> Iterator[tuple[Any, ...]]:
    for interleaved, (width, pairs) in itertools.product((False, True), ((40, 16), (29, 11))):
        x = random(dtypes[0], 2, 9, 5, width).transpose(1, 2)
        cos, sin = (random(dtypes[1], 2, 9, pairs) for _ in range(2))
        output = random(dtypes[0], *x.shape) if interleaved else random(dtypes[0], 2, 9, 5, width).transpose(1, 2)
        yield [x, x[:, 1:3]], cos, sin, [output, random(dtypes[0], 2, 2, 9, width)], interleaved, width == 40


def _autograd(ctx: Any, *grads: Tensor) -> Any:
    """The backward pass rotates by the opposite angles."""
    interleaved, inverse, backend = ctx.options
    return (_op if len(grads) == 1 else _both_op)(*grads, *ctx.saved_tensors, interleaved, not inverse, backend)


ROPE = Kernel("rope", DTYPE_PAIRS, _portable, _cases)

_REST = "Tensor cos, Tensor sin, bool interleaved, bool inverse, str backend"
_op: Callable[..., Tensor] = register("rope", _forward, _fake, _autograd, slice(1, 3), f"(Tensor x, {_REST}) -> Tensor")
_both_op: Callable[..., Pair] = register(
    "rope_both", _forward, _fake, _autograd, slice(2, 4), f"(Tensor queries, Tensor keys, {_REST}) -> (Tensor, Tensor)"
)
