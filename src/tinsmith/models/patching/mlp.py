"""The gated MLP, `down(act(gate(x)) * up(x))`. Its wide activations are most of what a layer keeps for backward.

There are two ways to keep less:

- Where none of them is kept anyway (under an activation checkpoint, or without gradients), many tokens go through
  frozen weights a chunk at a time, in `ChunkedMLP`.
- Elsewhere gate and up are kept, but not the GLU's output, which backward recomputes from them.
"""

import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise, linear_widths
from tinsmith.nn.adapter_layers import as_frozen_linear, as_linear_function, decode_together, split_frozen
from tinsmith.nn.checkpoint import is_under_checkpoint, recompute_input
from tinsmith.nn.chunked_mlp import ChunkedMLP, chunk_tokens
from tinsmith.nn.instances import can_bypass, overrides_of, runs_its_class_forward

KIND = "glu"
_ACTIVATIONS = ("silu", "gelu_tanh")


def is_candidate(module: nn.Module) -> bool:
    """It takes one input, and the widths of its linear layers are those of a gated MLP, whatever their names."""
    if not any(_layouts(module)):
        return False
    return _is_fused(module) or len(inspect.signature(type(module).forward).parameters) == 2


def fuse(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if _is_fused(module):
        return None
    others = tuple((name, type(child)) for name, child in module.named_children() if not linear_widths(child))
    is_replaced = not all(runs_its_class_forward(module.get_submodule(name)) for name, _ in others)
    if is_replaced or not _are_as_probed(module, others):
        return "its activation has a hook"
    variants = [_Fused(names, activation, others) for names in _layouts(module) for activation in _ACTIVATIONS]
    return probing.fuse_first(module, variants, _calls)


def _is_fused(module: nn.Module) -> bool:
    return any(isinstance(each, _Fused) for each in overrides_of(module))


def _layouts(module: nn.Module) -> Iterator[tuple[str, ...]]:
    """The names that could be those of gate, up and down; or of the first two joined, and down."""
    widths = {name: found for name, child in module.named_children() if (found := linear_widths(child))}
    for names in itertools.permutations(widths) if len(widths) in (2, 3) else ():
        *first, (inner, outer) = (widths[name] for name in names)
        if first in ([(outer, inner)] * 2, [(outer, 2 * inner)]):
            yield names


def _calls(copy: Any, noise: Noise) -> Iterator[probing.Call]:
    width = getattr(copy, next(_layouts(copy))[0]).in_features
    return (((noise(1, 3, width, scale=scale),), {}) for scale in probing.SCALES[1:])


def _are_as_probed(module: nn.Module, others: tuple[tuple[str, type], ...]) -> bool:
    """Of the modules that `ops.glu` replaces. Every call asks again, since a hook may come at any time."""
    for name, kind in others:
        child: Any = module._modules[name]
        if child._forward_hooks or child._forward_pre_hooks or type(child) is not kind:
            return False
    return True


@dataclass(frozen=True)
class _Fused:
    layers: tuple[str, ...]
    activation: str
    others: tuple[tuple[str, type], ...]

    def __call__(self, base: Any) -> dict[str, Any]:
        names, activation, others = self.layers, self.activation, self.others

        def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
            if not _are_as_probed(self, others):
                return base.forward(self, *args, **kwargs)
            (x,) = args or kwargs.values()
            *gate_up, down = [self._modules[name] for name in names]
            return _mlp(x, gate_up, down, activation)

        return {"forward": forward}


def _mlp(x: Tensor, gate_up: list[Any], down: Any, activation: str) -> Any:
    keeps_activations = torch.is_grad_enabled() and not is_under_checkpoint()
    if not keeps_activations and (chunked := _as_chunked(x, gate_up, down, activation)):
        return chunked(x)

    outputs = _outputs(gate_up, x)
    gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=-1)
    glu = functools.partial(ops.glu, activation=activation)
    gated = glu(gate, up)
    # Under a checkpoint `gated` is short-lived. A second one costs host time, and pays only if `down` makes copies.
    if not keeps_activations and (not torch.is_grad_enabled() or as_linear_function(down, gated)):
        return _outputs([down], gated)[0]
    # Only the gradient of a weight needs a layer's input. So what trains in `down` gets `gated` recomputed.
    frozen, trained = split_frozen(down, gated)
    terms = [] if frozen is None else [frozen(gated)]
    terms += [recompute_input(function, gated, glu, gate, up) for function in trained]
    return terms[0] if len(terms) == 1 else sum(terms[1:], terms[0]).to(terms[0].dtype)


def _outputs(layers: list[Any], x: Tensor) -> list[Tensor]:
    return decode_together(layers, x) or [layer(x) for layer in layers]


def _as_chunked(x: Tensor, gate_up: list[Any], down: Any, activation: str) -> ChunkedMLP | None:
    """None unless `x` has more tokens than one chunk, and every layer is a `FrozenLinear`."""
    width = getattr(down, "in_features", None)
    if torch.compiler.is_compiling() or not isinstance(width, int):
        return None
    if x.shape[:-1].numel() <= chunk_tokens(width, x.dtype):
        return None
    layers = [linear for each in (*gate_up, down) if can_bypass(each) and (linear := as_frozen_linear(each, x))]
    return ChunkedMLP(layers[:-1], layers[-1], activation) if len(layers) == len(gate_up) + 1 else None
