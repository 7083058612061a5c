"""Guards on the gradients: their norm, clipping, and the warning about NaN and infinity."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tinsmith.errors import NonFiniteGradientWarning
from tinsmith.native import library
from tinsmith.native.routing import Route
from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.fused import command_buffers
from tinsmith.optim.shards import Split

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_PIECE = 65536  # kSquareSumPiece of csrc/core/square_sum.h
_OVERFLOW_SCALE = 2.0**-80  # brings the square of any finite float into range
_STEPS_BETWEEN_READS = 16


def global_norm(lists: Sequence[tuple[Sequence[Tensor], Route, Split]]) -> float:
    """The norm over lists of plain tensors, each on one device and split alike. It is the same in every process.

    It is NaN or infinite only if an element is.
    """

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


class NonFiniteFlag:
    """A word on one device that a step sets. Reading it waits for the device, so only the CPU's is read every step."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.word: Tensor = torch.zeros(1, dtype=torch.int32, device=device)
        self._steps = 0

    def after_step(self) -> None:
        if self.word.is_cpu or self._steps % _STEPS_BETWEEN_READS == 0:
            self.read()
        self._steps += 1

    def read(self) -> None:
        """Warn if the flag has been set since the last warning."""
        if self.word.item():
            self.word.zero_()
            warn_non_finite("those elements counted as zero")


def warn_non_finite(consequence: str) -> None:
    advice = "If this repeats, lower the learning rate or check the data."
    warnings.warn(f"A gradient held NaN or infinity; {consequence}. {advice}", NonFiniteGradientWarning, stacklevel=2)
