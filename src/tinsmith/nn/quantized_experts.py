"""Experts whose frozen weights are quantized to int8 or NF4.

A stack is quantized as one `[experts * out, in]` matrix, in the format of a linear layer's. Its module keeps its class
name. The bytes are a buffer, and the attribute is a `WeightView` of them. An empty parameter stays under the stack's
name: peft finds what it may adapt among the parameters, and casts of the model show in it.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.errors import UsageError
from tinsmith.nn.experts import BYTES, LAYOUT, STACK_NAMES, OnKernels, is_experts, is_on_kernels, stack_names
from tinsmith.nn.instances import override_methods
from tinsmith.nn.quantized import WeightView, aligned_bytes, mark_dequantized
from tinsmith.ops.quantization import SCHEMES, QuantizedLayout, dequantize_weight
from tinsmith.ops.quantization.weights import quantize_pieces


@dataclass(frozen=True)
class Stack:
    """One projection of all of a layer's experts. Once it is quantized, it answers as a `QuantizedLinear` does."""

    experts: Any
    name: str

    @property
    def layout(self) -> QuantizedLayout | None:
        return vars(self.experts).get(self.name + LAYOUT)  # type: ignore[no-any-return]

    @property
    def quantized(self) -> Tensor:
        return self.experts._buffers[self.name + BYTES]  # type: ignore[no-any-return]

    @property
    def scheme(self) -> str:
        return "none" if self.layout is None else self.layout.scheme

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.experts._parameters[self.name].dtype  # type: ignore[no-any-return]

    @property
    def weight(self) -> Tensor:
        """As the model has it: `[experts, out, in]`, or transposed."""
        if (layout := self.layout) is None:
            return self.experts._parameters[self.name]  # type: ignore[no-any-return]
        sizes = (layout.rows // self.experts.num_experts, layout.columns)
        return WeightView(self, (self.experts.num_experts, *(sizes[::-1] if self.experts.is_transposed else sizes)))

    def turned(self, matrices: Tensor) -> Tensor:
        """From the model's layout to `[..., out, in]`, or back."""
        return matrices.mT if self.experts.is_transposed else matrices

    def layout_for(self, scheme: str) -> QuantizedLayout:
        count, first, second = self.weight.shape
        rows, columns = (second, first) if self.experts.is_transposed else (first, second)
        return QuantizedLayout(SCHEMES[scheme], count * rows, columns)

    def layout_of(self, quantized: Tensor) -> QuantizedLayout:
        """Reads the header of those bytes, and checks that they are for this stack."""
        layout = QuantizedLayout.of(quantized)
        if layout != (wanted := self.layout_for(layout.scheme)):
            raise UsageError(f"the quantized experts have the shape {layout[1:]}, and the layer needs {wanted[1:]}")
        return layout

    def quantize(self, matrices: Iterable[Tensor], scheme: str, device: torch.device) -> Tensor:
        """The bytes for these experts' matrices, which are laid out as the model's, and are taken one at a time."""
        return quantize_pieces((self.turned(each.to(device)) for each in matrices), self.layout_for(scheme), device)

    def adopt(self, quantized: Tensor, scheme: str | None = None) -> None:
        """Takes these bytes as its weight, and freezes its bias. Without a `scheme`, their header is checked."""
        layout = self.layout_for(scheme) if scheme else self.layout_of(quantized)
        if not is_on_kernels(self.experts):
            override_methods(self.experts, OnKernels())
        override_methods(self.experts, _quantized_methods)
        empty = quantized.new_empty(0, dtype=self.weight_dtype)
        self.experts._parameters[self.name] = nn.Parameter(empty, requires_grad=False)
        self.experts.register_buffer(self.name + BYTES, aligned_bytes(quantized), persistent=False)
        vars(self.experts)[self.name + LAYOUT] = layout
        if (bias := self.experts._parameters.get(f"{self.name}_bias")) is not None:
            bias.requires_grad_(False)

    def matrices(self, quantized: Tensor, layout: QuantizedLayout, dtype: torch.dtype) -> Iterable[Tensor]:
        """Each expert's matrix in those bytes, laid out as the model's."""
        rows = layout.rows // self.experts.num_experts
        for first in range(0, layout.rows, rows):
            yield self.turned(dequantize_weight(quantized, layout, dtype, slice(first, first + rows)))

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        """A floating-point copy of the quantized `weight`."""
        layout = self.layout_for(self.scheme)
        matrix = dequantize_weight(self.quantized, layout, dtype or self.weight_dtype)
        return self.turned(matrix.view(self.experts.num_experts, -1, layout.columns)).contiguous()

    def dequantize_(self, weight: Tensor | None = None) -> None:
        """Becomes a plain, frozen parameter: this one, or else the dequantized weight."""
        with torch.inference_mode(False):
            weight = self.dequantized() if weight is None else weight
            parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        self.experts._parameters[self.name] = parameter
        delattr(self.experts, self.name + BYTES)
        delattr(self.experts, self.name + LAYOUT)
        mark_dequantized(self.experts)


def stacks_of(module: nn.Module) -> list[Stack]:
    """None unless the module is a layer's experts."""
    return [Stack(module, name) for name in stack_names(module)] if is_experts(module) else []


def quantized_stacks(module: nn.Module) -> list[Stack]:
    """Of this module itself."""
    return [Stack(module, name) for name in STACK_NAMES if name + LAYOUT in vars(module)]


def _quantized_methods(base: Any) -> dict[str, Any]:
    """As with a `QuantizedLinear`, a state dict has the bytes under the weight's key."""

    def read(name: str, self: Any) -> Tensor:
        if name not in self._parameters:
            raise AttributeError(name)
        return Stack(self, name).weight

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name + LAYOUT not in vars(self):
            base.__setattr__(self, name, value)
        elif isinstance(value, WeightView):
            Stack(self, name).adopt(value.layer.quantized, value.layer.scheme)
        elif value.dtype == torch.uint8:
            Stack(self, name).adopt(value.detach(), Stack(self, name).scheme if value.is_meta else None)
        elif value.numel():
            Stack(self, name).dequantize_(value)
        else:
            self._parameters[name] = value

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            # Of all the conversions only `Module.type` casts integers too.
            is_cast = tensor.dtype == torch.uint8 and (probe := fn(tensor.new_empty(0))).dtype != torch.uint8
            return tensor.to(probe.device) if is_cast else fn(tensor)

        return base._apply(self, convert, recurse)

    def _save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        base._save_to_state_dict(self, destination, prefix, keep_vars)
        destination.update({prefix + each.name: each.quantized for each in quantized_stacks(self)})

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        others, errors = dict(state_dict), rest[-1]
        for stack in quantized_stacks(self):
            if (weight := state_dict.get(key := prefix + stack.name)) is None:
                continue
            if weight.is_floating_point():  # merged before it was saved, or never quantized
                stack.dequantize_()
                continue
            is_assigned = metadata.get("assign_to_params_buffers", False)
            try:
                setattr(self, stack.name, weight if is_assigned else weight.to(stack.quantized.device, copy=True))
            except UsageError as error:
                errors.append(f"{key}: {error}")
            others[key] = self._parameters[stack.name]
        base._load_from_state_dict(self, others, prefix, metadata, *rest)

    methods = (__setattr__, _apply, _save_to_state_dict, _load_from_state_dict)
    views = {name: property(functools.partial(read, name)) for name in STACK_NAMES}
    return {each.__name__: each for each in methods} | views
