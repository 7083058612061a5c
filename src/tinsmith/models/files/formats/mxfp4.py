"""gpt-oss's experts in MXFP4: blocks of 32 E2M1 numbers, each block with a power of two."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.models.files.formats.codes import damaged, decoded, fp4_values, fp8_values, take
from tinsmith.models.files.stored_tensor import StoredTensor, Tensors, transposed

_BLOCK = 32
_BLOCK_BYTES = 16


def decode(tensors: Tensors, dtype: torch.dtype) -> None:
    """Replaces each NAME_blocks and NAME_scales in `tensors` with NAME."""
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        tensors[key] = _stack(tensors, key, dtype)


def _stack(tensors: Tensors, key: str, dtype: torch.dtype) -> StoredTensor:
    """The files have [experts, out, blocks, bytes], and the model [experts, in, out]."""
    codes: Any = take(tensors, f"{key}_blocks", [torch.uint8])
    if len(codes.shape) != 4 or codes.shape[3] != _BLOCK_BYTES or not codes.shape.numel():
        raise damaged(key, f"has blocks of the shape {list(codes.shape)}, which is not that of MXFP4")
    scales: Any = take(tensors, f"{key}_scales", [torch.uint8], codes.shape[:3])
    experts, outputs, blocks = scales.shape

    def expert(index: int) -> StoredTensor:
        def rows(start: int, stop: int) -> Tensor:
            first, end = ((index * outputs + row) * blocks for row in (start, stop))
            powers = fp8_values(scales.bytes(first, end), torch.float8_e8m0fnu)
            return (
                fp4_values(codes.bytes(first * _BLOCK_BYTES, end * _BLOCK_BYTES)).view(-1, _BLOCK).mul_(powers[:, None])
            )

        return decoded(key, (outputs, blocks * _BLOCK), dtype, rows)

    return transposed(list(map(expert, range(experts))))
