"""The product with a packed weight, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.native import library
from tinsmith.native.routing import Route
from tinsmith.ops.quantization.format import Packing
from tinsmith.ops.quantization.self_test import QUANTIZED_MATMUL
from tinsmith.ops.quantization.weights import unpack_into
from tinsmith.ops.registration import register
from tinsmith.ops.rows import as_rows, check_floats, route_rows

_MOST_FUSED_TOKENS = 4  # for more, unpacking a tile for a matrix product is the quicker
_LEAST_TILE_BYTES = 1 << 23
_MOST_TILE_BYTES = 1 << 27
_TILE_MULTIPLE = 128  # of rows or columns, as matrix products like them


def quantized_linear(x: Tensor, packed: Tensor, packing: Packing, bias: Tensor | None = None) -> Tensor:
    """`linear(x, weight, bias)` in the dtype of `x`, or that of autocast. Only `packed` is saved."""
    check_floats("quantized_linear", x=x)
    if x.shape[-1:] != (packing.columns,):
        raise UsageError(f"quantized_linear: the input must be {packing.columns} wide; got {tuple(x.shape)}")
    device = x.device
    if packed.device != device:
        raise UsageError(f"quantized_linear: the input is on {device}, and the layer on {packed.device}; move one")
    if not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        x = x.to(torch.get_autocast_dtype(device.type))
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or x.is_meta) and type(x) is Tensor:
        # In decoding, autograd's wrapper would take longer than the kernel.
        return multiply(x, packed, packing, current_backend(), bias=bias)
    return _product(x, packed, bias, *packing, current_backend())


def multiply(
    x: Tensor,
    packed: Tensor,
    packing: Packing,
    backend: str,
    *,
    transposed: bool = False,
    bias: Tensor | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T`, or `x @ weight` if transposed, outside autograd. A contiguous `add_to` gains it in place.

    A tile holds all the weights that some outputs need, so each output is summed in one product and rounded once.
    """
    depth, width = packing[1:] if transposed else (packing.columns, packing.rows)
    output = x.new_empty((*x.shape[:-1], width)) if add_to is None else add_to
    if output.numel() == 0:
        return output
    if not transposed and add_to is None and x.numel() <= _MOST_FUSED_TOKENS * depth:
        way = route_rows(QUANTIZED_MATMUL, (x.dtype, packing.bits), x, backend)
        if way is not Route.PORTABLE:
            tensors = x.contiguous(), packed, None if bias is None else bias.contiguous(), output
            library.ops().quantized_matmul_kernel.default(*tensors, *packing, way is Route.EMULATED)
            return output
    inputs, outputs = as_rows(x), as_rows(output)
    step = _tile_width(len(inputs), depth, width, x.element_size())
    tile = x.new_empty((depth, step) if transposed else (step, depth))
    for start in range(0, width, step):
        count = min(step, width - start)
        if count < step:
            tile = tile.view(-1)[: count * depth].view((depth, count) if transposed else (count, depth))
        unpack_into(tile, packed, packing, *((0, start) if transposed else (start, 0)), backend)
        target = outputs if count == width else outputs[:, start : start + count]
        addend = target if add_to is not None else bias if bias is None else bias[start : start + count]
        _product_into(target, inputs, tile if transposed else tile.t(), addend)
    return output


def _tile_width(tokens: int, depth: int, width: int, element_size: int) -> int:
    """Large tiles keep a GPU busy, and one no larger than twice the activations adds little to the peak."""
    budget = min(max(2 * tokens * (depth + width) * element_size, _LEAST_TILE_BYTES), _MOST_TILE_BYTES)
    tiles = -(-depth * width * element_size // budget)
    return min(width, -(-width // (tiles * _TILE_MULTIPLE)) * _TILE_MULTIPLE)


def _product_into(target: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
    # MPS is not to be trusted with a strided output.
    direct = target.is_cuda or target.is_contiguous()
    output = target if direct else target.new_empty(target.shape)
    if addend is None:
        torch.mm(left, right, out=output)
    else:
        torch.addmm(addend if direct else addend.contiguous(), left, right, out=output)
    if not direct:
        target.copy_(output)


def _forward(
    x: Tensor, packed: Tensor, bias: Tensor | None, bits: int, rows: int, columns: int, backend: str
) -> Tensor:
    return multiply(x, packed, Packing(bits, rows, columns), backend, bias=bias)


def _backward(gradient: Tensor, packed: Tensor, bits: int, rows: int, columns: int, backend: str) -> Tensor:
    return multiply(gradient, packed, Packing(bits, rows, columns), backend, transposed=True)


def _output(x: Tensor, packed: Tensor, bias: Tensor | None, bits: int, rows: int, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _input_gradient(gradient: Tensor, packed: Tensor, bits: int, rows: int, columns: int, *_: object) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], columns))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x = _product_backward(gradient, *ctx.saved_tensors, *ctx.options) if ctx.needs_input_grad[0] else None
    for_bias = as_rows(gradient).sum(0) if ctx.needs_input_grad[2] else None
    return for_x, None, for_bias, None, None, None, None


_product = register("quantized_linear", _forward, _output, _save, _differentiate)
_product_backward = register("quantized_linear_backward", _backward, _input_gradient)
