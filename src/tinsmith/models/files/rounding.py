"""Narrowing a changed weight to the dtype that it is stored in."""

import torch
from torch import Tensor

from tinsmith.ops.rows import blocks
from tinsmith.optim.rounding import narrow, noise_counter, sample_noise

_TEMPORARIES = 16  # for each value, so that all of them together take the memory of one block


def rounded(total: Tensor, before: torch.dtype, dtype: torch.dtype) -> Tensor:
    """A weight that was bf16 is the nearest bf16 to itself plus a small change, so nearest rounding would drop those.

    Stochastic rounding keeps them on average. Its noise is a hash of the element's index, so a result repeats.
    """
    if not (before == dtype == torch.bfloat16 and total.dtype == torch.float32):
        return total.to(dtype)
    result = total.new_empty(total.shape, dtype=dtype)
    values, narrowed = total.reshape(-1), result.view(-1)
    for part in blocks(len(values), _TEMPORARIES):
        counter = torch.tensor(noise_counter(0, 0, 0, part.start), dtype=torch.int32, device=total.device)
        narrowed[part] = narrow(values[part], dtype, sample_noise(counter, values[part]).weight)
    return result


def is_finite(tensor: Tensor) -> bool:
    """Without a temporary of the tensor's size."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())
