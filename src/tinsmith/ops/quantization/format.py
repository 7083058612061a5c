"""Where everything lies in a packed weight. docs/quantization.md describes the format."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.errors import UsageError

SCHEMES = {"int8": 8, "nf4": 4}  # and the bits of a code
VERSION = 1
BLOCK = 64  # weights that share a scale
GROUP_BLOCKS = 32  # blocks whose scales share a grid
GROUP = GROUP_BLOCKS * BLOCK

_MAGIC = b"TSQW"
_HEADER = struct.Struct("<4sHHII")  # magic, version, bits, rows, columns


def check_scheme(scheme: str) -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise UsageError(f"the quantisation scheme must be 'int8' or 'nf4'; got {scheme!r}")


class Packing(NamedTuple):
    bits: int
    rows: int
    columns: int

    @classmethod
    def of(cls, packed: Tensor) -> "Packing":
        """Reads and checks the header."""
        is_bytes = packed.dtype == torch.uint8 and packed.dim() == 1 and len(packed) >= _HEADER.size
        header = bytes(packed[: _HEADER.size].tolist()) if is_bytes else bytes(_HEADER.size)
        magic, version, *fields = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise UsageError("this tensor is not a weight that Tinsmith packed, or it has been cast or damaged")
        if version > VERSION:
            raise UsageError(
                f"this weight was packed in format {version}, and this Tinsmith reads up to {VERSION}; upgrade it"
            )
        packing = cls(*fields)
        if version < 1 or packing.bits not in SCHEMES.values() or len(packed) != packing.size:
            raise UsageError("this packed weight is damaged: its header and its size disagree; quantise it again")
        return packing

    @property
    def scheme(self) -> str:
        return next(name for name, bits in SCHEMES.items() if bits == self.bits)

    @property
    def blocks(self) -> int:
        return -(-self.rows * self.columns // BLOCK)

    @property
    def groups(self) -> int:
        return -(-self.rows * self.columns // GROUP)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(self._sizes())

    def allocate(self, device: torch.device) -> Tensor:
        """With its header written."""
        packed = torch.empty(self.size, dtype=torch.uint8, device=device)
        header = _HEADER.pack(_MAGIC, VERSION, *self)
        packed[: len(header)] = torch.tensor(list(header), dtype=torch.uint8, device="cpu")
        return packed

    def parts(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the codes and the scales, with a row for each block, and of the groups' grids."""
        _, codes, grids, scales = packed.split(self._sizes())
        return codes.view(self.blocks, BLOCK * self.bits // 8), scales.view(-1, 1), grids.view(torch.int32)

    def _sizes(self) -> list[int]:
        return [_HEADER.size, self.blocks * BLOCK * self.bits // 8, self.groups * 4, self.blocks]
