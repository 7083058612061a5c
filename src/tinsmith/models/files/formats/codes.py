"""What the readers share: small number formats, and the checks on a quantized tensor's parts."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.models.files.stored_tensor import DecodedRows, StoredTensor, Tensors, computed
from tinsmith.models.files.tensor_files import FLOATS, is_finite

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_BYTE_BITS = 8


def damaged(key: str, problem: str) -> UsageError:
    return UsageError(
        f"its quantized {key} {problem}", "fetch the model again, with the config.json that belongs to it"
    )


def take(
    tensors: Tensors, key: str, dtypes: Collection[torch.dtype] = FLOATS.values(), shape: Sequence[int] | None = None
) -> StoredTensor:
    """Removes a part of a quantized tensor from `tensors`. It must be there, in one of these dtypes and this shape."""
    if (part := tensors.pop(key, None)) is None:
        raise damaged(key, "is missing")
    if part.dtype not in dtypes:
        raise damaged(key, f"cannot be {str(part.dtype).removeprefix('torch.')}")
    if shape is not None and list(part.shape) != list(shape):
        raise damaged(key, f"has the shape {list(part.shape)}, where {list(shape)} is needed")
    return part


def decoded(key: str, shape: Sequence[int], dtype: torch.dtype, decode: Callable[[int, int], Tensor]) -> StoredTensor:
    """As `computed`. A damaged scale would spoil a whole block in silence, so the values must be finite."""
    return computed(shape, dtype, lambda start, stop: _finite(key, decode(start, stop).to(dtype)))


def decoded_rows(
    key: str, shape: Sequence[int], dtype: torch.dtype, decode: Callable[..., Tensor], *parts: StoredTensor
) -> DecodedRows:
    """Likewise, where `decode` takes the same rows of each part."""

    def checked(*rows: Tensor) -> Tensor:
        return _finite(key, decode(*rows).to(dtype)).view(len(rows[0]), *shape[1:])

    whole = computed(shape, dtype, lambda start, stop: checked(*(each.rows(start, stop) for each in parts)))
    return DecodedRows(whole.shape, dtype, whole.rows, parts, checked)


def _finite(key: str, values: Tensor) -> Tensor:
    if not is_finite(values):
        raise damaged(key, "holds a value that is not finite")
    return values


def nibble_values(packed: Tensor, levels: Tensor, *, high_first: bool = False) -> Tensor:
    """The flat fp32 values of bytes that each hold two 4-bit indices into `levels`."""
    pairs = torch.cartesian_prod(levels.float(), levels.float())  # for each byte, its high level and its low one
    table = (pairs if high_first else pairs.flip(1)).contiguous().view(torch.int64).flatten()
    return table.index_select(0, packed.flatten().int()).view(torch.float32)


def fp4_values(packed: Tensor) -> Tensor:
    """The same for OCP's E2M1 numbers, the first in the low bits."""
    magnitudes = torch.tensor(_E2M1, dtype=torch.float32, device="cpu")
    return nibble_values(packed, torch.cat([magnitudes, -magnitudes]))


def fp8_values(codes: Tensor, kind: torch.dtype) -> Tensor:
    """In fp32, for bytes that are 8-bit floats of this kind. A table is several times as fast as torch's cast."""
    table = torch.arange(1 << _BYTE_BITS, dtype=torch.uint8, device="cpu").view(kind).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The flat uint8 codes in a little-endian stream of bits."""
    period = math.lcm(bits, _BYTE_BITS)  # after which a code begins with a byte again
    columns, codes = packed.view(torch.uint8).view(-1, period // _BYTE_BITS), []
    for first in range(0, period, bits):
        byte, shift = divmod(first, _BYTE_BITS)
        code = columns[:, byte] >> shift
        if shift + bits > _BYTE_BITS:
            code |= columns[:, byte + 1] << _BYTE_BITS - shift
        codes.append(code & (1 << bits) - 1)
    return torch.stack(codes, 1).flatten()
