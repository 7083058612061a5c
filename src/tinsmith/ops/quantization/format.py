"""Where everything lies in a quantized weight. docs/quantization.md describes the format."""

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
    """Raises `UsageError` unless it is one of `SCHEMES`."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise UsageError(f"the quantization scheme must be 'int8' or 'nf4'; got {scheme!r}")


class QuantizedLayout(NamedTuple):
    """What a quantized weight's header says, from which the place of every byte follows."""

    bits: int
    rows: int
    columns: int

    @classmethod
    def of(cls, quantized: Tensor) -> "QuantizedLayout":
        """Reads and checks the header."""
        is_bytes = quantized.dtype == torch.uint8 and quantized.dim() == 1 and len(quantized) >= _HEADER.size
        header = bytes(quantized[: _HEADER.size].tolist()) if is_bytes else bytes(_HEADER.size)
        magic, version, *fields = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise UsageError("this tensor is not a weight that Tinsmith quantized, or it has been cast or damaged")
        if version > VERSION:
            raise UsageError(
                f"this weight was quantized in format {version}, and this Tinsmith reads up to {VERSION}; upgrade it"
            )
        layout = cls(*fields)
        if version < 1 or layout.bits not in SCHEMES.values() or len(quantized) != layout.size:
            raise UsageError("this quantized weight is damaged: its header and its size disagree; quantize it again")
        return layout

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

    @property
    def trained_size(self) -> int:
        """Of an int8 weight that trains, whose ninth bits follow from the next multiple of 16 bytes on."""
        return self.size + -self.size % 16 + self.blocks * BLOCK // 8

    def ninth_bits(self, trained: Tensor) -> Tensor:
        """A view with a row for each block."""
        return trained[self.size + -self.size % 16 :].view(self.blocks, -1)

    def allocate(self, device: torch.device) -> Tensor:
        """With its header written."""
        quantized = torch.empty(self.size, dtype=torch.uint8, device=device)
        header = _HEADER.pack(_MAGIC, VERSION, *self)
        quantized[: len(header)] = torch.tensor(list(header), dtype=torch.uint8, device="cpu")
        return quantized

    def parts(self, quantized: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the codes and the scales, with a row for each block, and of the groups' grids."""
        _, codes, grids, scales = quantized.split(self._sizes())
        return codes.view(self.blocks, BLOCK * self.bits // 8), scales.view(-1, 1), grids.view(torch.int32)

    def codes(self, quantized: Tensor) -> Tensor:
        return quantized.narrow(0, *self._sizes()[:2])

    def _sizes(self) -> list[int]:
        return [_HEADER.size, self.blocks * BLOCK * self.bits // 8, self.groups * 4, self.blocks]
