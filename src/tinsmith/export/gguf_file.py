"""A GGUF file whose tensors are declared first, and then written one at a time in any order."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.export.gguf_kinds import WRITTEN
from tinsmith.models.families.spec import Keys
from tinsmith.ops.rows import blocks

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

_READ_BYTES = 1 << 22


class NoGgufError(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"this model cannot be written as GGUF: {reason}", Phrase("export it with {format:hf}"))
        self.reason = reason


class _Slot(NamedTuple):
    """A tensor's place in the file, from the end of the header."""

    encoding: "GGMLQuantizationType"
    offset: int
    size: int


def library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise missing_extra("writing GGUF", "gguf", "gguf") from None
    return gguf


class GgufFile:
    """A failure leaves it unfinished, so `path` is one that the caller renames later."""

    def __init__(self, path: Path, architecture: str, role: str, name: str, kind: str) -> None:
        if kind not in WRITTEN:
            raise UsageError(f"a GGUF file is written as one of {', '.join(WRITTEN)}, not as {kind!r}")
        gguf = library()
        self.writer = gguf.GGUFWriter(path, architecture)
        self.writer.add_type(role)
        self.writer.add_name(name)
        self.writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
        self.writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.checksums: dict[str, int] = {}
        self._path, self._kind = path, kind
        self._slots: dict[str, _Slot] = {}
        self._start = self._length = 0
        self._file: BinaryIO

    def add_settings(self, settings: Keys) -> None:
        """Their keys lack the architecture in front."""
        writer = self.writer
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in settings.items():
            adders[type(value)](f"{writer.arch}.{key}", value)

    def declare(self, name: str, like: Tensor, *, is_wide: bool) -> None:
        gguf = library()
        encoding = gguf.GGMLQuantizationType["F32" if is_wide else self._kind.upper()]
        if like.shape[-1] % gguf.GGML_QUANT_SIZES[encoding][0]:  # a block cannot span two rows
            encoding = gguf.GGMLQuantizationType.F16
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
        self._slots[name] = slot = _Slot(encoding, self._length, like.numel() // block_size * block_bytes)
        self.writer.add_tensor_info(name, tuple(like.shape), np.dtype(np.float32), slot.size, encoding)
        self._length += self.writer.ggml_pad(slot.size, self.writer.data_alignment)

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Every tensor is `put` within it. They are then read back and checked."""
        with contextlib.closing(self.writer) as writer:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        self._start = writer.ggml_pad(self._path.stat().st_size, writer.data_alignment)
        with self._path.open("r+b") as self._file:
            yield
            self._file.truncate(self._start + self._length)
            os.fsync(self._file.fileno())
            for name, slot in self._slots.items():
                if self._read_checksum(slot) != self.checksums[name]:
                    raise OSError(errno.EIO, f"{name} reads back differently from how it was written", str(self._path))

    def put(self, name: str, tensor: Tensor, source: str) -> None:
        """`source` is what an error calls the tensor."""
        self._file.seek(self._start + self._slots[name].offset)
        self.checksums[name] = self.encode(name, tensor, source, self._file)

    def encode(self, name: str, tensor: Tensor, source: str, target: BinaryIO | None = None) -> int:
        """Returns the checksum that the tensor has under this name."""
        checksum, encoding = 0, self._slots[name].encoding
        largest = torch.finfo(torch.float32 if encoding.name in ("F32", "BF16") else torch.float16).max
        for rows in tensor.view(*[1] * (3 - tensor.dim()), *tensor.shape).flatten(2):  # an expert at a time
            for part in blocks(*rows.shape):
                values = rows[part].cpu().float()
                if not float(values.abs().max()) <= largest:
                    raise NoGgufError(f"{source} holds NaN, or a value too large for {encoding.name.lower()}")
                data = library().quantize(values.contiguous().numpy(), encoding).tobytes()
                checksum = zlib.crc32(data, checksum)
                if target is not None:
                    target.write(data)
        return checksum

    def _read_checksum(self, slot: _Slot) -> int:
        self._file.seek(self._start + slot.offset)
        checksum = 0
        for done in range(0, slot.size, _READ_BYTES):
            checksum = zlib.crc32(self._file.read(min(_READ_BYTES, slot.size - done)), checksum)
        return checksum
