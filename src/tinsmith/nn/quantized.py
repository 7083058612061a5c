"""A linear layer whose frozen weight is quantized to int8 or NF4."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tinsmith.errors import UsageError
from tinsmith.ops.quantization import SCHEMES, QuantizedLayout, dequantize_weight, quantize_weight, quantized_linear

_ALIGNMENT = 16  # bytes, for the kernels' wide loads
_PLACEHOLDER = "placeholder"
_DEQUANTIZED = "_tinsmith_dequantized"
_CONVERSIONS = (Tensor.__array__, Tensor.numpy, Tensor.tolist)
_NEED_STORAGE = (*_CONVERSIONS, Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__)


def is_conv1d(module: object) -> bool:
    """Whether it is transformers' `Conv1D`: a linear layer whose weight is [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def mark_dequantized(module: nn.Module) -> None:
    vars(module)[_DEQUANTIZED] = True


def was_dequantized(module: nn.Module) -> bool:
    """Whether a weight of its own was quantized until it was written to, as by a merge."""
    return _DEQUANTIZED in vars(module)


class QuantizedLinear(nn.Linear):
    """A frozen linear layer. Its bytes are the buffer `quantized`, which no cast touches; `weight` is a view of them.

    A state dict has them under the key `weight`, so a loader that knows nothing of them fails on their shape, where
    under a new key it would leave the layer at its random initial value.
    """

    quantized: Tensor
    layout: QuantizedLayout
    weight_dtype: torch.dtype  # what the weight would have now, had it not been quantized
    was_conv1d: bool  # transformers' Conv1D keeps its weight as [in, out]; here it is [out, in] all the same

    def __init__(self, quantized: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        """From the bytes under `weight` in a state dict."""
        nn.Module.__init__(self)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(quantized.device))  # type: ignore[assignment]
        self._set_up(quantized, QuantizedLayout.of(quantized), dtype, was_conv1d=False)

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None, scheme: str) -> Self:
        """Makes a layer from an [out, in] weight with any strides, on that weight's device."""
        return cls(quantize_weight(weight, scheme), bias, weight.dtype)

    @classmethod
    def convert(cls, layer: nn.Module, quantized: Tensor, scheme: str) -> None:
        """Makes an `nn.Linear` or a `Conv1D` one of these. It stays the same object, with its hooks."""
        weight = cast(Tensor, layer._parameters.pop("weight"))
        layout = QuantizedLayout(SCHEMES[scheme], *(weight.t() if is_conv1d(layer) else weight).shape)
        was_conv1d = is_conv1d(layer) or isinstance(layer, DequantizedConv1D)
        layer.__class__ = cls
        vars(layer).pop(_DEQUANTIZED, None)
        cast(Self, layer)._set_up(quantized, layout, weight.dtype, was_conv1d)

    def _set_up(self, quantized: Tensor, layout: QuantizedLayout, dtype: torch.dtype, was_conv1d: bool) -> None:
        self.register_buffer("quantized", aligned_bytes(quantized), persistent=False)
        self.layout, self.weight_dtype, self.was_conv1d = layout, dtype, was_conv1d
        self.out_features, self.in_features = layout.rows, layout.columns
        if self.bias is not None:
            self.bias.requires_grad_(False)

    @property
    def scheme(self) -> str:
        return self.layout.scheme

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightView(self, (self.out_features, self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.quantized, self.layout, self.bias)

    @contextmanager
    def requantizing(self) -> Iterator[None]:
        """If the weight is written to within the block, it is quantized again at the end."""
        scheme, had_placeholder = self.scheme, _PLACEHOLDER in self._parameters
        yield
        if was_dequantized(self):
            QuantizedLinear.convert(self, quantize_weight(self.weight.detach(), scheme), scheme)
            if had_placeholder:
                self.add_placeholder()

    def add_placeholder(self) -> None:
        """Adds an empty parameter, which is not saved. peft asks a model's first one for its device and dtype."""
        self.register_parameter(_PLACEHOLDER, nn.Parameter(self._empty(), requires_grad=False))

    def _empty(self) -> Tensor:
        return self.quantized.new_empty(0, dtype=self.weight_dtype)

    def dequantized(self, dtype: torch.dtype | None = None, rows: slice = slice(None)) -> Tensor:
        """A floating-point copy of these rows of the [out, in] weight."""
        return dequantize_weight(self.quantized, self.layout, dtype or self.weight_dtype, rows)

    def dequantize_(self, weight: Tensor | None = None) -> None:
        """Becomes a plain, frozen layer with this [out, in] weight, or else with the dequantized one."""
        with torch.inference_mode(False):
            weight = self.dequantized() if weight is None else weight
            parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        cast(nn.Module, self).__class__ = DequantizedConv1D if self.was_conv1d else nn.Linear
        del self.quantized, self.layout, self.weight_dtype, self.was_conv1d
        mark_dequantized(self)
        self._parameters.pop(_PLACEHOLDER, None)
        self._parameters = {"weight": parameter, **self._parameters}

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value.dtype == torch.uint8:
            self._replace(value.detach())
        elif not isinstance(value, WeightView):
            self.dequantize_(value)
        elif value.layer is not self:
            self._replace(value.layer.quantized)

    def _replace(self, quantized: Tensor) -> None:
        layout = self.layout if quantized.is_meta else QuantizedLayout.of(quantized)
        if layout[1:] != self.layout[1:]:
            raise UsageError(f"the quantized weight has the shape {layout[1:]}, and the layer needs {self.layout[1:]}")
        self.quantized, self.layout = aligned_bytes(quantized), layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        quantized = self.quantized
        probe = fn(self._empty())
        self.weight_dtype = probe.dtype
        # Of all the conversions only `Module.type` casts integers too.
        casts = fn(quantized.new_empty(0)).dtype != torch.uint8

        def convert(tensor: Tensor) -> Tensor:
            return quantized.to(probe.device) if casts and tensor is quantized else fn(tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.quantized
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + _PLACEHOLDER, None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing, _, errors = rest
        key, assign = prefix + "weight", metadata.get("assign_to_params_buffers", False)
        weight = state_dict.get(key)
        if weight is None:
            missing.append(key)
        elif weight.is_floating_point():  # a layer that was merged before it was saved, or never quantized
            self.dequantize_()
            return self._load_from_state_dict(state_dict, prefix, metadata, *rest)
        else:
            try:
                self._replace(weight if assign else weight.to(self.quantized.device, copy=True))
            except UsageError as error:
                errors.append(f"{key}: {error}")
        others = {name: value for name, value in state_dict.items() if name != key}
        if _PLACEHOLDER in self._parameters:
            others[prefix + _PLACEHOLDER] = self._empty()
        return super()._load_from_state_dict(others, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"


class WeightView(Tensor):
    """A quantized layer's `weight`, for code that was written for plain layers: a floating-point matrix, not stored.

    An op that reads it gets a dequantized copy. One that writes to it first makes the layer a plain one. That is how
    peft merges an adapter, and quantizing the sum again would round nearly all of the adapter away.
    """

    layer: Any  # a QuantizedLinear, or a Stack of experts

    @staticmethod
    def __new__(cls, layer: Any, shape: tuple[int, ...]) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.weight_dtype, device=layer.quantized.device)
        view.layer = layer
        return view

    def _is_quantized(self) -> bool:
        return getattr(self.layer, "layout", None) is not None

    def _read(self) -> Tensor:
        weight: Tensor = self.layer.dequantized() if self._is_quantized() else self.layer.weight.data
        return weight

    def _for_writing(self) -> Tensor:
        if self._is_quantized():
            self.layer.dequantize_()
        weight: Tensor = self.layer.weight
        return weight

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, WeightView) and value.layer == self.layer):
            self._for_writing().data = value._read() if isinstance(value, WeightView) else value

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise UsageError("a quantized weight cannot be trained", "add an adapter to it, or do not quantize it")

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        self._for_writing().data[index] = value

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and isinstance(args[1], cls) and args[1]._is_quantized():
            layer = args[1].layer
            return quantized_linear(args[0], layer.quantized, layer.layout, *args[2:], **(kwargs or {}))
        if func in _NEED_STORAGE:
            args = (args[0]._read(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        # `weight += change` gives its own operand back, which may go on to become the layer's `weight.data`.
        return result._read() if isinstance(result, cls) and not result._is_quantized() else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for index, argument in enumerate(func._schema.arguments):
            if argument.is_write:
                written = args[index] if index < len(args) else (kwargs or {}).get(argument.name)
                tree_map_only(cls, cls._for_writing, written)
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)


class DequantizedConv1D(nn.Linear):
    """What a quantized `Conv1D` turns into. An adapter on it expects [out, in], and saved files need [in, out]."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].t().contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        transposed = {name: value.t() if name == prefix + "weight" else value for name, value in state_dict.items()}
        super()._load_from_state_dict(transposed, prefix, *rest)


def aligned_bytes(quantized: Tensor) -> Tensor:
    """A tensor that is mapped from a file may begin anywhere."""
    start = quantized.data_ptr() if quantized.device.type == "cpu" else quantized.storage_offset()
    return quantized if start % _ALIGNMENT == 0 and quantized.is_contiguous() else quantized.clone()
