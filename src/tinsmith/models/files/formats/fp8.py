"""FP8 weights with a scale for each block (Qwen, DeepSeek), for each row (compressed-tensors) or for all (Mistral)."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from tinsmith.models.files.formats.codes import damaged, decoded, fp8_values, take
from tinsmith.models.files.stored_tensor import StoredTensor, Tensors
from tinsmith.models.files.tensor_files import FLOATS

_KINDS = (torch.float8_e4m3fn, torch.float8_e5m2)
_POWERS = (torch.uint8, torch.float8_e8m0fnu)  # scales that are powers of two
_SCALE_ENDS = ("_scale_inv", "_scale")  # whatever their names say, both multiply
# With these a server quantizes its activations and its cache, which stay in 16 bits here.
_FOR_ACTIVATIONS = re.compile(r"(?:[._](?:activation|input|output)|\.(?:[qkv]|kv|prob))_(?:scale|scale_ub|zero_point)$")


def decode(tensors: Tensors, dtype: torch.dtype, block: Sequence[int] | None) -> None:
    """Replaces each FP8 tensor, and removes the scales. `block` is the rows and columns under one, if known."""
    for key in [key for key, each in tensors.items() if each.dtype in _KINDS and not key.endswith("_zero_point")]:
        if (zero := tensors.pop(f"{key}_zero_point", None)) is not None and zero.read().float().any():
            raise damaged(key, "has a zero point, which FP8 weights do not")
        scale_key = next((key + end for end in _SCALE_ENDS if key + end in tensors), key + _SCALE_ENDS[0])
        tensors[key] = _scaled(key, tensors[key], take(tensors, scale_key, (*FLOATS.values(), *_POWERS)), dtype, block)
    for key in list(filter(_FOR_ACTIVATIONS.search, tensors)):
        del tensors[key]


def _scaled(
    key: str, codes: StoredTensor, scales: StoredTensor, dtype: torch.dtype, block: Sequence[int] | None
) -> StoredTensor:
    """`codes` is a matrix, or a stack of them."""
    axes = len(codes.shape)
    grid = (1,) * axes if scales.shape.numel() == 1 else (*scales.shape, *(1,) * (axes - len(scales.shape)))
    if axes < 2 or len(grid) != axes:
        raise damaged(key, f"has the shape {list(codes.shape)}, and scales of the shape {list(scales.shape)}")
    stated = (*(None,) * (axes - 2), *(block or (None, None)))
    spans = [_span(key, *each) for each in zip(codes.shape, grid, stated, strict=True)]

    def rows(start: int, stop: int) -> Tensor:
        first, end = start // spans[0], -(-stop // spans[0])
        own = scales.rows(first, end) if scales.shape else scales.read()
        own = fp8_values(own, torch.float8_e8m0fnu) if own.dtype in _POWERS else own.float()
        own = own.view(-1, *grid[1:])
        for axis in range(1, axes):
            if grid[axis] > 1:
                own = own.repeat_interleave(spans[axis], axis).narrow(axis, 0, codes.shape[axis])
        own = own[torch.arange(start, stop, device="cpu") // spans[0] - first]
        return fp8_values(codes.rows(start, stop), codes.dtype).mul_(own)

    return decoded(key, codes.shape, dtype, rows)


def _span(key: str, length: int, count: int, stated: int | None) -> int:
    """How many of an axis's `length` elements lie under each of its `count` scales. The last block may be short."""
    if stated and -(-length // stated) == count:
        return stated
    if count in (1, length) or (count and not stated and length % count == 0):
        return length // count
    blocks = f"in blocks of {stated}" if stated else "in equal blocks"
    raise damaged(key, f"has {count} scales along an axis of {length}, which do not cover it {blocks}")
