"""Hands the grouped matmuls to their kernels (csrc/ops/expert_matmul.cpp), and has their self-tests."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.experts import cpu_loop, portable
from tinsmith.ops.experts.sort import EXTRA_STARTS, portable_sort, uneven_indices
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.quantization import SCHEMES, QuantizedLayout
from tinsmith.ops.quantization.warpgroups import select_warpgroups
from tinsmith.ops.quantization.weights import dequantize_into, self_test_weight

PLAIN_BITS = 0  # of a weight that is not quantized

_DECODED_PAIRS = 2  # for each expert, up to which the kernel takes a pair at a time
_PRODUCTS_IN_A_BUFFER = 1 << 36  # multiply-adds between the ends of Metal's command buffer: 70 ms on an M1


def matmul_into(
    output: Tensor,
    x: Tensor,
    words: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    experts: int,
    bits: int,
    transposed: bool,
    backend: str,
) -> None:
    """All tensors are contiguous, and `output` is not empty."""
    is_decoding = transposed and output.shape[:-1].numel() <= _DECODED_PAIRS * experts
    if not is_decoding and (kernel := select_warpgroups(x, bits, output.shape[-1], backend)):
        kernel(x, words, weight, bias, None, None, None, output, experts, transposed, 0.0)
        return
    kernel = _select(EXPERT_MATMUL, (x.dtype, bits), x.device, backend)
    arguments = (x, words, weight, bias, output, experts, bits, transposed)
    if kernel is None:
        if bits != PLAIN_BITS:
            rows, columns = (output.shape[-1], x.shape[-1]) if transposed else (x.shape[-1], output.shape[-1])
            quantized, weight = weight, x.new_empty(experts * rows, columns)
            dequantize_into(weight, quantized, QuantizedLayout(bits, *weight.shape), 0, 0, backend)
        portable.matmul(x, words, weight, bias, output, experts, transposed)
    elif _loops(x, words, experts, output.shape[-1] * x.shape[-1], backend):
        cpu_loop.matmul(*arguments)
    else:
        _run_in_parts(kernel, arguments, output.numel() * x.shape[-1])


def gradient_into(output: Tensor, left: Tensor, right: Tensor, words: Tensor, backend: str) -> None:
    """All tensors are contiguous, and none is empty."""
    kernel, expert_size = _select(EXPERT_GRADIENT, left.dtype, left.device, backend), left.shape[-1] * right.shape[-1]
    if kernel is None:
        portable.gradient(left, right, words, output)
    elif _loops(left, words, len(output), expert_size, backend):
        cpu_loop.gradient(left, right, words, output)
    else:
        _run_in_parts(kernel, (left, right, words, output), len(words) * expert_size)


def _select(kernel: Kernel, variant: Hashable, device: torch.device, backend: str) -> Any:
    is_too_old = device.type == "cuda" and _capability(device) < (8, 0)
    return kernel.select("cards before compute capability 8.0" if is_too_old else variant, device, backend)


def _loops(x: Tensor, words: Tensor, experts: int, expert_size: int, backend: str) -> bool:
    is_on_cpu = x.is_cpu and backend != "emulator"
    return is_on_cpu and cpu_loop.is_faster(x, len(words) - experts - EXTRA_STARTS, experts, expert_size)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _run_in_parts(kernel: Any, arguments: tuple[Any, ...], products: int) -> None:
    parts = -(-products // _PRODUCTS_IN_A_BUFFER) if arguments[0].is_mps else 1
    for part in range(parts):
        if part:
            end_command_buffer(arguments[0].device)
        kernel(*arguments, part, parts)


def _self_test_routing(tokens: int, choices: int, experts: int, device: torch.device) -> Tensor:
    words = torch.empty(experts + EXTRA_STARTS + tokens * choices, dtype=torch.int32, device="cpu")
    portable_sort(uneven_indices(tokens, choices, experts), words, experts)
    return words.to(device)


def _matmul_cases(random: Random, variant: tuple[torch.dtype, int]) -> Iterator[tuple[Any, ...]]:
    dtype, bits = variant
    experts, choices = 3, 2
    # Aligned rows and awkward ones; an expert with more than a tile, and so few pairs that they count as decoding.
    sizes = ((96, 32, 96), (12, 21, 35), (3, 20, 96), (2, 21, 35))
    for (tokens, rows, columns), transposed in itertools.product(sizes, (True, False)):
        depth, width = (columns, rows) if transposed else (rows, columns)
        x = random(dtype, tokens, depth) if transposed else random(dtype, tokens, choices, depth)
        layout = QuantizedLayout(bits, experts * rows, columns)
        weight = self_test_weight(layout, random.device) if bits else random(dtype, experts, rows, columns)
        bias = random(dtype, experts, width) if tokens % 2 == 0 else None
        words = _self_test_routing(tokens, choices, experts, random.device)
        yield x, words, weight, bias, random(dtype, tokens, choices, width), experts, bits, transposed, 0, 1


def _gradient_cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    experts, choices = 3, 2
    for tokens, rows, columns in ((96, 24, 72), (9, 67, 5)):
        left, right = random(dtype, tokens, choices, rows), random(dtype, tokens, columns)
        words = _self_test_routing(tokens, choices, experts, random.device)
        yield left, right, words, random(dtype, experts, rows, columns), 0, 1


def _agree(got: Tensor, expected: Tensor) -> bool:
    """Within the rounding of each row's largest element, since for a few pairs a weight is not rounded."""
    slack = 2 * max(torch.finfo(got.dtype).eps, 1e-5) * expected.float().abs().amax(-1, keepdim=True)
    return bool(((got.float() - expected.float()).abs() <= slack).all())


_VARIANTS = tuple(itertools.product(KERNEL_DTYPES, (PLAIN_BITS, *SCHEMES.values())))
EXPERT_MATMUL = Kernel("expert_matmul", _VARIANTS, None, _matmul_cases, agree=_agree)
EXPERT_GRADIENT = Kernel("expert_gradient", KERNEL_DTYPES, None, _gradient_cases, agree=_agree)
