"""RoPE. An attention module calls a function of its source file for that, so it gets its own copy of those globals."""

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.recognition import code_of, runs_like, unknown
from tinsmith.nn.instances import apply_change, has_change

_WITH_ROPE = [each for each in REFERENCES if each.rope]
_FUNCTION = "apply_rotary_pos_emb"
_PROBE_SHAPE = (2, 3, 5, 8)


def uses_rope(module: nn.Module) -> bool:
    code = code_of(type(module).forward)
    return code is not None and any(name.startswith("apply_") and "rotary" in name for name in code.co_names)


def fuse_rope(attention: nn.Module, tables: nn.Module | None) -> str | None:
    """`tables` is the module that makes the cosines and sines. Returns why not, if `attention` is left as it was."""
    if has_change(attention, _rotating):
        return None
    if not runs_like(attention, "Attention", _WITH_ROPE):
        return unknown(attention)
    # Those of the families give each angle twice, for the two channels of its pair.
    if tables is None or not runs_like(tables, "RotaryEmbedding", _WITH_ROPE) or tables._forward_hooks:
        return "its angles come from a module that is not known"
    if not _rotates_halves(inspect.unwrap(type(attention).forward).__globals__[_FUNCTION]):
        return "it pairs or turns the channels in another way"
    apply_change(attention, _rotating)
    return None


def has_rounded_frequencies(module: nn.Module) -> bool:
    buffers = module.named_buffers(recurse=False)
    return any(name.endswith("inv_freq") and buffer.element_size() < 4 for name, buffer in buffers)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    pairs = cos.shape[-1] // 2
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    return ops.rope((query, key), cos, sin)


def _rotates_halves(function: Any) -> bool:
    """By trial rather than by its code, since the `kernels` package turns this function into a module."""
    x = torch.arange(torch.Size(_PROBE_SHAPE).numel(), dtype=torch.float32, device="cpu").sin().view(_PROBE_SHAPE)
    width = x.shape[-1]
    for pairs in (width // 2, width // 4):
        angles = 3 * x[:, 0, :, :pairs].repeat(1, 1, 2)
        first, second, rest = x.split((pairs, pairs, width - 2 * pairs), -1)
        turned = torch.cat((first, second), -1) * angles.cos()[:, None]
        expected = torch.cat((turned + torch.cat((-second, first), -1) * angles.sin()[:, None], rest), -1)
        try:
            query, key = function(x, -x, angles.cos(), angles.sin())
        except RuntimeError:
            return 2 * pairs < width  # it cannot rotate a part of a head, so the model never asks it to
        if not all(each.shape == x.shape and torch.allclose(each, expected, atol=1e-5) for each in (query, -key)):
            return False
    return True


def _rotating(base: Any) -> dict[str, Any]:
    return {"forward": _rebound(base.forward)}


def _rebound(function: Any) -> FunctionType:
    """A copy of the function, and of its decorators, in which the name of the rotation means ours."""
    inner = getattr(function, "__wrapped__", None)
    scope, closure = function.__globals__, function.__closure__
    if inner is None:
        # Given the name of a module, torch.compile would read the globals from there.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | {_FUNCTION: _rotate}
    else:
        replacement = _rebound(inner)
        closure = tuple(CellType(replacement) if cell.cell_contents is inner else cell for cell in closure)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    if inner is None:
        del vars(copy)["__wrapped__"]
    else:
        vars(copy)["__wrapped__"] = replacement
    return copy
