"""RoPE. No module applies it: an attention's `forward` calls `apply_rotary_pos_emb`, a function of its source file.

So a patched attention runs its own `forward` with that one global name bound to `ops.rope`; see `with_globals`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.recognition import code_of, runs_like, unknown
from tinsmith.nn.instances import has_overrides, override_methods, with_globals

_WITH_ROPE = [each for each in REFERENCES if each.rope]
_FUNCTION = "apply_rotary_pos_emb"
_PROBE_SHAPE = (2, 3, 5, 8)  # batch, heads, length, head width


def uses_rope(module: nn.Module) -> bool:
    code = code_of(type(module).forward)
    return code is not None and any(name.startswith("apply_") and "rotary" in name for name in code.co_names)


def fuse_rope(attention: nn.Module, rotary_emb: nn.Module | None) -> str | None:
    """`rotary_emb` makes the cosines and sines. Returns why not, if `attention` is left as it was."""
    if has_overrides(attention, _fused_rope):
        return None
    if not runs_like(attention, "Attention", _WITH_ROPE):
        return unknown(attention)
    if rotary_emb is None or not runs_like(rotary_emb, "RotaryEmbedding", _WITH_ROPE) or rotary_emb._forward_hooks:
        return "its angles come from a module that is not known"
    if not _rotates_halves(inspect.unwrap(type(attention).forward).__globals__[_FUNCTION]):
        return "it pairs or turns the channels in another way"
    override_methods(attention, _fused_rope)
    return None


def has_rounded_frequencies(module: nn.Module) -> bool:
    buffers = module.named_buffers(recurse=False)
    return any(name.endswith("inv_freq") and buffer.element_size() < 4 for name, buffer in buffers)


def _fused_rope(base: Any) -> dict[str, Any]:
    return {"forward": with_globals(base.forward, {_FUNCTION: _apply_rope})}


def _apply_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' tables hold each angle twice, once for each channel of its pair. `ops.rope` takes it once."""
    pairs = cos.shape[-1] // 2
    return ops.rope((query, key), cos[..., :pairs], sin[..., :pairs])


def _rotates_halves(function: Any) -> bool:
    """Whether the model's function pairs channel i with channel i + pairs, on a whole head and on half of one.

    It is run and not read, since the `kernels` package turns it into a module.
    """
    x = torch.arange(torch.Size(_PROBE_SHAPE).numel(), dtype=torch.float32, device="cpu").sin().view(_PROBE_SHAPE)
    width = x.shape[-1]
    for pairs in (width // 2, width // 4):
        angles = 3 * x[:, 0, :, :pairs]
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        first, second, rest = x.split((pairs, pairs, width - 2 * pairs), -1)
        expected = torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)
        try:
            query, key = function(x, -x, angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2))
        except RuntimeError:
            return 2 * pairs < width  # it cannot rotate a part of a head, so the model never asks it to
        if not all(each.shape == x.shape and torch.allclose(each, expected, atol=1e-5) for each in (query, -key)):
            return False
    return True
