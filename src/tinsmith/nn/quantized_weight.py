"""What a quantized layer shows as its `weight`, to code that was written for plain layers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tinsmith.errors import UsageError
from tinsmith.ops.quantization import quantized_linear

if TYPE_CHECKING:
    from tinsmith.nn.quantized import QuantizedLinear


class WeightView(Tensor):
    """A floating-point matrix without storage. An op that reads it gets a dequantized copy.

    An op that writes to it first makes the layer a plain one. That is how peft merges an adapter, and quantizing the
    sum again would round nearly all of the adapter away.
    """

    layer: "QuantizedLinear"

    @staticmethod
    def __new__(cls, layer: "QuantizedLinear") -> "WeightView":
        shape = (layer.out_features, layer.in_features)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.weight_dtype, device=layer.quantized.device)
        view.layer = layer
        return view

    def _is_quantized(self) -> bool:
        return "quantized" in self.layer._buffers

    def _read(self) -> Tensor:
        return self.layer.dequantized() if self._is_quantized() else self.layer.weight.data

    def _for_writing(self) -> Tensor:
        if self._is_quantized():
            self.layer.dequantize_()
        return self.layer.weight

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, WeightView) and value.layer is self.layer):
            self._for_writing().data = value._read() if isinstance(value, WeightView) else value

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise UsageError(
                "a quantized weight cannot be trained", "add an adapter to its layer, or do not quantize it"
            )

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


_NEED_STORAGE = (
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.numpy,
    Tensor.tolist,
)
