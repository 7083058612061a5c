"""The gated delta rule in plain torch ops, with the kernels' arguments.

A walk through the tokens would take several launches for each. So this takes a chunk of them at once: within one, the
errors e = v - a S^T k depend on each other through a triangular system, and all else is a matmul.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.segments import sample_starts

_CHUNK = 64
_FORGETTING = -1e30  # a g that clears the state; sums of it stay finite


class _Chunk(NamedTuple):
    """[batch, heads, tokens, ...], in fp32 or wider."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    into: Tensor  # the decay from the chunk's start to each token
    between: Tensor  # [to, from]; zero above the diagonal

    @property
    def out_of(self) -> Tensor:
        """The decay from each token to the chunk's end."""
        return self.between[..., -1, :, None]

    @property
    def overwrites(self) -> Tensor:
        """[to, from]: how much of an earlier token's update a key finds."""
        return (self.k @ self.k.mT * self.between).tril(-1)

    def errors(self, state: Tensor) -> Tensor:
        return _solve(self.overwrites * self.beta.mT, self.v - self.into * self.k @ state, upper=False)

    def state_after(self, state: Tensor, errors: Tensor) -> Tensor:
        return self.into[..., -1:, :] * state + (self.out_of * self.k).mT @ (self.beta * errors)


def _solve(system: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    """(I + system)^-1 right, for a strictly triangular system."""
    identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
    solved: Tensor = torch.linalg.solve_triangular(identity + system, right, upper=upper)
    return solved


def _unit_scale(x: Tensor, eps: float | None) -> Tensor | float:
    return 1.0 if eps is None else (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def _chunks(
    inputs: list[Tensor], segments: Tensor | None, span: slice, eps: float | None
) -> Iterator[tuple[slice, _Chunk]]:
    starts = None if segments is None else sample_starts(segments)[:, None]
    stop = min(span.stop, inputs[0].shape[1])
    for first in range(span.start, stop, _CHUNK):
        tokens = slice(first, min(first + _CHUNK, stop))
        q, k, v, g, beta = (each[:, tokens].transpose(1, 2).to(inputs[3].dtype) for each in inputs)
        q, k = ((x * _unit_scale(x, eps)).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        g = g.clamp(min=_FORGETTING)
        g = (g if starts is None else g.masked_fill(starts[..., tokens], _FORGETTING))[..., None]
        # Each pair's own sum: a difference of two long sums would lose the small decays after a large one.
        between = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
        yield tokens, _Chunk(q, k, v, beta[..., None], g.cumsum(-2).exp(), between)


def _spans(workspace: Tensor, length: int) -> list[slice]:
    return [slice(first, first + workspace.shape[2]) for first in range(0, length, workspace.shape[2])]


def forward(
    workspace: Tensor,
    inputs: list[Tensor],
    segments: Tensor | None,
    initial: Tensor | None,
    boundaries: Tensor,
    output: Tensor,
    final_state: Tensor,
    scale: float,
    eps: float | None,
    _in_chunks: bool,
) -> None:
    state = torch.zeros_like(final_state) if initial is None else initial
    with torch._C._DisableAutocast():
        for span, kept in zip(_spans(workspace, output.shape[1]), [*boundaries, final_state], strict=True):
            for tokens, chunk in _chunks(inputs, segments, span, eps):
                errors = chunk.errors(state)
                read = chunk.into * chunk.q @ state + (chunk.q @ chunk.k.mT * chunk.between) @ (chunk.beta * errors)
                output[:, tokens] = (scale * read).transpose(1, 2)
                state = chunk.state_after(state, errors)
            kept.copy_(state)


def backward(
    workspace: Tensor,
    inputs: list[Tensor],
    segments: Tensor | None,
    initial: Tensor | None,
    boundaries: Tensor,
    grad_output: Tensor,
    grad_final: Tensor | None,
    grads: list[Tensor],
    states: Tensor,
    scale: float,
    eps: float | None,
    _in_chunks: bool,
) -> None:
    zero = torch.zeros_like(states[0])
    grad_state, starts = zero if grad_final is None else grad_final, [zero if initial is None else initial, *boundaries]
    with torch._C._DisableAutocast():
        for span, state in reversed(list(zip(_spans(workspace, grad_output.shape[1]), starts, strict=True))):
            steps = []
            for tokens, chunk in _chunks(inputs, segments, span, eps):
                steps.append((tokens, chunk, state, errors := chunk.errors(state)))
                state = chunk.state_after(state, errors)
            for tokens, chunk, before, errors in reversed(steps):
                incoming = scale * grad_output[:, tokens].transpose(1, 2).to(zero.dtype)
                found, grad_state = _chunk_gradients(chunk, before, errors, incoming, grad_state)
                for index, (grad, each) in enumerate(zip(grads, found, strict=True)):
                    each = each.transpose(1, 2)
                    grad[:, tokens] = _through_norm(each, inputs[index][:, tokens], eps) if index < 2 else each
        states[0] = grad_state


def _chunk_gradients(
    chunk: _Chunk, state: Tensor, errors: Tensor, grad_output: Tensor, grad_after: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Those of the chunk's q, k, v, g and beta, and that of the state before it."""
    q, k, _, beta, into, between = chunk
    updates, earlier = beta * errors, between.tril(-1)
    direct = (q @ k.mT * between).mT @ grad_output + chunk.out_of * k @ grad_after
    grad_updates = _solve(chunk.overwrites.mT * beta.mT, direct, upper=True)
    grad_v = beta * grad_updates
    by_queries, by_keys = grad_output @ updates.mT * earlier, -grad_v @ updates.mT * earlier
    query_read = into * grad_output @ state.mT + by_queries @ k
    key_read = -into * grad_v @ state.mT + by_keys @ k
    key_written = chunk.out_of * updates @ grad_after.mT + by_queries.mT @ q + by_keys.mT @ k

    # As in csrc/core/gated_delta.h, but a sum for each sample: those after a cleared state would only add rounding.
    slopes = (q * query_read + k * (key_read - key_written)).sum(-1, keepdim=True)
    slopes[..., -1, 0] += (chunk.state_after(state, errors) * grad_after).sum((-1, -2))
    is_cleared = torch.cat([into[..., :1, :], between.diagonal(-1, -2, -1)[..., None]], -2) == 0
    samples = is_cleared.cumsum(-2, dtype=torch.int32)
    grad_g = ((samples == samples.mT).triu().to(slopes.dtype) @ slopes).masked_fill(is_cleared, 0)

    grad_overlap = (updates * grad_output).sum(-1, keepdim=True)
    grads = [query_read + grad_overlap * k, key_read + key_written + grad_overlap * q, grad_v, grad_g[..., 0]]
    grad_state = into[..., -1:, :] * grad_after + (into * q).mT @ grad_output - (into * k).mT @ grad_v
    return [*grads, (errors * grad_updates).sum(-1)], grad_state


def _through_norm(grad_units: Tensor, x: Tensor, eps: float | None) -> Tensor:
    """From the gradients of each head's normalised copy of q or k to that of the tensor itself."""
    grad_unit, x = torch.unflatten(grad_units, 2, (x.shape[2], -1)).sum(3), x.to(grad_units.dtype)
    if eps is None:
        return grad_unit
    unit = x * (factor := _unit_scale(x, eps))
    return factor * (grad_unit - unit * (unit * grad_unit).sum(-1, keepdim=True))
