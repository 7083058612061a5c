"""A model as one GGUF file, for llama.cpp and the programs that are built on it."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.errors import UsageError, missing_extra
from tinsmith.export import gguf_architecture as architecture
from tinsmith.export.gguf_vocabulary import Vocabulary
from tinsmith.ops.rows import blocks

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFWriter

KINDS = ("f16", "q8_0")

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_READ_BYTES = 1 << 22


class _Slot(NamedTuple):
    """Of a tensor in the file."""

    shape: torch.Size
    encoding: "GGMLQuantizationType"
    offset: int  # from the start of the tensors
    size: int


def check_gguf(config: Any, tokenizer: Any = None) -> None:
    """Raises the UsageError that `write_gguf` would, before any weight has been read."""
    _library()
    architecture.check_architecture(config)
    if tokenizer is not None:
        Vocabulary(tokenizer, config.vocab_size)


def write_gguf(
    path: Path,
    config: Any,
    tokenizer: Any,
    stop_ids: Iterable[int],
    tensors: Iterable[tuple[str, Tensor]],
    kind: str = "f16",
) -> None:
    """`tensors` have transformers' names and may come in any order. None is kept once it has been written.

    The file is read back and checked. A failure leaves it unfinished, so `path` is one that the caller renames later.
    """
    if kind not in KINDS:
        raise UsageError(f"a GGUF file's weights must be f16 or q8_0; got {kind!r}")
    check_gguf(config)
    gguf = _library()
    writer = gguf.GGUFWriter(path, architecture.ARCHITECTURES[config.model_type])
    writer.add_type("model")
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_settings(writer, config)
    Vocabulary(tokenizer, config.vocab_size).add_to(writer, stop_ids)
    plan = architecture.planned_tensors(config)
    if (factors := architecture.rope_factors(config)) is not None:
        plan[architecture.ROPE_FACTORS] = (architecture.ROPE_FACTORS, factors.shape)
        tensors = chain([(architecture.ROPE_FACTORS, factors)], tensors)
    slots = _declare(writer, plan, kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        checksums = _write_tensors(file, start, slots, config, tensors)
        file.truncate(writer.ggml_pad(file.seek(0, os.SEEK_END), writer.data_alignment))
        os.fsync(file.fileno())
        for name, slot in slots.items():
            if _checksum(file, start + slot.offset, slot.size) != checksums[name]:
                raise OSError(errno.EIO, f"{name} reads back differently from how it was written", str(path))


def _library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise missing_extra("writing GGUF", "gguf", "gguf") from None
    return gguf


def _declare(writer: "GGUFWriter", plan: dict[str, tuple[str, torch.Size]], kind: str) -> dict[str, _Slot]:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    slots, offset = {}, 0
    for name, (stored_name, shape) in plan.items():
        # llama.cpp wants norms and biases in fp32, and a block of q8_0 cannot span two rows.
        encoding = GGMLQuantizationType["F32" if len(shape) == 1 else kind.upper()]
        if shape[-1] % GGML_QUANT_SIZES[encoding][0]:
            encoding = GGMLQuantizationType.F16
        block, block_bytes = GGML_QUANT_SIZES[encoding]
        slots[name] = slot = _Slot(shape, encoding, offset, shape.numel() // block * block_bytes)
        writer.add_tensor_info(stored_name, tuple(shape), np.dtype(np.float32), slot.size, encoding)
        offset += writer.ggml_pad(slot.size, writer.data_alignment)
    return slots


def _write_tensors(
    file: BinaryIO, start: int, slots: dict[str, _Slot], config: Any, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, int]:
    """Returns their checksums."""
    checksums: dict[str, int] = {}
    for name, tensor in tensors:
        is_tied_head = name == _HEAD and name not in slots
        slot = slots.get(_EMBEDDING if is_tied_head else name)
        if slot is None or slot.shape != tensor.shape:
            raise architecture.refusal(f"its configuration has no place for {name}, of shape {tuple(tensor.shape)}")
        file.seek(start + slot.offset)
        checksums[name] = 0
        for data in _encoded(name, architecture.arranged(config, name, tensor.detach()), slot.encoding):
            checksums[name] = zlib.crc32(data, checksums[name])
            if not is_tied_head:
                file.write(data)
        del tensor  # or it would still be here while the next is made
    if missing := [name for name in slots if name not in checksums]:
        raise architecture.refusal(f"it lacks {len(missing)} of its tensors, such as {missing[0]}")
    if _HEAD not in slots and checksums.get(_HEAD, checksums[_EMBEDDING]) != checksums[_EMBEDDING]:
        raise architecture.refusal("its configuration ties the head to the embedding, but they differ")
    return checksums


def _encoded(name: str, tensor: Tensor, encoding: "GGMLQuantizationType") -> Iterator[bytes]:
    import gguf

    rows = tensor.view(1, -1) if tensor.dim() == 1 else tensor
    for part in blocks(*rows.shape):
        values = rows[part].cpu().float()
        if not float(values.abs().max()) <= torch.finfo(torch.float16).max:
            raise architecture.refusal(f"{name} holds NaN, or a value too large for fp16")
        yield gguf.quantize(values.contiguous().numpy(), encoding).tobytes()


def _checksum(file: BinaryIO, offset: int, size: int) -> int:
    file.seek(offset)
    checksum = 0
    for done in range(0, size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, size - done)), checksum)
    return checksum
