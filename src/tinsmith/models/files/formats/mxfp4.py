"""gpt-oss's experts in MXFP4: blocks of 32 E2M1 numbers, each block with a power of two."""

import torch
from torch import Tensor

from tinsmith.models.files.formats.codes import damaged, decoded, fp4_values, fp8_values, take
from tinsmith.models.files.stored_tensor import StoredTensor, Tensors

_BLOCK = 32


def decode(tensors: Tensors, dtype: torch.dtype) -> None:
    """Replaces each NAME_blocks and NAME_scales in `tensors` with NAME."""
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        tensors[key] = _stack(tensors, key, dtype)


def _stack(tensors: Tensors, key: str, dtype: torch.dtype) -> StoredTensor:
    """The files have [experts, out, blocks, bytes], and the model [experts, in, out]."""
    codes = take(tensors, f"{key}_blocks", [torch.uint8])
    if len(codes.shape) != 4 or codes.shape[3] != _BLOCK // 2:
        raise damaged(key, f"has blocks of the shape {list(codes.shape)}, which is not that of MXFP4")
    scales = take(tensors, f"{key}_scales", [torch.uint8], codes.shape[:3])
    experts, outputs, blocks = scales.shape

    def rows(start: int, stop: int) -> Tensor:
        powers = fp8_values(scales.rows(start, stop), torch.float8_e8m0fnu).view(-1, 1)
        values = fp4_values(codes.rows(start, stop)).view(-1, _BLOCK).mul_(powers)
        return values.view(stop - start, outputs, -1).mT

    return decoded(key, (experts, blocks * _BLOCK, outputs), dtype, rows)
