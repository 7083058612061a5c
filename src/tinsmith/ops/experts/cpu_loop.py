"""The grouped matmuls on a CPU as one of torch's for each expert, since those use the processor's matrix units.

Reading the routing costs a CPU no wait. Each loop is a torch op of its own, so that whatever watches a layer's calls
sees one whose shapes do not depend on the data.
"""

import torch
from torch import Tensor

from tinsmith.devices import has_fast_bf16
from tinsmith.ops.experts.sort import EXTRA_STARTS
from tinsmith.ops.quantization import QuantizedLayout
from tinsmith.ops.quantization.weights import dequantize_into
from tinsmith.ops.rows import as_rows

_LEAST_PRODUCTS = 1 << 22  # for each expert; with fewer, a turn of the loop takes longer than its matmul
_LEAST_PAIRS = 2  # likewise; for fewer, the kernel's single pass over a weight is the quicker


def is_faster(x: Tensor, pairs: int, experts: int, expert_size: int) -> bool:
    """Than the C++ kernel, which multiplies in fp32 vectors."""
    is_large = pairs >= _LEAST_PAIRS * experts and pairs * expert_size >= _LEAST_PRODUCTS * experts
    return is_large and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and has_fast_bf16(x.device)))


@torch.library.custom_op("tinsmith::expert_matmul_loop", mutates_args=("output",))
def matmul(
    x: Tensor,
    words: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    experts: int,
    bits: int,
    transposed: bool,
) -> None:
    """Takes what the kernel takes. A quantized weight is dequantized an expert at a time."""
    inputs, outputs = as_rows(x), as_rows(output)
    rows, columns = (output.shape[-1], x.shape[-1]) if transposed else (x.shape[-1], output.shape[-1])
    matrix = x.new_empty(rows, columns) if bits else None
    for expert, pairs in enumerate(_pairs_of_each(words, experts)):
        if expert == experts:
            outputs.index_fill_(0, pairs, 0)
        elif len(pairs):
            if matrix is not None:
                dequantize_into(
                    matrix, weight, QuantizedLayout(bits, experts * rows, columns), expert * rows, 0, "auto"
                )
            own = weight.view(experts, rows, columns)[expert] if matrix is None else matrix
            left, right = inputs.index_select(0, pairs // (len(outputs) // len(inputs))), own.t() if transposed else own
            products = outputs.new_empty(len(pairs), outputs.shape[1])  # given, so that autocast changes nothing
            if bias is None:
                torch.mm(left, right, out=products)
            else:
                torch.addmm(bias[expert], left, right, out=products)
            outputs.index_copy_(0, pairs, products)


@torch.library.custom_op("tinsmith::expert_gradient_loop", mutates_args=("output",))
def gradient(left: Tensor, right: Tensor, words: Tensor, output: Tensor) -> None:
    """Takes what the kernel takes."""
    count = len(words) - len(output) - EXTRA_STARTS
    for expert, pairs in enumerate(_pairs_of_each(words, len(output))[:-1]):
        lefts, rights = (each.index_select(0, pairs // (count // len(each))) for each in map(as_rows, (left, right)))
        torch.mm(lefts.t(), rights, out=output[expert])


def _pairs_of_each(words: Tensor, experts: int) -> list[Tensor]:
    """And last, the pairs without an expert."""
    return list(words[experts + EXTRA_STARTS :].long().tensor_split(words[1 : experts + 1].tolist()))
