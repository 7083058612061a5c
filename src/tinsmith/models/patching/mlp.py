"""The gated MLP. Its GLU's output is made again in the backward pass, whatever the down projection is."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations

from tinsmith import ops
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.recognition import runs_like, unknown
from tinsmith.nn import projection
from tinsmith.nn.adapter_layers import as_projection
from tinsmith.nn.chunked_mlp import ChunkedMLP, chunk_tokens
from tinsmith.nn.instances import apply_change, has_change, is_unobserved
from tinsmith.nn.recomputation import is_recomputed, pinned, without_saving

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
    if has_change(module, _separate) or runs_like(module, "MLP", _SEPARATE_FAMILIES):
        change, activation = _separate, module.act_fn
    elif has_change(module, _joined) or runs_like(module, "MLP", _JOINED_FAMILIES):
        change, activation = _joined, module.activation_fn
    else:
        return unknown(module)
    if type(activation) not in _ACTIVATIONS:
        return f"its activation is {type(activation).__name__}, not SiLU or the tanh form of GELU"
    if _name_of(activation) is None:
        return "its activation has a hook"
    apply_change(module, change)
    return None


def _name_of(activation: Any) -> str | None:
    name = _ACTIVATIONS.get(type(activation))
    return name if name is not None and not (activation._forward_hooks or activation._forward_pre_hooks) else None


def _separate(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Any:
        if (activation := _name_of(self.act_fn)) is None:
            return base.forward(self, x)
        if chunked := _chunked((self.gate_proj, self.up_proj), self.down_proj, activation, x):
            return projection.run(chunked, x)
        return _project(self.down_proj, self.gate_proj(x), self.up_proj(x), activation)

    return {"forward": forward}


def _joined(base: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if (activation := _name_of(self.activation_fn)) is None:
            return base.forward(self, hidden_states)
        if chunked := _chunked((self.gate_up_proj,), self.down_proj, activation, hidden_states):
            return projection.run(chunked, hidden_states)
        gate, up = self.gate_up_proj(hidden_states).chunk(2, dim=-1)
        return _project(self.down_proj, gate, up, activation)

    return {"forward": forward}


def _chunked(widening: tuple[Any, ...], down: Any, activation: str, x: Tensor) -> ChunkedMLP | None:
    """For many tokens, where the wide activations would not be kept for the backward pass anyway."""
    width = getattr(down, "in_features", None)
    if torch.compiler.is_compiling() or not isinstance(width, int) or (torch.is_grad_enabled() and not is_recomputed()):
        return None
    if x.shape[:-1].numel() <= chunk_tokens(width, x.dtype):
        return None
    layers = [step for each in (*widening, down) if is_unobserved(each) and (step := as_projection(each, x))]
    return ChunkedMLP(tuple(layers[:-1]), layers[-1], activation) if len(layers) > len(widening) else None


def _project(down: Any, gate: Tensor, up: Tensor, activation: str) -> Any:
    """`down` is looked at in every call, since an adapter may be added, merged or switched off at any time."""
    glu = functools.partial(ops.glu, activation=activation)
    gated = glu(gate, up)
    if not torch.is_grad_enabled() or not _trains(down):
        return down(gated)  # only a weight's gradient needs the input
    if type(down) is nn.Linear and is_unobserved(down):
        if not torch.compiler.is_compiling() and is_recomputed():
            return down(gated)  # a checkpoint within a checkpoint would cost the host a fifth of its time
        linear = functools.partial(functional.linear, weight=down.weight, bias=down.bias)
        return without_saving(linear, gated, glu, gate, up, random=False)
    if is_unobserved(down) and (step := as_projection(down, gated)):
        return without_saving(functools.partial(projection.run, step), gated, glu, gate, up, random=False)
    if adapters := _plain_lora_adapters(down):
        # The frozen product stays outside, or the backward pass would repeat it to reach the adapters.
        output = total = down.base_layer(gated)
        for name in adapters:
            adapter = pinned(down, functools.partial(_lora, down, name))
            total = total + without_saving(adapter, gated, glu, gate, up, random=True)
        return total.to(output.dtype)
    return without_saving(pinned(down, down), gated, glu, gate, up, random=True)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _plain_lora_adapters(layer: Any) -> list[str]:
    """The active adapters of peft's LoRA layer, if each only adds a term to the output of a frozen layer."""
    is_lora = type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ == "Linear"
    if not is_lora or not is_unobserved(layer) or layer.disable_adapters or layer.merged or layer.lora_variant:
        return []
    return [] if _trains(layer.base_layer) else [name for name in layer.active_adapters if name in layer.lora_A]


def _lora(layer: Any, name: str, inputs: Tensor) -> Any:
    narrow, widen = layer.lora_A[name], layer.lora_B[name]
    inputs = layer._cast_input_dtype(inputs, narrow.weight.dtype)
    return widen(narrow(layer.lora_dropout[name](inputs))) * layer.scaling[name]
