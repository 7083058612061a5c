"""The global norm of the gradients, for clipping."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.routing import Route
from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.fused import command_buffers
from tinsmith.optim.shards import Split

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_PIECE = 65536  # kSquareSumPiece of csrc/core/square_sum_arguments.h
_OVERFLOW_SCALE = 2.0**-80  # brings the square of any finite float into range


class Gradients(NamedTuple):
    """Plain tensors on one device: this process's parts of gradients that are split alike."""

    tensors: Sequence[Tensor]
    route: Route
    split: Split


def global_norm(lists: Sequence[Gradients]) -> float:
    """The same in every process. It is NaN or infinite only if an element is."""

    def norm_at(scale: float) -> float:
        queued: dict[Split, list[Tensor]] = {}
        for tensors, route, split in lists:
            queued.setdefault(split, []).extend(square_sums(tensors, scale, route))
        return math.sqrt(sum(split.total(host_sum(parts)) for split, parts in queued.items())) / scale

    norm = norm_at(1.0)
    return norm_at(_OVERFLOW_SCALE) if math.isinf(norm) else norm


def host_sum(parts: Sequence[Tensor]) -> float:
    """MPS has no float64, so the last sum is the host's."""
    return sum(float(part.cpu().sum(dtype=torch.float64)) for part in parts)


def square_sums(tensors: Sequence[Tensor], scale: float, route: Route, slice_elements: int = 0) -> list[Tensor]:
    """Partial sums of (scale x)^2, in float32, on the tensors' device."""
    device = tensors[0].device
    if route is Route.PORTABLE:
        sums = [
            (read_range(tensor, start, stop).float() * scale).square().sum()
            for tensor in tensors
            for start, stop in chunks(tensor.numel())
        ]
        return [torch.stack(sums)] if sums else []
    parts = []
    for part in command_buffers(tensors, device):
        pieces = sum(-(-tensor.numel() // _PIECE) for tensor in tensors[part])
        parts.append(torch.empty(pieces, dtype=torch.float32, device=device))
        library.ops().square_sum.default(tensors[part], scale, parts[-1], route is Route.EMULATED, slice_elements)
    return parts
