"""The matmul of decoding's few tokens: one launch for the layers that read an input, and one for their adapters."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.native.dtypes import DTYPE_PAIRS, KERNEL_DTYPES
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.quantization.format import BLOCK, SCHEMES, QuantizedLayout
from tinsmith.ops.quantization.weights import VARIANTS, self_test_weight

MOST_TOKENS = 16  # as in csrc/core/quantized_matmul.h
_MOST_TOKENS_OF_ODD_WIDTH = 4  # rows that end inside a block are decoded again for each token
_PLAIN_BITS = 0


class Lora(NamedTuple):
    """Adds `scale * x @ lora_a.T @ lora_b.T`, computed in fp32."""

    lora_a: Tensor  # [rank, in]
    lora_b: Tensor  # [out, rank]
    scale: float


class Layer(NamedTuple):
    weight: Tensor  # [out, in], or quantized bytes with a `layout`
    layout: QuantizedLayout | None
    bias: Tensor | None = None
    lora: Lora | None = None


def has_few_tokens(x: Tensor) -> bool:
    """For more, dequantizing tiles for torch's matmul is the quicker."""
    width = x.shape[-1]
    return 0 < x.numel() <= width * (_MOST_TOKENS_OF_ODD_WIDTH if width % BLOCK else MOST_TOKENS)


def few_token_matmuls(x: Tensor, layers: Sequence[Layer], backend: str) -> list[Tensor] | None:
    """Each layer's output, outside autograd and rounded once. None if the kernels do not serve them together."""
    schemes = {_PLAIN_BITS if each.layout is None else each.layout.bits for each in layers}
    if len(schemes) != 1 or not all(_fits(each, x) for each in layers):
        return None
    if (kernel := _select(x, bits := schemes.pop(), backend)) is None:
        return None
    x, absent = x.contiguous(), x.new_empty(0)
    if (hidden := _hidden(x, [each.lora for each in layers], absent, backend)) is None:
        return None
    biases = [absent if each.bias is None else each.bias.to(x.dtype).contiguous() for each in layers]
    lora_b = [absent if each.lora is None else each.lora.lora_b.contiguous() for each in layers]
    rows = [len(each.weight) if each.layout is None else each.layout.rows for each in layers]
    outputs = [x.new_empty((*x.shape[:-1], count)) for count in rows]
    kernel(x, [each.weight for each in layers], biases, hidden, lora_b, outputs, bits)
    return outputs


def _fits(layer: Layer, x: Tensor) -> bool:
    weight, layout, _, lora = layer
    if layout is None and not (weight.dtype == x.dtype and weight.is_contiguous() and weight.numel()):
        return False
    columns = weight.shape[1] if layout is None else layout.columns
    return columns == x.shape[-1] and (lora is None or all(each.dtype in (x.dtype, torch.float32) for each in lora[:2]))


def _select(x: Tensor, bits: int, backend: str) -> Any:
    if bits != _PLAIN_BITS:
        return QUANTIZED_MATMUL.select((x.dtype, bits), x.device, backend)
    # Plain weights are the CPU's alone, where one function serves every variant.
    is_served = x.is_cpu and backend != "emulator" and x.dtype in KERNEL_DTYPES
    return QUANTIZED_MATMUL.select((x.dtype, SCHEMES["int8"]), x.device, backend) if is_served else None


def _hidden(x: Tensor, adapters: list[Lora | None], absent: Tensor, backend: str) -> list[Tensor] | None:
    """`scale * x @ lora_a.T` of each adapter."""
    hidden = [absent] * len(adapters)
    alike: dict[tuple[torch.dtype, float], list[tuple[Tensor, Tensor]]] = {}
    for index, lora in enumerate(adapters):
        if lora is not None:
            hidden[index] = x.new_empty((*x.shape[:-1], len(lora.lora_a)), dtype=torch.float32)
            alike.setdefault((lora.lora_a.dtype, lora.scale), []).append((lora.lora_a.contiguous(), hidden[index]))
    for (dtype, scale), pairs in alike.items():
        if (kernel := LORA_HIDDEN.select((x.dtype, dtype), x.device, backend)) is None:
            return None
        kernel(x, *map(list, zip(*pairs, strict=True)), scale)
    return hidden


def _matmul_cases(random: Random, variant: tuple[torch.dtype, int]) -> Iterator[tuple[Any, ...]]:
    # Two widths for the scalar kernel. Then one fragment of tokens, in rows longer than a group's stretches, and two.
    # The first layer has a bias and an adapter, and the second neither.
    dtype, bits = variant
    for columns, tokens, rank in ((1120, 1, 16), (141, 3, 5), (2112, 7, 8), (320, 13, 3)):
        weights = [self_test_weight(QuantizedLayout(bits, rows, columns), random.device) for rows in (19, 6)]
        parts = (
            random(dtype, 19),
            random(torch.float32, tokens, rank),
            random(dtype if rank % 2 else torch.float32, 19, rank),
        )
        outputs = [random(dtype, tokens, rows) for rows in (19, 6)]
        yield random(dtype, tokens, columns), weights, *([each, each.new_empty(0)] for each in parts), outputs, bits


def _hidden_cases(random: Random, variant: tuple[torch.dtype, torch.dtype]) -> Iterator[tuple[Any, ...]]:
    for width in (8264, 141):
        lora_a = [random(variant[1], rank, width) for rank in (3, 1)]
        yield random(variant[0], 2, width), lora_a, [random(torch.float32, 2, len(each)) for each in lora_a], 0.5


def _agree(got: Tensor, expected: Tensor) -> bool:
    return torch.allclose(got.float(), expected.float(), rtol=max(torch.finfo(got.dtype).eps, 1e-5), atol=1e-3)


# Neither has a portable path: without them the tiles serve, and peft's own forward.
QUANTIZED_MATMUL = Kernel("quantized_matmul", VARIANTS, None, _matmul_cases, agree=_agree)
LORA_HIDDEN = Kernel("lora_hidden", DTYPE_PAIRS, None, _hidden_cases, agree=_agree)
