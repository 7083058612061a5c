"""bitsandbytes' NF4 and FP4, with or without double quantization, and its LLM.int8. The files describe themselves."""

import json
import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from tinsmith.models.files.formats.codes import damaged, decoded, nibble_values, take
from tinsmith.models.files.stored_tensor import FileTensor, StoredTensor, Tensors, transposed

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_LARGEST_INT8 = 127
_FIRST_EXPERT = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)s\.0\.(weight|bias)")


def decode(tensors: Tensors, dtype: torch.dtype) -> None:
    """Replaces each quantized weight in `tensors`, and removes its other parts. LLM.int8's become `dtype`."""
    for key in list(tensors):
        if state := _STATE.fullmatch(key):
            tensors[state[1]] = _four_bits(tensors, state[1], key)
        elif key.endswith(".SCB"):
            layer = key.removesuffix(".SCB")
            tensors[f"{layer}.weight"] = _eight_bits(tensors, layer, dtype)


def _four_bits(tensors: Tensors, key: str, state_key: str) -> StoredTensor:
    """The flattened weight is cut into blocks, each with its largest magnitude, by which the levels are scaled."""
    text = bytes(take(tensors, state_key, [torch.uint8]).read().flatten().tolist())
    try:
        state = json.loads(text)
        shape, block, dtype = torch.Size(state["shape"]), int(state["blocksize"]), _DTYPES[state["dtype"]]
        nested = (int(state["nested_blocksize"]), float(state["nested_offset"])) if "nested_offset" in state else None
        if block < 2 or block % 2 or min(shape) < 1 or (nested and nested[0] < 1):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise damaged(key, "has a damaged quant_state") from None
    codes, size = tensors.pop(key, None), -(-shape.numel() // 2)
    # For FSDP's sake, the bytes may be labelled with any dtype.
    if not isinstance(codes, FileTensor) or codes.shape.numel() * codes.dtype.itemsize != size:
        raise damaged(key, f"lacks the {size:,} bytes of codes that its shape of {list(shape)} needs")
    levels = take(tensors, f"{key}.quant_map", shape=[16])
    scales, width = _scales(tensors, key, -(-shape.numel() // block), nested), shape[1:].numel()

    def rows(start: int, stop: int) -> Tensor:
        first, end = start * width // block, -(-stop * width // block)
        packed = codes.bytes(first * block // 2, min(end * block // 2, size))
        packed = torch.nn.functional.pad(packed, (0, (end - first) * block // 2 - len(packed)))
        values = nibble_values(packed, levels.read(), high_first=True).view(-1, block).mul_(scales(first, end)[:, None])
        return values.flatten()[start * width % block :][: (stop - start) * width]

    return decoded(key, shape, dtype, rows)


def _scales(tensors: Tensors, key: str, count: int, nested: tuple[int, float] | None) -> Callable[[int, int], Tensor]:
    """Those of a range of blocks. Under double quantization they are 8-bit codes in blocks, around an offset."""
    if nested is None:
        return take(tensors, f"{key}.absmax", shape=[count]).rows
    block, offset = nested
    codes = take(tensors, f"{key}.absmax", [torch.uint8], [count])
    levels = take(tensors, f"{key}.nested_quant_map", shape=[256])
    peaks = take(tensors, f"{key}.nested_absmax", shape=[math.ceil(count / block)])

    def scales(first: int, end: int) -> Tensor:
        own_peaks = peaks.read()[torch.arange(first, end, device="cpu") // block]
        return levels.read()[codes.rows(first, end).int()] * own_peaks + offset

    return scales


def _eight_bits(tensors: Tensors, layer: str, dtype: torch.dtype) -> StoredTensor:
    """Each row has one scale."""
    codes = take(tensors, key := f"{layer}.weight", [torch.int8])
    peaks = take(tensors, f"{layer}.SCB", shape=codes.shape[:1])
    order = tensors.pop(f"{layer}.weight_format", None)
    if len(codes.shape) != 2 or (order is not None and order.read().any()):
        raise damaged(key, "is not stored by rows, but in the tiles of one kind of GPU")

    def rows(start: int, stop: int) -> Tensor:
        return codes.rows(start, stop) * peaks.rows(start, stop).float()[:, None] * (1 / _LARGEST_INT8)

    return decoded(key, codes.shape, dtype, rows)


def stack_linear_experts(tensors: Tensors) -> None:
    """bitsandbytes takes only linear layers, so Unsloth's gpt-oss has one for each expert, and one in its router."""
    for key in list(tensors):
        if ".router.linear." in key:
            tensors[key.replace(".router.linear.", ".router.")] = tensors.pop(key)
        elif first := _FIRST_EXPERT.fullmatch(key):
            stack, kind = first.groups()
            parts = [tensors.pop(key)]
            while (following := f"{stack}s.{len(parts)}.{kind}") in tensors:
                parts.append(take(tensors, following, shape=parts[0].shape))
            tensors[stack if kind == "weight" else f"{stack}_bias"] = transposed(parts)
