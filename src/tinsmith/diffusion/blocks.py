"""What the blocks of image transformers share: RoPE, and modulation by the timestep.

diffusers writes a modulation as five passes over the activations. Here it is two, with the same maths.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith import ops
from tinsmith.nn.instances import can_bypass


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of [batch, length, heads, width], whose neighbouring channels are pairs."""
    return ops.rope(x.transpose(1, 2), cos, sin, interleaved=True).transpose(1, 2)


def complex_rope(x: Tensor, turns: Tensor) -> Tensor:
    """Likewise, by complex numbers of length 1."""
    return rope(x, *torch.view_as_real(turns).movedim(-1, 0).contiguous())


def modulated(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, with those two [batch, 1, width], for a LayerNorm that has no weights."""
    if scale.numel() == x.shape[-1] and scale.dtype == x.dtype and can_bypass(norm):
        return functional.layer_norm(x, x.shape[-1:], 1 + scale.flatten(), shift.flatten(), norm.eps)
    return torch.addcmul(shift, norm(x), 1 + scale)


def gated_sum(x: Tensor, gate: Tensor, update: Tensor) -> Any:
    """`x + gate * update`."""
    return torch.addcmul(x, gate, update) if gate.requires_grad else _FrozenGate.apply(x, gate, update)


class _FrozenGate(torch.autograd.Function):
    """It keeps the small gate out of a checkpoint's sight, which then stops before the matmul that made the update."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
        ctx.gate = gate
        return torch.addcmul(x, gate, update)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad * ctx.gate


class Stream(NamedTuple):
    """The text's or the image's half of a block."""

    x: Tensor  # [batch, length, width]
    modulation: Tensor  # [batch, 6 * width]: a shift, a scale and a gate for attention, and then for the MLP
    first_norm: nn.Module
    second_norm: nn.Module
    mlp: nn.Module


def two_streams(text: Stream, image: Stream, attend: Callable[..., Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """The text and the image after a block in which only attention joins them. `attend` has the image first."""
    of_text, of_image = (each.modulation.reshape(len(each.modulation), 1, -1).chunk(6, -1) for each in (text, image))
    image_update, text_update = attend(
        modulated(image.first_norm, image.x, *of_image[:2]), modulated(text.first_norm, text.x, *of_text[:2])
    )

    def finish(stream: Stream, update: Tensor, gate: Tensor, shift: Tensor, scale: Tensor, mlp_gate: Tensor) -> Any:
        x = gated_sum(stream.x, gate, update)
        return gated_sum(x, mlp_gate, stream.mlp(modulated(stream.second_norm, x, shift, scale)))

    return finish(text, text_update, *of_text[2:]), finish(image, image_update, *of_image[2:])


def is_plain(x: Tensor, *extras: object) -> bool:
    """Whether a block's call needs none of diffusers' special cases. In fp16 it clips its results."""
    return x.dtype != torch.float16 and not any(isinstance(each, Tensor) or each for each in extras)
