"""Runs peft's LoRA and LoKr layers as a `FrozenLinear`. They are known by their names, so peft is not imported.

The classes keep their names, parameters and files. A layer is inspected in every call, since an adapter may be added,
merged or switched off at any time. Whatever `FrozenLinear` does not cover takes peft's own forward.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tinsmith.backends import current_backend
from tinsmith.nn.expert_adapters import is_parameter_adapter, patch_expert_adapter
from tinsmith.nn.experts import is_on_kernels
from tinsmith.nn.frozen_linear import AdapterWeights, FrozenLinear
from tinsmith.nn.instances import can_bypass, override_methods
from tinsmith.nn.quantized import DequantizedConv1D, QuantizedLinear, is_conv1d
from tinsmith.nn.quantized_experts import quantized_stacks
from tinsmith.nn.recomputation import with_module_state
from tinsmith.ops.quantization.few_tokens import MOST_TOKENS, Layer, Lora, few_token_matmuls, has_few_tokens
from tinsmith.ops.rows import autocast_dtype

_LORA, _LOKR = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lokr.layer", "Linear")
_TRAINED_COPY = ("peft.utils.other", "ModulesToSaveWrapper")
_PATCH_LATER = "_tinsmith_patches_adapters"  # on a linear layer


def patch_adapter(layer: nn.Module) -> bool:
    """Patches a LoRA or LoKr layer and returns True. A linear layer is marked, so that a later adapter is patched."""
    if is_parameter_adapter(layer):
        return patch_expert_adapter(layer, layer.base_layer)
    if type(layer) is nn.Linear or is_conv1d(layer):
        vars(layer)[_PATCH_LATER] = True
    overrides = {_LORA: _lora_methods, _LOKR: _lokr_methods}.get(_kind(layer))
    if overrides is not None:
        override_methods(layer, overrides)
    return overrides is not None


def patch_quantized_adapters(model: nn.Module) -> None:
    """Makes the adapters that were added before their layers were quantized like those that are added afterwards."""
    for module in model.modules():
        if is_parameter_adapter(module):
            patch_adapter(module)
        elif isinstance(module._modules.get("base_layer"), QuantizedLinear):
            patch_adapter(module)
            for part in module.modules():
                if vars(part).get("fan_in_fan_out"):  # a Conv1D's weight is no longer transposed
                    vars(part)["fan_in_fan_out"] = False


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and is_parameter_adapter(parent):
        if child is not None and any(map(is_on_kernels, child.modules())):
            patch_expert_adapter(parent, child)
    elif name == "base_layer" and (isinstance(child, QuantizedLinear) or hasattr(child, _PATCH_LATER)):
        patch_adapter(parent)
    elif name == "original_module" and child is not None and _kind(parent) == _TRAINED_COPY:
        for layer in child.modules():
            if isinstance(layer, QuantizedLinear):  # peft is about to train a copy, and would find no weight in it
                layer.dequantize_()
            for stack in quantized_stacks(layer):
                stack.dequantize_()


# peft offers no way for a layer to learn that it is being wrapped. Other modules pass through this untouched.
register_module_module_registration_hook(_on_wrapping)


def as_frozen_linear(layer: Any, x: Tensor, *, decodes: bool = False) -> FrozenLinear | None:
    """What `layer(x)` computes at this moment, if that is a frozen matmul and at most one plain adapter.

    Where it `decodes`, there are no gradients: all weights count as frozen, and an adapter may have any dtype.
    """
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if type(x) is not Tensor or x.is_nested or x.numel() == 0 or not x.is_floating_point():
        return None
    base, adapter, scale = layer, None, 1.0
    if (kind := _kind(layer)) in (_LORA, _LOKR):
        if len(names := _active_adapters(layer)) != 1:
            return None
        base, scale = layer.base_layer, layer.scaling[names[0]]
        adapter = (_plain_lora if kind == _LORA else _plain_lokr)(layer, names[0])
        if adapter is None or not isinstance(scale, int | float):
            return None
    autocast = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    # Casting fp32 adapters to bf16 is what autocast does. In fp16 their gradients would need a loss scale.
    may_cast = decodes or autocast or dtype == torch.bfloat16
    if not all(each is None or (_is_local(each, x) and (may_cast or each.dtype == dtype)) for each in adapter or ()):
        return None
    if type(base) is QuantizedLinear:
        weight, layout = base.quantized, base.layout
    elif type(base) in (nn.Linear, DequantizedConv1D) or is_conv1d(base):
        weight, layout = base.weight, None
    else:
        return None
    frozen = all(
        each is None or (_is_local(each, x) and (decodes or not each.requires_grad)) for each in (weight, base.bias)
    )
    if not frozen or not can_bypass(base) or not (layout or autocast or weight.dtype == dtype):
        return None
    weight = weight.t() if is_conv1d(base) else weight
    return FrozenLinear(weight, layout, base.bias, adapter, scale, dtype, current_backend())


def decode_together(layers: Sequence[Any], x: Tensor) -> list[Tensor] | None:
    """`[layer(x) for layer in layers]` for the few tokens of decoding, in one launch and one more for their LoRA.

    None if that does not serve: with gradients, many tokens, hooks, other adapters, or plain weights on a GPU.
    """
    return None if torch.is_grad_enabled() or not all(map(can_bypass, layers)) else _decode(layers, x)


def _decode(layers: Sequence[Any], x: Tensor) -> list[Tensor] | None:
    if torch.compiler.is_compiling() or x.is_meta or x.is_nested or x.dim() == 0 or not has_few_tokens(x):
        return None
    parts = []
    for layer in layers:
        is_plain = type(layer._modules.get("base_layer", layer)) is not QuantizedLinear
        if (is_plain and not x.is_cpu) or _kind(layer) == _LOKR:
            return None
        if (linear := as_frozen_linear(layer, x, decodes=True)) is None:
            return None
        adapter: Any = linear.adapter
        lora = None if adapter is None else Lora(adapter.lora_a, adapter.lora_b, linear.scale)
        parts.append(Layer(linear.weight, linear.layout, linear.bias, lora))
    return few_token_matmuls(x.to(autocast_dtype(x.dtype, x.device)), parts, current_backend())


def as_linear_function(layer: Any, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """`layer` as a function of its present weights, if it makes no copy of its input, as dropout would."""
    if not can_bypass(layer):
        return None
    if type(layer) is nn.Linear:
        return functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
    return as_frozen_linear(layer, x)


def split_frozen(layer: Any, x: Tensor) -> tuple[nn.Module | None, list[Callable[[Tensor], Tensor]]]:
    """Writes `layer(x)` as a sum: a frozen module, if any, and functions that train and are safe to recompute.

    Only the latter need `x` in backward. Any layer can be one such function. A frozen base layer is split off where its
    matmul comes before its adapters, as in peft's forward, since recomputing them would then recompute it too.
    """
    if not _trains(layer):
        return layer, []
    if linear := as_linear_function(layer, x):
        return None, [linear]
    splits = _kind(layer) == _LORA and can_bypass(layer) and not layer.lora_variant and not _trains(layer.base_layer)
    if splits and (names := _active_adapters(layer)):
        branches = [functools.partial(_lora_branch, layer, name) for name in names]
        return layer.base_layer, [with_module_state(layer, branch) for branch in branches]
    return None, [with_module_state(layer, layer)]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _kind(layer: object) -> tuple[str, str]:
    return type(layer).__module__, type(layer).__name__


def _is_local(tensor: Tensor, x: Tensor) -> bool:
    """Neither sharded, nor quantized by another library, nor waiting on another device."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device == x.device


def _active_adapters(layer: Any) -> list[str]:
    names = [name for name in layer.active_adapters if name in layer.scaling]
    return [] if layer.disable_adapters or layer.merged else names


def _lora_branch(layer: Any, name: str, x: Tensor) -> Any:
    """What one adapter adds, as peft computes it."""
    lora_a, lora_b = layer.lora_A[name], layer.lora_B[name]
    x = layer._cast_input_dtype(x, lora_a.weight.dtype)
    return lora_b(lora_a(layer.lora_dropout[name](x))) * layer.scaling[name]


def _plain_lora(layer: Any, name: str) -> AdapterWeights | None:
    """The adapter's weights, unless it has dropout, a bias, a hook or a variant such as DoRA."""
    parts = layer._modules  # which is quicker than its attributes, and this runs in every call
    lora_a, lora_b, dropout = (parts[kind]._modules[name] for kind in ("lora_A", "lora_B", "lora_dropout"))
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)
    if drops or name in layer.lora_variant or not all(map(can_bypass, (lora_a, lora_b, dropout))):
        return None
    plain = all(type(part) is nn.Linear and part.bias is None for part in (lora_a, lora_b))
    return AdapterWeights(lora_a.weight, None, lora_b.weight) if plain else None


def _plain_lokr(layer: Any, name: str) -> AdapterWeights | None:
    drops = layer.training and (layer.rank_dropout[name] or layer.module_dropout[name])
    return None if drops else _lokr_weights(layer, name)


def _lokr_weights(layer: Any, name: str) -> AdapterWeights:
    lokr_w1 = layer.lokr_w1[name] if name in layer.lokr_w1 else layer.lokr_w1_a[name] @ layer.lokr_w1_b[name]
    if name in layer.lokr_w2:
        return AdapterWeights(None, lokr_w1, layer.lokr_w2[name])
    return AdapterWeights(layer.lokr_w2_b[name], lokr_w1, layer.lokr_w2_a[name])  # lokr_w2 = lokr_w2_a @ lokr_w2_b


def _lora_methods(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or x.shape[-1:] != (self.in_features,):
            return base.forward(self, x, *args, **kwargs)
        if not torch.is_grad_enabled() and x.numel() <= MOST_TOKENS * self.in_features:
            outputs = _decode([self], x)
            return outputs[0] if outputs else base.forward(self, x)
        linear = as_frozen_linear(self, x)
        return base.forward(self, x) if linear is None else linear(x)

    @functools.wraps(base.update_layer)
    def update_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        """PiSSA, OLoRA and their kin take the adapter's initial value out of the weight, and write back the rest."""
        layer = self.get_base_layer()
        with layer.requantizing() if isinstance(layer, QuantizedLinear) else contextlib.nullcontext():
            return base.update_layer(self, *args, **kwargs)

    return {"forward": forward, "update_layer": update_layer}


def _lokr_methods(base: Any) -> dict[str, Any]:
    lora_forward = _lora_methods(base)["forward"]

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return lora_forward(self, x, *args, **kwargs).to(x.dtype)

    def delta_activations(self: Any, name: str, x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        """For peft's forward, which would build the Kronecker product."""
        weights = _lokr_weights(self, name)
        weights = weights._replace(lora_b=weights.lora_b * self.scaling[name]).to(weights.lora_b.dtype)
        hidden = weights.hidden(self._cast_input_dtype(x, weights.lora_b.dtype))
        delta = weights.output(hidden).view(*x.shape[:-1], weights.out_features)
        if self.training and self.rank_dropout[name]:  # which, despite its name, drops outputs
            kept = (torch.rand(delta.shape[-1]) > self.rank_dropout[name]).float()
            rescales = getattr(self, "rank_dropout_scale", {}).get(name)
            delta = delta * (kept / kept.mean() if rescales else kept).to(delta)
        return delta

    return {"forward": forward, "_get_delta_activations": delta_activations}
