"""A linear layer whose frozen weight is packed as int8 or NF4."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from tinsmith.errors import UsageError
from tinsmith.nn.quantized_weight import WeightView
from tinsmith.ops.quantization import SCHEMES, Packing, pack, quantized_linear, unpack

_ALIGNMENT = 16  # bytes, for the kernels' wide loads
_MARKER = "marker"
_UNPACKED = "_tinsmith_unpacked"


def is_conv1d(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def was_unpacked(module: nn.Module) -> bool:
    return _UNPACKED in vars(module)


class QuantizedLinear(nn.Linear):
    """The bytes are the buffer `packed`, which no cast touches, and `weight` is a `WeightView` of them.

    A state dict has them under the key `weight`, so a loader that knows nothing of them fails on their shape, where
    under a new key it would leave the layer at its random start.
    """

    packed: Tensor
    packing: Packing
    weight_dtype: torch.dtype  # what the weight would have now, had it not been packed
    was_conv1d: bool  # transformers' Conv1D keeps its weight as [in, out]; here it is [out, in] all the same

    def __init__(
        self, packed: Tensor, packing: Packing, bias: Tensor | None, dtype: torch.dtype, was_conv1d: bool = False
    ) -> None:
        nn.Module.__init__(self)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(packed.device))  # type: ignore[assignment]
        self._adopt(packed, packing, dtype, was_conv1d)

    @classmethod
    def from_weight(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        scheme: str,
        *,
        device: torch.device | str | None = None,
        was_conv1d: bool = False,
    ) -> Self:
        """`weight` is [out, in], with any strides. The layer is made on `device`, or else on the weight's."""
        packed = pack(weight, scheme, device)
        return cls(packed, Packing(SCHEMES[scheme], *weight.shape), bias, weight.dtype, was_conv1d)

    @classmethod
    def from_packed(cls, packed: Tensor, bias: Tensor | None, dtype: torch.dtype, *, was_conv1d: bool = False) -> Self:
        """From the `weight` of a state dict."""
        return cls(packed, Packing.of(packed), bias, dtype, was_conv1d)

    @classmethod
    def convert(cls, layer: nn.Module, packed: Tensor, scheme: str) -> None:
        """Makes an `nn.Linear` or a `Conv1D` one of these. It stays the same object, with its hooks."""
        weight = cast(Tensor, layer._parameters.pop("weight"))
        packing = Packing(SCHEMES[scheme], *(weight.t() if is_conv1d(layer) else weight).shape)
        was_conv1d = is_conv1d(layer) or isinstance(layer, UnpackedConv1D)
        layer.__class__ = cls
        vars(layer).pop(_UNPACKED, None)
        cast(Self, layer)._adopt(packed, packing, weight.dtype, was_conv1d)

    def _adopt(self, packed: Tensor, packing: Packing, dtype: torch.dtype, was_conv1d: bool) -> None:
        self.register_buffer("packed", _aligned(packed), persistent=False)
        self.packing, self.weight_dtype, self.was_conv1d = packing, dtype, was_conv1d
        self.out_features, self.in_features = packing.rows, packing.columns
        if self.bias is not None:
            self.bias.requires_grad_(False)

    @property
    def scheme(self) -> str:
        return self.packing.scheme

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightView(self)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.packed, self.packing, self.bias)

    @contextmanager
    def staying_packed(self) -> Iterator[None]:
        """A weight that is written in here is packed again at the end."""
        scheme, had_marker = self.scheme, _MARKER in self._parameters
        yield
        if was_unpacked(self):
            QuantizedLinear.convert(self, pack(self.weight.detach(), scheme), scheme)
            if had_marker:
                self.add_marker()

    def add_marker(self) -> None:
        """An empty parameter, which is not saved. peft and others ask a model's first one for its device and dtype."""
        self.register_parameter(_MARKER, nn.Parameter(self._nothing(), requires_grad=False))

    def _nothing(self) -> Tensor:
        return self.packed.new_empty(0, dtype=self.weight_dtype)

    def dequantized(self, dtype: torch.dtype | None = None, rows: slice = slice(None)) -> Tensor:
        """These rows of the [out, in] weight."""
        return unpack(self.packed, self.packing, dtype or self.weight_dtype, rows)

    def unpack(self, weight: Tensor | None = None) -> None:
        """Becomes a plain, frozen layer with this [out, in] weight, or else with the dequantized one."""
        with torch.inference_mode(False):
            weight = self.dequantized() if weight is None else weight
            parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        cast(nn.Module, self).__class__ = UnpackedConv1D if self.was_conv1d else nn.Linear
        del self.packed, self.packing, self.weight_dtype, self.was_conv1d
        vars(self)[_UNPACKED] = True
        self._parameters.pop(_MARKER, None)
        self._parameters = {"weight": parameter, **self._parameters}

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value.dtype == torch.uint8:
            self._replace(value.detach())
        elif not isinstance(value, WeightView):
            self.unpack(value)
        elif value.layer is not self:
            self._replace(value.layer.packed)

    def _replace(self, packed: Tensor) -> None:
        packing = self.packing if packed.is_meta else Packing.of(packed)
        if packing[1:] != self.packing[1:]:
            raise UsageError(f"the packed weight has the shape {packing[1:]}, and the layer needs {self.packing[1:]}")
        self.packed, self.packing = _aligned(packed), packing

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = self.packed
        probe = fn(self._nothing())
        self.weight_dtype = probe.dtype
        # Of all the conversions only `Module.type` casts integers too.
        casts = fn(packed.new_empty(0)).dtype != torch.uint8

        def convert(tensor: Tensor) -> Tensor:
            return packed.to(probe.device) if casts and tensor is packed else fn(tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.packed
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + _MARKER, None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing, _, errors = rest
        key, assign = prefix + "weight", metadata.get("assign_to_params_buffers", False)
        weight = state_dict.get(key)
        if weight is None:
            missing.append(key)
        elif weight.is_floating_point():  # a layer that was merged before it was saved, or never packed
            self.unpack()
            return self._load_from_state_dict(state_dict, prefix, metadata, *rest)
        else:
            try:
                self._replace(weight if assign else weight.to(self.packed.device, copy=True))
            except UsageError as error:
                errors.append(f"{key}: {error}")
        others = {name: value for name, value in state_dict.items() if name != key}
        if _MARKER in self._parameters:
            others[prefix + _MARKER] = self._nothing()
        return super()._load_from_state_dict(others, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"


class UnpackedConv1D(nn.Linear):
    """What a packed `Conv1D` turns into. An adapter on it expects [out, in], and its model's files need [in, out]."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].t().contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        turned = {name: value.t() if name == prefix + "weight" else value for name, value in state_dict.items()}
        super()._load_from_state_dict(turned, prefix, *rest)


def _aligned(packed: Tensor) -> Tensor:
    """A tensor that is mapped from a file may begin anywhere."""
    start = packed.data_ptr() if packed.device.type == "cpu" else packed.storage_offset()
    return packed if start % _ALIGNMENT == 0 and packed.is_contiguous() else packed.clone()
