"""Allocates what the kernels need (csrc/core/gated_delta.h explains it), and hands them the call."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.gated_delta import portable
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.rows import empty_like, wide_dtype

SPAN = 512

_WIDTHS = (32, 128, 256)
_IN_CHUNKS = (torch.bfloat16, 128, "in chunks")
_CHUNK = 16
_TERMS = 8
_FORWARD_VECTORS = 3
_BACKWARD_VECTORS = 8
_SPARE_STATES = 3


def state_shape(k: Tensor, v: Tensor) -> tuple[int, ...]:
    return v.shape[0], v.shape[2], k.shape[3], v.shape[3]


def workspace_bytes(k: Tensor, v: Tensor, *, backward: bool) -> int:
    """What a call holds while it runs."""
    states = _SPARE_STATES * torch.Size(state_shape(k, v)).numel()
    return 4 * (_workspace_shape(k, v, backward, SPAN).numel() + backward * states)


def empty_results(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the final state, and the states between the spans."""
    boundaries = torch.sym_max(v.shape[1] - 1, 0) // SPAN
    return empty_like(v), g.new_empty(state_shape(k, v)), g.new_empty(boundaries, *state_shape(k, v))


def empty_gradients(_: Tensor, __: Tensor | None, *inputs: Any) -> list[Tensor]:
    """Those of q, k, v, g, beta and the state; the last is empty if there was none."""
    *others, state = inputs[:6]
    return [*map(empty_like, others), others[3].new_empty(0) if state is None else empty_like(state)]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    segments: Tensor | None,
    scale: float,
    eps: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    output, final_state, boundaries = empty_results(q, k, v, g)
    if not (k.numel() and v.numel()):
        return output.zero_(), final_state.zero_() if state is None else final_state.copy_(state), boundaries.zero_()
    kernel, workspace = _select(GATED_DELTA, k, v, backend)
    options = scale, eps, _goes_in_chunks(v)
    kernel(workspace, *_readable(q, k, v, g, beta, segments, state), boundaries, output, final_state, *options)
    _pause_if_long(v)
    return output, final_state, boundaries


def backward(
    grad_output: Tensor,
    grad_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    segments: Tensor | None,
    boundaries: Tensor,
    scale: float,
    eps: float | None,
    backend: str,
) -> list[Tensor]:
    *grads, grad_state = empty_gradients(grad_output, grad_final, q, k, v, g, beta, state)
    if not (k.numel() and v.numel()):
        grad_state = grad_state.zero_() if state is None or grad_final is None else grad_state.copy_(grad_final)
        return [*map(Tensor.zero_, grads), grad_state]
    kernel, workspace = _select(GATED_DELTA_BACKWARD, k, v, backend)
    states = g.new_empty(_SPARE_STATES, *state_shape(k, v))
    given = (boundaries.contiguous(), grad_output.contiguous(), None if grad_final is None else grad_final.contiguous())
    kernel(
        workspace, *_readable(q, k, v, g, beta, segments, state), *given, grads, states, scale, eps, _goes_in_chunks(v)
    )
    _pause_if_long(v)
    return [*grads, grad_state if state is None else grad_state.copy_(states[0])]


def _goes_in_chunks(v: Tensor) -> bool:
    """Chunks take several times the multiplications, which pays only on units that are made for bf16."""
    return v.is_cuda and v.shape[1] >= _CHUNK


def _variant(k: Tensor, v: Tensor) -> tuple[Any, ...]:
    variant = v.dtype, _padded_width(k, v)
    return _IN_CHUNKS if variant == _IN_CHUNKS[:2] and _goes_in_chunks(v) else variant


def _padded_width(k: Tensor, v: Tensor) -> int:
    widest = max(k.shape[3], v.shape[3])
    return next((width for width in _WIDTHS if width >= widest), widest)


def _workspace_shape(k: Tensor, v: Tensor, backward: bool, span: int) -> torch.Size:
    record = _TERMS + (_BACKWARD_VECTORS if backward else _FORWARD_VECTORS) * _padded_width(k, v)
    return torch.Size((v.shape[0], v.shape[2], min(v.shape[1], span), record))


def _select(kernel: Kernel, k: Tensor, v: Tensor, backend: str) -> tuple[Any, Tensor]:
    """The function, and its workspace. The portable path reads only the span from that."""
    is_old = v.is_cuda and _lacks_async_copies(v.device)
    function = kernel.select("a card before 8.0" if is_old else _variant(k, v), v.device, backend)
    shape = _workspace_shape(k, v, kernel is GATED_DELTA_BACKWARD, SPAN)
    is_portable = function in (portable.forward, portable.backward)
    return function, v.new_empty((*shape[:3], 0) if is_portable else shape, dtype=wide_dtype(v.dtype))


def _lacks_async_copies(device: torch.device) -> bool:
    return torch.cuda.get_device_properties(device).major < 8


def _readable(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> list[Any]:
    g, beta, segments, state = (None if each is None else each.contiguous() for each in others)
    return [[*(each if each.stride(3) == 1 else each.contiguous() for each in (q, k, v)), g, beta], segments, state]


def _pause_if_long(v: Tensor) -> None:
    if v.shape[0] * v.shape[1] > 4 * SPAN:
        end_command_buffer(v.device)


def _case(random: Random, variant: tuple[Any, ...], backward: bool, in_chunks: bool) -> tuple[list[Any], list[Tensor]]:
    """Two spans, of which the first has two tiles or chunks. A sample starts in each span.

    Unless they are for chunks, the heads end inside a stretch.
    """
    (dtype, width), span = variant[:2], 18 if in_chunks else 10
    key_heads, heads = (2, 4) if width == _WIDTHS[0] else (1, 1)
    length, (key_width, value_width) = span + 3, (width, width) if in_chunks else (width - 5, width - 3)
    q, k = random(dtype, 1, length, key_heads, 2, key_width).unbind(3)
    v = random(dtype, 1, length, heads, value_width)
    g, beta = (random(torch.float32, 1, length, heads).cpu().sigmoid().to(v.device) for _ in range(2))
    segments = torch.tensor([[0] * 4 + [1] * (span - 2) + [2]], dtype=torch.int32, device=v.device)
    workspace = random(torch.float32, *_workspace_shape(k, v, backward, span))
    initial, boundaries, *states = (random(torch.float32, *state_shape(k, v)) for _ in range(4))
    return [workspace, [q, k, v, -g, beta], segments, initial, boundaries], states


def _cases(random: Random, variant: tuple[Any, ...], *, backward: bool = False) -> Iterator[tuple[Any, ...]]:
    for in_chunks in (False, True) if variant == _IN_CHUNKS else (False,):  # heads may turn out not to suit chunks
        arguments, (last, spare) = _case(random, variant, backward, in_chunks)
        workspace, inputs = arguments[:2]
        arguments += [random(variant[0], *inputs[2].shape), last]
        if backward:
            arguments += [[random(each.dtype, *each.shape) for each in inputs], torch.stack([spare] * _SPARE_STATES)]
        yield *arguments, 0.5, 0.25, in_chunks
        if in_chunks:
            workspace.zero_()  # a CPU keeps other things in it


_VARIANTS = [*itertools.product(KERNEL_DTYPES, _WIDTHS), _IN_CHUNKS]
GATED_DELTA = Kernel("gated_delta", _VARIANTS, portable.forward, _cases)
GATED_DELTA_BACKWARD = Kernel(
    "gated_delta_backward",
    _VARIANTS,
    portable.backward,
    functools.partial(_cases, backward=True),
    entry="gated_delta_backward_kernel",
)
