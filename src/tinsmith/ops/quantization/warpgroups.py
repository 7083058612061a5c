"""The matmul with an NF4 weight on a Hopper GPU, which dequantizes in group memory (csrc/core/warpgroup_matmul.h)."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.native.routing import CPU, Place
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.quantization.format import BLOCK, SCHEMES, QuantizedLayout
from tinsmith.ops.quantization.weights import dequantize_into, self_test_weight

_DTYPES = (torch.bfloat16, torch.float16)
_BITS = SCHEMES["nf4"]
_RANKS = range(8, 65, 8)
_WIDE_BYTES = 16
_TILE = (256, 128)  # tokens and columns, as in csrc/ops/warpgroup_matmul.cpp
_MULTIPROCESSORS = 132  # of an H100; with fewer tiles, the inner axis is split
_MOST_SPLITS = 4
_LEAST_SPLIT_DEPTH = 1024
# Torch's matmul is the quicker for more tokens, since the weight is then dequantized only once, and for fewer weights.
_MOST_TOKENS = 512
_LEAST_WEIGHTS = 12_000_000


def select_warpgroups(x: Tensor, bits: int, width: int, backend: str) -> Any:
    """The kernel, if it serves this contiguous input and an output of that width; else None."""
    suits = bits == _BITS and x.dtype in _DTYPES and x.shape[-1] % BLOCK == width % BLOCK == 0 and _is_wide(x)
    return WARPGROUP_MATMUL.select(x.dtype, x.device, backend) if suits and has_warpgroups(x.device) else None


def matmul_in_warpgroups(
    output: Tensor,
    x: Tensor,
    quantized: Tensor,
    bits: int,
    backend: str,
    *,
    transposed: bool,
    bias: Tensor | None = None,
    lora: tuple[Tensor, Tensor, float] | None = None,
) -> bool:
    """Writes `x @ weight.T + bias + scale * hidden @ factor.T`, unless it returns False because another way is quicker.

    `lora` is `(hidden, factor, scale)`. If `transposed`, it is `x @ weight` and `hidden @ factor`.
    """
    hidden, factor, scale = lora or (None, None, 0.0)
    (tokens, width), depth = output.shape, x.shape[1]
    if not 0 < tokens <= _MOST_TOKENS or depth * width < _LEAST_WEIGHTS:
        return False
    if not all(each is None or _is_wide(each) for each in (output, hidden, factor)):
        return False
    if (hidden is not None and hidden.shape[1] not in _RANKS) or not (
        kernel := select_warpgroups(x, bits, width, backend)
    ):
        return False
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    tiles = -(-tokens // _TILE[0]) * -(-width // _TILE[1])
    splits = min(_MULTIPROCESSORS // tiles, depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS)
    partials = x.new_empty((splits, tokens, width), dtype=torch.float32) if splits > 1 else None
    kernel(x, None, quantized, bias, hidden, factor, partials, output, 1, not transposed, scale)
    return True


@functools.cache
def has_warpgroups(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


def _is_wide(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and int(tensor.storage_offset()) * tensor.element_size() % _WIDE_BYTES == 0


def _cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """More steps than stages, and tiles that are not full. Of the routed pairs, the last two have no expert."""
    depth, width = 5 * BLOCK, 3 * BLOCK
    for transposed, (experts, tokens, splits) in itertools.product((True, False), ((2, 21, 1), (1, 141, 1), (1, 9, 2))):
        rows, columns = (width, depth) if transposed else (depth, width)
        weight = self_test_weight(QuantizedLayout(_BITS, experts * rows, columns), random.device)
        x, bias = random(dtype, tokens, depth), random(dtype, experts, width) if transposed else None
        words = hidden = factor = None
        if experts > 1:
            words = torch.tensor([0, 37, 40, 42, *(5 * pair % 42 for pair in range(42))], dtype=torch.int32)
            words = words.to(random.device)
        else:
            hidden, factor = random(dtype, tokens, 24), random(dtype, *((width, 24) if transposed else (24, width)))
        partials = random(torch.float32, splits, tokens, width) if splits > 1 else None
        output = random(dtype, tokens * experts, width)
        yield x, words, weight, bias, hidden, factor, partials, output, experts, transposed, 0.3


def _expected(x: Tensor, words: Tensor | None, quantized: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    hidden, factor, _, output, experts, transposed, scale = others
    depth, (pairs, width) = x.shape[1], output.shape
    weight = x.new_empty((experts * width, depth) if transposed else (experts * depth, width))
    dequantize_into(weight, quantized, QuantizedLayout(_BITS, *weight.shape), 0, 0, "native")
    sums: Tensor = output.new_zeros(output.shape, dtype=torch.float32)
    for expert, matrix in enumerate(weight.float().chunk(experts)):
        own = torch.arange(pairs) if words is None else words[experts + 2 :][words[expert] : words[expert + 1]].long()
        product = x[own // (pairs // len(x))].float() @ (matrix.t() if transposed else matrix)
        sums[own] = product if bias is None else product + bias[expert]
    if hidden is not None:
        sums += scale * hidden.float() @ (factor.t() if transposed else factor).float()
    return sums.to(x.dtype)


class _GpuKernel(Kernel):
    """A CPU has no such kernel, so the self-test's results are held against torch's."""

    def _results(self, place: Place, variant: Hashable) -> list[Tensor]:
        if place != CPU:
            return [each for each in super()._results(place, variant) if each.dtype == variant]  # without the partials
        return [_expected(*arguments) for arguments in self._cases(Random(place.device), variant)]


WARPGROUP_MATMUL = _GpuKernel("warpgroup_matmul", _DTYPES, None, _cases)
