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
    # Without replay, this function's own time is most of a layer's. So it makes no torch call that it can spare.
    dtype, (*tokens, columns) = x.dtype, x.shape
    bits = _PLAIN_BITS if layers[0].layout is None else layers[0].layout.bits
    weights, outputs, is_biased, is_adapted = [], [], False, False
    for weight, layout, bias, lora in layers:
        own_bits, rows, own_columns = layout or (_PLAIN_BITS, *weight.shape)
        fits = layout is not None or (weight.dtype == dtype and weight.is_contiguous() and rows > 0)
        if not fits or own_bits != bits or own_columns != columns:
            return None
        weights.append(weight)
        outputs.append(x.new_empty((*tokens, rows)))
        is_biased, is_adapted = is_biased or bias is not None, is_adapted or lora is not None
    if (kernel := _select(x, bits, backend)) is None:
        return None
    x = x.contiguous()
    if (adapters := _adapters(x, [each.lora for each in layers], backend) if is_adapted else ([], [])) is None:
        return None
    biases = [_listed(each.bias, x).to(dtype) for each in layers] if is_biased else []
    kernel(x, weights, biases, *adapters, outputs, bits)
    return outputs


def _listed(tensor: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0) if tensor is None else tensor.contiguous()


def _select(x: Tensor, bits: int, backend: str) -> Any:
    if bits != _PLAIN_BITS:
        return QUANTIZED_MATMUL.select((x.dtype, bits), x.device, backend)
    # Plain weights are the CPU's alone, where one function serves every variant.
    is_served = x.is_cpu and backend != "emulator" and x.dtype in KERNEL_DTYPES
    return QUANTIZED_MATMUL.select((x.dtype, SCHEMES["int8"]), x.device, backend) if is_served else None


def _adapters(x: Tensor, adapters: list[Lora | None], backend: str) -> tuple[list[Tensor], list[Tensor]] | None:
    """`scale * x @ lora_a.T` of each, and its `lora_b`."""
    if any(each.dtype not in (x.dtype, torch.float32) for lora in adapters if lora for each in lora[:2]):
        return None
    hidden = [x.new_empty((*x.shape[:-1], len(lora.lora_a) if lora else 0), dtype=torch.float32) for lora in adapters]
    for dtype, scale in dict.fromkeys((lora.lora_a.dtype, lora.scale) for lora in adapters if lora):
        if (kernel := LORA_HIDDEN.select((x.dtype, dtype), x.device, backend)) is None:
            return None
        pairs = zip(adapters, hidden, strict=True)
        alike = [(lora, each) for lora, each in pairs if lora and (lora.lora_a.dtype, lora.scale) == (dtype, scale)]
        kernel(x, [lora.lora_a.contiguous() for lora, _ in alike], [each for _, each in alike], scale)
    return hidden, [_listed(lora.lora_b if lora else None, x) for lora in adapters]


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
