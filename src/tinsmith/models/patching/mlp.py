"""The gated MLP, `down(act(gate(x)) * up(x))`. Its wide activations are most of what a layer keeps for backward.

There are two ways to keep less:

- Where none of them is kept anyway (under an activation checkpoint, or without gradients), many tokens go through
  frozen weights a chunk at a time, in `ChunkedMLP`.
- Elsewhere gate and up are kept, but not the GLU's output, which backward recomputes from them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from tinsmith import ops
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.recognition import runs_like, unknown
from tinsmith.nn.adapter_layers import as_frozen_linear, as_linear_function, split_frozen
from tinsmith.nn.checkpoint import is_under_checkpoint, recompute_input
from tinsmith.nn.chunked_mlp import ChunkedMLP, chunk_tokens
from tinsmith.nn.instances import can_bypass, has_overrides, override_methods

_SEPARATE_FAMILIES = [each for each in REFERENCES if each.mlp == "separate"]
_JOINED_FAMILIES = [each for each in REFERENCES if each.mlp == "joined"]
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def is_gated_mlp(module: nn.Module) -> bool:
    return any(name in module._modules or name in module._parameters for name in ("gate_proj", "gate_up_proj"))


def fuse_mlp(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if has_overrides(module, _separate_gate_up) or runs_like(module, "MLP", _SEPARATE_FAMILIES):
        overrides, activation = _separate_gate_up, module.act_fn
    elif has_overrides(module, _joined_gate_up) or runs_like(module, "MLP", _JOINED_FAMILIES):
        overrides, activation = _joined_gate_up, module.activation_fn
    else:
        return unknown(module)
    if type(activation) not in _ACTIVATIONS:
        return f"its activation is {type(activation).__name__}, not SiLU or the tanh form of GELU"
    if _name_of(activation) is None:
        return "its activation has a hook"
    override_methods(module, overrides)
    return None


def _name_of(activation: Any) -> str | None:
    """Its name in `ops.glu`, if that can replace it. Every call asks again, since a hook may come at any time."""
    name = _ACTIVATIONS.get(type(activation))
    return name if name is not None and not (activation._forward_hooks or activation._forward_pre_hooks) else None


def _separate_gate_up(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Any:
        if activation := _name_of(self.act_fn):
            return _mlp(x, [self.gate_proj, self.up_proj], self.down_proj, activation)
        return base.forward(self, x)

    return {"forward": forward}


def _joined_gate_up(base: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if activation := _name_of(self.activation_fn):
            return _mlp(hidden_states, [self.gate_up_proj], self.down_proj, activation)
        return base.forward(self, hidden_states)

    return {"forward": forward}


def _mlp(x: Tensor, gate_up: list[Any], down: Any, activation: str) -> Any:
    keeps_activations = torch.is_grad_enabled() and not is_under_checkpoint()
    if not keeps_activations and (chunked := _as_chunked(x, gate_up, down, activation)):
        return chunked(x)

    gate, up = [layer(x) for layer in gate_up] if len(gate_up) == 2 else gate_up[0](x).chunk(2, dim=-1)
    glu = functools.partial(ops.glu, activation=activation)
    gated = glu(gate, up)
    # Under a checkpoint `gated` is short-lived. A second one costs host time, and pays only if `down` makes copies.
    if not keeps_activations and (not torch.is_grad_enabled() or as_linear_function(down, gated)):
        return down(gated)
    # Only the gradient of a weight needs a layer's input. So what trains in `down` gets `gated` recomputed.
    frozen, trained = split_frozen(down, gated)
    terms = [] if frozen is None else [frozen(gated)]
    terms += [recompute_input(function, gated, glu, gate, up) for function in trained]
    return terms[0] if len(terms) == 1 else sum(terms[1:], terms[0]).to(terms[0].dtype)


def _as_chunked(x: Tensor, gate_up: list[Any], down: Any, activation: str) -> ChunkedMLP | None:
    """None unless `x` has more tokens than one chunk, and every layer is a `FrozenLinear`."""
    width = getattr(down, "in_features", None)
    if torch.compiler.is_compiling() or not isinstance(width, int):
        return None
    if x.shape[:-1].numel() <= chunk_tokens(width, x.dtype):
        return None
    layers = [linear for each in (*gate_up, down) if can_bypass(each) and (linear := as_frozen_linear(each, x))]
    return ChunkedMLP(layers[:-1], layers[-1], activation) if len(layers) == len(gate_up) + 1 else None
