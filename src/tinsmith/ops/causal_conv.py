"""A short depthwise convolution along the tokens."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native.dtypes import DTYPE_PAIRS
from tinsmith.ops.column_sum import column_sum
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.registration import register
from tinsmith.ops.rows import blocks, check_floats, empty_like, wide_dtype
from tinsmith.ops.segments import checked_segments, sample_numbers

# As in csrc/core/causal_conv.h and csrc/ops/causal_conv.cpp.
_MOST_TAPS = 4
_BAND = 64
_MOST_STATE = 64


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    segment_ids: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """Convolves each channel with its own taps, over the current token and those before it. Rounded once, from fp32.

    Args:
        x: `[batch, length, channels]`.
        weight: `[channels, taps]`. The last tap is on the current token. More than four take the portable path.
        bias: `[channels]`.
        activation: "silu", or None.
        segment_ids: Integers `[batch, length]`. A sample starts where they change, and sees nothing before it.
        state: For decoding: the inputs before `x`, as `[batch, channels, n]` with the newest last. It is moved on past
            `x`, in place. Such a call has no gradient, and no `segment_ids`.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.

    Raises:
        UsageError: The shapes, dtypes or devices do not fit, or the activation is unknown.
    """
    check_floats("causal_conv", x=x, weight=weight, **({} if bias is None else {"bias": bias}))
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise UsageError(f"causal_conv: x must be [batch, length, channels] and weight [channels, taps]; got {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"causal_conv: bias must be [{len(weight)}], one for each channel; got {tuple(bias.shape)}")
    if activation not in (None, "silu"):
        raise UsageError(f"causal_conv: activation must be 'silu' or None; got {activation!r}")
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        weight, bias = weight.to(wide_dtype(x.dtype)), None if bias is None else bias.to(wide_dtype(x.dtype))
    segments = checked_segments("causal_conv", segment_ids, x)
    if state is None:
        return _op(x, weight, bias, segments, activation == "silu", current_backend())
    _check_state(state, x, weight, bias, segments)
    advanced = state.contiguous()
    output = _convolve(x, weight, bias, None, advanced, activation == "silu", current_backend())
    if advanced is not state:
        state.copy_(advanced)
    return output


def _check_state(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Tensor | None) -> None:
    check_floats("causal_conv", x=x, state=state)
    is_shaped = state.dim() == 3 and state.shape[:2] == x.shape[::2] and state.shape[2] >= weight.shape[1] - 1
    if not is_shaped or state.dtype != x.dtype:
        wanted = f"{x.dtype} [{x.shape[0]}, {x.shape[2]}, {weight.shape[1] - 1} or more]"
        raise UsageError(f"causal_conv: state must be {wanted}; got {state.dtype} {tuple(state.shape)}")
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias))
    if trains or segments is not None:
        raise UsageError("causal_conv: a state is for decoding", "call it under torch.no_grad(), with no segment_ids")


def _select(kernel: Kernel, x: Tensor, weight: Tensor, state: Tensor | None, backend: str) -> Any:
    is_short = weight.shape[1] <= _MOST_TAPS and (state is None or state.shape[2] <= _MOST_STATE)
    return kernel.select((x.dtype, weight.dtype) if is_short else f"{weight.shape[1]} taps", x.device, backend)


def _readable(x: Tensor, weight: Tensor, bias: Tensor | None, segments: Tensor | None) -> list[Tensor | None]:
    others = [None if each is None else each.contiguous() for each in (weight, bias, segments)]
    return [x if x.stride(2) == 1 else x.contiguous(), *others]


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Any, state: Tensor | None, silu: bool, backend: str
) -> Tensor:
    kernel, output = _select(CAUSAL_CONV, x, weight, state, backend), empty_like(x)
    state = state if state is not None and state.numel() else None
    kernel(*_readable(x, weight, bias, segments), None, output, state, None, silu)
    return output


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Tensor | None, silu: bool, backend: str
) -> Tensor:
    return _convolve(x, weight, bias, segments, None, silu, backend)


def _backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    segments: Tensor | None,
    trains: bool,
    silu: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The gradient of x; and if either trains, those of the weight and of the bias, end to end."""
    kernel, grad_x = _select(CAUSAL_CONV_BACKWARD, x, weight, None, backend), empty_like(x)
    bands = 1 if kernel is _portable else len(x) * -(-x.shape[1] // _BAND)
    sums = x.new_empty(bands, weight.numel() + len(weight), dtype=wide_dtype(x.dtype)) if trains else None
    kernel(*_readable(x, weight, bias, segments), grad_output.contiguous(), grad_x, None, sums, silu)
    return grad_x, weight.new_empty(0) if sums is None else column_sum(sums, None, weight.dtype, backend)


def _fake_backward(grad_output: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, trains, *_ = rest
    return empty_like(x), weight.new_empty(weight.numel() + weight.shape[0] if trains else 0)


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, segments = ctx.saved_tensors
    trains = any(ctx.needs_input_grad[1:3])
    grad_x, others = _backward_op(grad_output, x, weight, bias, segments, trains, *ctx.options)
    if not trains:
        return (grad_x,)
    return grad_x, others[: weight.numel()].view(weight.shape), None if bias is None else others[weight.numel() :]


def _portable(
    xs: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    segments: Tensor | None,
    grads: Tensor | None,
    outputs: Tensor,
    state: Tensor | None,
    sums: Tensor | None,
    silu: bool,
) -> None:
    """With `grads`, this is the backward pass: `outputs` is the gradient of x, and a row of `sums` the others'."""
    (batch, length, channels), taps, wide = xs.shape, weights.shape[1], wide_dtype(xs.dtype)
    windows = [slice(tap, tap + length) for tap in range(taps)]  # of x, once taps - 1 tokens stand before it
    numbers = xs.new_zeros(batch, length, dtype=torch.int32) if segments is None else sample_numbers(segments)
    seen = [(functional.pad(numbers, (taps - 1, 0))[:, window] == numbers)[..., None] for window in windows]
    for part in blocks(channels, batch * length * taps):
        x, weight = xs[..., part].to(wide), weights[part].to(wide)
        before = x.new_zeros(batch, taps, len(weight)) if state is None else state[:, part].mT.to(wide)
        joined = torch.cat([before, x], 1)
        if state is not None:
            state[:, part] = joined[:, length:].mT
        padded = joined[:, before.shape[1] - taps + 1 :]
        inputs = torch.stack([padded[:, window].where(mask, 0) for window, mask in zip(windows, seen, strict=True)], -1)
        total = (inputs * weight).sum(-1) + (0 if bias is None else bias[part].to(wide))
        if grads is None:
            outputs[..., part] = functional.silu(total) if silu else total
            continue
        grad_total, grad_padded = grads[..., part].to(wide), torch.zeros_like(padded)
        if silu:
            grad_total = grad_total * total.sigmoid() * (1 + total * (-total).sigmoid())
        for window, mask, tap in zip(windows, seen, weight.t(), strict=True):
            grad_padded[:, window] += (grad_total * tap).where(mask, 0)
        outputs[..., part] = grad_padded[:, taps - 1 :]
        if sums is not None:
            sums[0, : weights.numel()].view(weights.shape)[part] = (inputs * grad_total[..., None]).sum((0, 1))
            sums[0, weights.numel() :][part] = grad_total.sum((0, 1))


def _cases(random: Random, dtypes: tuple[torch.dtype, ...], *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    # Two bands, with samples that start at their boundary and beside it; then fewer tokens than taps.
    for length, channels, taps in ((70, 37, 4), (2, 70, 3)):
        x, is_long = random(dtypes[0], 2, length, channels + 3)[..., 3:], length > _BAND
        starts = torch.tensor([[1, 20, 64], [62, 65, 69]], device="cpu")
        numbers = (torch.arange(length, device="cpu")[:, None] >= starts[:, None]).sum(2, dtype=torch.int32)
        bias, segments = (random(dtypes[1], channels), numbers.to(x.device)) if is_long else (None, None)
        grad_output = random(dtypes[0], *x.shape) if backward else None
        state = None if backward or is_long else random(dtypes[0], 2, channels, taps)
        sums = random(torch.float32, 2 * -(-length // _BAND), (taps + 1) * channels) if backward else None
        weight, output = random(dtypes[1], channels, taps), random(dtypes[0], *x.shape)
        yield x, weight, bias, segments, grad_output, output, state, sums, is_long


CAUSAL_CONV = Kernel("causal_conv", DTYPE_PAIRS, _portable, _cases)
CAUSAL_CONV_BACKWARD = Kernel("causal_conv_backward", DTYPE_PAIRS, _portable, functools.partial(_cases, backward=True))

_op = register("causal_conv", _forward, empty_like, _autograd)
_backward_op = register("causal_conv_backward", _backward, _fake_backward)
