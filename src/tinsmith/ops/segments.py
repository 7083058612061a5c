"""Private: `segment_ids`, as the ops that run along the tokens take them."""

import torch
from torch import Tensor

from tinsmith.errors import UsageError


def checked_segments(op: str, segment_ids: Tensor | None, like: Tensor) -> Tensor | None:
    """As contiguous int32. `like` is [batch, length, ...]."""
    if segment_ids is None:
        return None
    is_integral = isinstance(segment_ids, Tensor) and not (segment_ids.is_floating_point() or segment_ids.is_complex())
    if not is_integral or segment_ids.shape != like.shape[:2] or segment_ids.device != like.device:
        got = type(segment_ids).__name__
        if isinstance(segment_ids, Tensor):
            got = f"{segment_ids.dtype} {tuple(segment_ids.shape)} on {segment_ids.device}"
        raise UsageError(f"{op}: segment_ids must be integers of {tuple(like.shape[:2])} on {like.device}; got {got}")
    if segment_ids.dtype == torch.int64:  # ids that differ only in their high bits must still differ
        return sample_numbers(segment_ids)
    return segment_ids.to(torch.int32).contiguous()


def sample_starts(segments: Tensor) -> Tensor:
    """Whether each token of [batch, length] follows one of another sample."""
    return segments != torch.cat([segments[:, :1], segments[:, :-1]], 1)


def sample_numbers(segments: Tensor) -> Tensor:
    """Counts the samples of each row, so that an id that comes back after another is a new sample."""
    return sample_starts(segments).cumsum(1, dtype=torch.int32).contiguous()
