"""Gives peft's LoRA and LoKr layers a leaner forward pass. They are known by their names, so peft is not imported.

The classes keep their names, parameters and files. Whatever the lean pass does not cover takes peft's own.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tinsmith.backends import current_backend
from tinsmith.nn import projection
from tinsmith.nn.factors import Factors
from tinsmith.nn.instances import apply_change, is_unobserved
from tinsmith.nn.projection import Projection
from tinsmith.nn.quantized import QuantizedLinear, UnpackedConv1D, is_conv1d

_LORA, _LOKR = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lokr.layer", "Linear")
_TRAINED_COPY = ("peft.utils.other", "ModulesToSaveWrapper")
_MOST_DECODED_TOKENS = 16
_INVITED = "_tinsmith_lean_adapters"


def make_lean(layer: nn.Module) -> bool:
    """Whether this is one of the two layers of peft's."""
    change = {_LORA: _lora, _LOKR: _lokr}.get(_kind(layer))
    if change is not None:
        apply_change(layer, change)
    return change is not None


def follow_packing(model: nn.Module) -> None:
    """Makes the adapters that were there before their layers were packed like those that come afterwards."""
    for module in model.modules():
        if isinstance(module._modules.get("base_layer"), QuantizedLinear):
            make_lean(module)
            for part in module.modules():
                if vars(part).get("fan_in_fan_out"):  # a Conv1D's weight is no longer transposed
                    vars(part)["fan_in_fan_out"] = False


def invite(layer: nn.Module) -> None:
    """If this is a linear layer, an adapter that it gets later is made lean, as that of a packed layer is."""
    if type(layer) is nn.Linear or is_conv1d(layer):
        vars(layer)[_INVITED] = True


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and (isinstance(child, QuantizedLinear) or hasattr(child, _INVITED)):
        make_lean(parent)
    elif name == "original_module" and child is not None and _kind(parent) == _TRAINED_COPY:
        for layer in child.modules():
            if isinstance(layer, QuantizedLinear):  # peft is about to train a copy, and would find no weight in it
                layer.unpack()


# peft offers no way for a layer to learn that it is being wrapped. Other modules pass through this untouched.
register_module_module_registration_hook(_on_wrapping)


def as_projection(layer: Any, x: Tensor) -> Projection | None:
    """What `layer(x)` computes at this moment, if that is a frozen product and at most one plain adapter."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if type(x) is not Tensor or x.is_nested or x.numel() == 0 or not x.is_floating_point():
        return None
    base, factors, scale = layer, None, 1.0
    if _kind(layer) in (_LORA, _LOKR):
        if (name := _sole_adapter(layer)) is None:
            return None
        base, scale = layer.base_layer, layer.scaling[name]
        factors = _lora_factors(layer, name) if _kind(layer) == _LORA else _steady_lokr_factors(layer, name)
        if factors is None or not isinstance(scale, int | float):
            return None
    autocast = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    # Narrowing fp32 adapters to bf16 is what autocast does. In fp16 their gradients would need a loss scale.
    suits = autocast or dtype == torch.bfloat16
    if not all(each is None or (_is_local(each, x) and (suits or each.dtype == dtype)) for each in factors or ()):
        return None
    if type(base) is QuantizedLinear:
        weight, packing = base.packed, base.packing
    elif type(base) in (nn.Linear, UnpackedConv1D) or is_conv1d(base):
        weight, packing = base.weight, None
    else:
        return None
    frozen = all(each is None or (_is_local(each, x) and not each.requires_grad) for each in (weight, base.bias))
    if not frozen or not is_unobserved(base) or not (packing or autocast or weight.dtype == dtype):
        return None
    weight = weight.t() if is_conv1d(base) else weight
    return Projection(weight, packing, base.bias, factors, scale, dtype, current_backend())


def _kind(layer: object) -> tuple[str, str]:
    return type(layer).__module__, type(layer).__name__


def _is_local(tensor: Tensor, x: Tensor) -> bool:
    """Neither sharded, nor packed by another library, nor waiting on another device."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device == x.device


def _sole_adapter(layer: Any) -> str | None:
    names = [name for name in layer.active_adapters if name in layer.scaling]
    return names[0] if len(names) == 1 and not layer.disable_adapters and not layer.merged else None


def _lora_factors(layer: Any, name: str) -> Factors | None:
    narrow, widen, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)
    if drops or name in layer.lora_variant or not all(map(is_unobserved, (narrow, widen, dropout))):
        return None
    plain = all(type(part) is nn.Linear and part.bias is None for part in (narrow, widen))
    return Factors(narrow.weight, None, widen.weight) if plain else None


def _steady_lokr_factors(layer: Any, name: str) -> Factors | None:
    drops = layer.training and (layer.rank_dropout[name] or layer.module_dropout[name])
    return None if drops else _lokr_factors(layer, name)


def _lokr_factors(layer: Any, name: str) -> Factors:
    mix = layer.lokr_w1[name] if name in layer.lokr_w1 else layer.lokr_w1_a[name] @ layer.lokr_w1_b[name]
    if name in layer.lokr_w2:
        return Factors(None, mix, layer.lokr_w2[name])
    return Factors(layer.lokr_w2_b[name], mix, layer.lokr_w2_a[name])


def _lora(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A packed layer has a kernel of its own for the few tokens of decoding.
        decodes = not torch.is_grad_enabled() and x.numel() <= _MOST_DECODED_TOKENS * self.in_features
        step = None if args or kwargs or decodes else as_projection(self, x)
        if step is None or x.shape[-1:] != (self.in_features,):
            return base.forward(self, x, *args, **kwargs)
        return projection.run(step, x)

    @functools.wraps(base.update_layer)
    def update_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        """PiSSA, OLoRA and their kin take the adapter's start out of the weight, and write back the rest."""
        layer = self.get_base_layer()
        with layer.staying_packed() if isinstance(layer, QuantizedLinear) else contextlib.nullcontext():
            return base.update_layer(self, *args, **kwargs)

    return {"forward": forward, "update_layer": update_layer}


def _lokr(base: Any) -> dict[str, Any]:
    lean_forward = _lora(base)["forward"]

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return lean_forward(self, x, *args, **kwargs).to(x.dtype)

    def term(self: Any, name: str, x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        factors = _lokr_factors(self, name)
        dtype = factors.last.dtype
        result = factors.scaled(self.scaling[name], dtype).term(self._cast_input_dtype(x, dtype))
        if self.training and self.rank_dropout[name]:  # which, despite its name, drops outputs
            kept = (torch.rand(result.shape[-1]) > self.rank_dropout[name]).float()
            scales = getattr(self, "rank_dropout_scale", {}).get(name)
            result = result * (kept / kept.mean() if scales else kept).to(result)
        return result

    return {"forward": forward, "_get_delta_activations": term}
