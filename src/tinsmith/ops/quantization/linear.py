"""The matmul with a quantized weight, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.errors import UsageError
from tinsmith.ops.quantization.few_tokens import Layer, few_token_matmuls, has_few_tokens
from tinsmith.ops.quantization.format import QuantizedLayout
from tinsmith.ops.quantization.warpgroups import matmul_in_warpgroups
from tinsmith.ops.quantization.weights import dequantize_into
from tinsmith.ops.registration import register
from tinsmith.ops.rows import as_rows, autocast_dtype, check_floats

_LEAST_TILE_BYTES = 1 << 23
_MOST_TILE_BYTES = 1 << 27
_TILE_MULTIPLE = 128  # of rows or columns, as matmuls like them


def quantized_linear(x: Tensor, quantized: Tensor, layout: QuantizedLayout, bias: Tensor | None = None) -> Tensor:
    """`linear(x, weight, bias)` in the dtype of `x`, or that of autocast. Only `quantized` is saved."""
    x, bias = checked_operands(x, quantized, layout, bias)
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or x.is_meta) and type(x) is Tensor:
        # In decoding, autograd's wrapper would take longer than the kernel.
        return quantized_matmul(x, quantized, layout, current_backend(), bias=bias)
    return _op(x, quantized, bias, *layout, current_backend())


def checked_operands(
    x: Tensor, quantized: Tensor, layout: QuantizedLayout, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The input and the bias, in the matmul's dtype."""
    check_floats("quantized_linear", x=x)
    if x.shape[-1:] != (layout.columns,):
        raise UsageError(f"quantized_linear: the input must be {layout.columns} wide; got {tuple(x.shape)}")
    device = x.device
    if quantized.device != device:
        raise UsageError(f"quantized_linear: the input is on {device}, and the layer on {quantized.device}; move one")
    if (dtype := autocast_dtype(x.dtype, device)) != x.dtype:
        x = x.to(dtype)
    return x, bias if bias is None or bias.dtype == dtype else bias.to(dtype)


def quantized_matmul(
    x: Tensor,
    quantized: Tensor,
    layout: QuantizedLayout,
    backend: str,
    *,
    transposed: bool = False,
    bias: Tensor | None = None,
    add_to: Tensor | None = None,
    beta: float = 1.0,
) -> Tensor:
    """`x @ weight.T`, or `x @ weight` if transposed, outside autograd.

    With a contiguous `add_to`, that is multiplied by `beta` and gains it, in place.
    """
    may_fuse = not transposed and add_to is None and has_few_tokens(x)
    if may_fuse and (fused := few_token_matmuls(x, [Layer(quantized, layout, bias)], backend)):
        return fused[0]
    width = layout.columns if transposed else layout.rows
    output = x.new_empty((*x.shape[:-1], width)) if add_to is None else add_to
    inputs, outputs = as_rows(x), as_rows(output)
    if add_to is not None:
        matmul_in_tiles(outputs, inputs, quantized, layout, backend, transposed, outputs, beta)
    elif not matmul_in_warpgroups(outputs, inputs, quantized, layout.bits, backend, transposed=transposed, bias=bias):
        matmul_in_tiles(outputs, inputs, quantized, layout, backend, transposed, bias)
    return output


def matmul_in_tiles(
    outputs: Tensor,
    inputs: Tensor,
    quantized: Tensor,
    layout: QuantizedLayout,
    backend: str,
    transposed: bool,
    addend: Tensor | None = None,
    beta: float = 1.0,
) -> None:
    """The same on matrices, plus `beta * addend`, by torch's matmul on dequantized tiles.

    A tile holds all the weights that some outputs need, so each output is summed in one matmul and rounded once.
    """
    (tokens, depth), width = inputs.shape, layout.columns if transposed else layout.rows
    if not tokens:
        return
    step = _tile_width(tokens, depth, width, inputs.element_size())
    tile = inputs.new_empty(depth, step) if transposed else inputs.new_empty(step, depth)
    for start in range(0, width, step):
        target, own, count = outputs, addend, min(step, width - start)
        if count < width:
            target = outputs[:, start : start + count]
            own = target if addend is outputs else addend if addend is None else addend[start : start + count]
        if count < step:
            tile = tile.view(-1)[: count * depth].view((depth, count) if transposed else (count, depth))
        dequantize_into(tile, quantized, layout, *((0, start) if transposed else (start, 0)), backend)
        _matmul_into(target, inputs, tile if transposed else tile.t(), own, beta)


def _tile_width(tokens: int, depth: int, width: int, element_size: int) -> int:
    """Large tiles keep a GPU busy, and one no larger than twice the activations adds little to the peak."""
    budget = min(max(2 * tokens * (depth + width) * element_size, _LEAST_TILE_BYTES), _MOST_TILE_BYTES)
    tiles = -(-depth * width * element_size // budget)
    return min(width, -(-width // (tiles * _TILE_MULTIPLE)) * _TILE_MULTIPLE)


def _matmul_into(target: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, beta: float) -> None:
    # MPS is not to be trusted with a strided output.
    direct = target.is_cuda or target.is_contiguous()
    output = target if direct else target.new_empty(target.shape)
    if addend is None:
        torch.mm(left, right, out=output)
    else:
        torch.addmm(addend if direct else addend.contiguous(), left, right, beta=beta, out=output)
    if not direct:
        target.copy_(output)


def _forward(
    x: Tensor, quantized: Tensor, bias: Tensor | None, bits: int, rows: int, columns: int, backend: str
) -> Tensor:
    return quantized_matmul(x, quantized, QuantizedLayout(bits, rows, columns), backend, bias=bias)


def _backward(grad_output: Tensor, quantized: Tensor, bits: int, rows: int, columns: int, backend: str) -> Tensor:
    return quantized_matmul(grad_output, quantized, QuantizedLayout(bits, rows, columns), backend, transposed=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[3:]


def _autograd(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = input_gradient(grad_output, *ctx.saved_tensors, *ctx.options) if ctx.needs_input_grad[0] else None
    return grad_x, None, as_rows(grad_output).sum(0) if ctx.needs_input_grad[2] else None


def _fake(x: Tensor, *arguments: Any, axis: int = 0) -> Tensor:
    """Both ops end with the weight's rows and columns, and the back end."""
    return x.new_empty((*x.shape[:-1], arguments[axis - 3]))


_op = register("quantized_linear", _forward, _fake, _autograd, _save)
input_gradient = register("quantized_linear_backward", _backward, lambda *arguments: _fake(*arguments, axis=1))
