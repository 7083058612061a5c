"""The kernels on packed weights, each with the awkward cases that it must pass before its first use on a GPU."""

import itertools

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.routing import CPU, Op, Place
from tinsmith.ops.quantization.format import SCHEMES, Packing

_Variant = tuple[torch.dtype, int]  # and the bits of a code
_VARIANTS = tuple(itertools.product(KERNEL_DTYPES, SCHEMES.values()))


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu").to(dtype)


def _packed(place: Place, packing: Packing, dtype: torch.dtype = torch.float32) -> Tensor:
    weight = _random(dtype, packing.rows, packing.columns)
    weight[1], weight[3], weight[5, 5] = 0, weight[3] * 1e-4, 300
    packed = packing.allocate(place.device)
    library.ops().quantize_kernel(weight.to(place.device), packed, *packing, 0, place.emulate)
    return packed


def _check(holds: bool, variant: object) -> None:
    if not holds:
        raise RuntimeError(f"self-test failed ({variant}): the result differs from the CPU's")


def _quantize(place: Place, dtype: torch.dtype) -> None:
    for bits in SCHEMES.values():
        packing = Packing(bits, 33, 141)
        _check(torch.equal(_packed(place, packing, dtype).cpu(), _packed(CPU, packing, dtype)), dtype)


def _dequantize(place: Place, variant: _Variant) -> None:
    dtype, bits = variant
    # Whole rows, columns in step with the codes' words, and columns out of step.
    for columns, column, width in ((141, 0, 141), (200, 72, 104), (141, 3, 70)):
        packing = Packing(bits, 70, columns)
        packed, results = _packed(CPU, packing), []
        for each in (place, CPU):
            output = _random(dtype, 61, width).to(each.device)
            library.ops().dequantize_kernel(packed.to(each.device), output, *packing, 8, column, each.emulate)
            results.append(output.cpu())
        _check(torch.equal(*results), variant)


def _product(place: Place, variant: _Variant) -> None:
    dtype, bits = variant
    for columns, tokens in ((1120, 1), (141, 3)):
        packing = Packing(bits, 19, columns)
        packed, results = _packed(CPU, packing), []
        for each in (place, CPU):
            x = _random(dtype, tokens, columns).flip(1).to(each.device)
            bias = _random(dtype, packing.rows).to(each.device) if tokens > 1 else None
            output = _random(dtype, tokens, packing.rows).to(each.device)
            library.ops().quantized_matmul_kernel(x, packed.to(each.device), bias, output, *packing, each.emulate)
            results.append(output.cpu().float())
        _check(torch.allclose(results[0], results[1], rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-3), variant)


QUANTIZE = Op("quantize", KERNEL_DTYPES, _quantize)
DEQUANTIZE = Op("dequantize", _VARIANTS, _dequantize)
QUANTIZED_MATMUL = Op("quantized_matmul", _VARIANTS, _product)

QUANTIZATION_OPS = (QUANTIZE, DEQUANTIZE, QUANTIZED_MATMUL)
