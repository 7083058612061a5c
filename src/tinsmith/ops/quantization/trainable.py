"""A parameter that is stored as int8, and trains: its gradient is a plain tensor, and a step writes its bytes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tinsmith.backends import current_backend
from tinsmith.ops.quantization.format import SCHEMES, QuantizedLayout
from tinsmith.ops.quantization.linear import checked_operands, matmul_in_tiles, quantized_linear
from tinsmith.ops.quantization.portable import trained_zeros
from tinsmith.ops.quantization.weights import dequantize_weight
from tinsmith.ops.registration import direct_apply
from tinsmith.ops.rows import as_rows

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView  # as `no_grad`, but it does not track views either


class Int8Weight(Tensor):
    """It has the shape and dtype of the floats that it stands for. An op that reads it gets a passing copy of them."""

    stored: Tensor  # the quantized matrix whose columns are the last axis, and then its ninth bits
    quantized: Tensor  # a view of that matrix
    matrix: QuantizedLayout
    _is_param = True  # which makes it an `nn.Parameter`

    @staticmethod
    def __new__(cls, stored: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> "Int8Weight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=stored.device)
        weight.matrix = _layout(shape)
        weight.stored, weight.quantized = stored, stored[: weight.matrix.size]
        return weight

    @classmethod
    def zeros_like(cls, values: Tensor) -> "Int8Weight":
        return cls(trained_zeros(_layout(values.shape), values.device), values.shape, values.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_linear if func is functional.linear else func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _ALIASES:
            return cls(args[0].stored, args[0].shape, args[0].dtype)
        if any(
            each.is_write and isinstance(value, cls) for each, value in zip(func._schema.arguments, args, strict=False)
        ):
            raise RuntimeError(f"{func} would write to an int8 weight, which only Tinsmith's optimizers can")
        args, kwargs = tree_map_only(cls, as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def _layout(shape: tuple[int, ...]) -> QuantizedLayout:
    return QuantizedLayout(SCHEMES["int8"], math.prod(shape[:-1]), shape[-1])


def as_floats(weight: Tensor) -> Tensor:
    """An `Int8Weight`'s values, outside autograd. Any other tensor is returned as it is."""
    if not isinstance(weight, Int8Weight):
        return weight
    return dequantize_weight(weight.quantized, weight.matrix, weight.dtype).view(weight.shape)


def as_stored(weight: Tensor) -> Tensor:
    """An `Int8Weight`'s bytes. Any other tensor is returned as it is."""
    return weight.stored if isinstance(weight, Int8Weight) else weight


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Int8Weight):
        return functional.linear(input, weight, bias)
    quantized, layout = weight.quantized, weight.matrix
    if not torch.is_grad_enabled():
        return quantized_linear(input, quantized, layout, bias)
    x, bias = checked_operands(input, quantized, layout, bias)
    output = _apply_node(x, weight, bias, backend := current_backend())
    with _BelowAutograd():
        matmul_in_tiles(as_rows(output), as_rows(x), quantized, layout, backend, False, bias)
    return output


class _Linear(torch.autograd.Function):
    """Its output is filled afterwards, so a checkpoint that has all that it needs stops before the matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Int8Weight, bias: Tensor | None, backend: str) -> Tensor:
        ctx.save_for_backward(x)  # not the weight, which would go through a checkpoint's hooks three times
        ctx.options = weight.quantized, weight.quantized._version, weight.matrix, backend
        return x.new_empty(*x.shape[:-1], weight.matrix.rows)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        quantized, version, layout, backend = ctx.options
        if torch.is_grad_enabled():
            raise RuntimeError("an int8 weight's layer cannot be differentiated twice; leave out create_graph=True")
        if quantized._version != version:
            raise RuntimeError("an int8 weight has been modified by an inplace operation since its forward pass")
        (x,), (needs_x, needs_weight, needs_bias, _), grad_x = ctx.saved_tensors, ctx.needs_input_grad, None
        with _BelowAutograd():
            rows = as_rows(grad_output)
            if needs_x:
                matmul_in_tiles(as_rows(grad_x := rows.new_empty(x.shape)), rows, quantized, layout, backend, True)
            grad_weight = torch.mm(rows.t(), as_rows(x)) if needs_weight else None
            return grad_x, grad_weight, rows.sum(0) if needs_bias else None, None


_apply_node = direct_apply(_Linear)
