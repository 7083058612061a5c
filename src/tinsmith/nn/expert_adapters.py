"""Runs peft's LoRA on experts as two more grouped matmuls. peft itself would add it to a copy of every expert.

peft wraps the experts' module once for each stack in `target_parameters`. Each wrapper here hands its factors down.
"""

from typing import Any

from torch import Tensor, nn

from tinsmith.nn.experts import ExpertAdapter, is_experts, is_on_kernels, stack_names
from tinsmith.nn.instances import override_methods


def is_parameter_adapter(layer: object) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def patch_expert_adapter(layer: nn.Module, wrapped: Any) -> bool:
    """Patches peft's wrapper of `wrapped` and returns True, if there are experts under both."""
    while is_parameter_adapter(wrapped):
        wrapped = wrapped.base_layer
    if patches := is_parameter_adapter(layer) and is_experts(wrapped):
        override_methods(layer, _adapter_methods)
    return patches


def adapted_experts(layer: Any) -> tuple[nn.Module, list[ExpertAdapter]] | None:
    """The experts in these wrappers, and their adapters that are not merged. None unless each wrapper is a stack's."""
    wrappers = []
    while is_parameter_adapter(layer):
        wrappers.append(layer)
        layer = layer.base_layer
    if not (wrappers and is_experts(layer) and all(each.parameter_name in stack_names(layer) for each in wrappers)):
        return None
    return layer, [adapter for each in wrappers for adapter in _factors_of(each)]


def _factors_of(layer: Any) -> list[ExpertAdapter]:
    """Views of a wrapper's active adapters that are not merged. peft keeps all experts' factors in two matrices."""
    count, found = layer.num_experts, []
    for name in layer.active_adapters:
        if name in layer.lora_A and name not in layer.merged_adapters:
            lora_a = layer.lora_A[name].weight.unflatten(0, (count, -1))
            lora_b = layer.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            found.append(ExpertAdapter(layer.parameter_name, lora_a, lora_b, layer.scaling[name]))
    return found


def _adapter_methods(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        experts = self.get_base_layer()
        is_usual = not (self.disable_adapters or self.merged or "adapter_names" in kwargs)
        if not (is_usual and is_on_kernels(experts) and self.parameter_name in stack_names(experts)):
            return base.forward(self, x, *args, **kwargs)
        kwargs["adapters"] = [*kwargs.get("adapters", ()), *_factors_of(self)]
        return self.base_layer(x, *args, **kwargs)

    return {"forward": forward}
