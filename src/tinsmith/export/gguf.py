"""A model as one GGUF file, for llama.cpp and the programs that are built on it.

llama.cpp's own converter is a script in its repository, which no package installs, and it wants a whole model on disk.
"""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.errors import UsageError, missing_extra
from tinsmith.export import gguf_architecture as architecture
from tinsmith.export.gguf_architecture import EMBEDDING, HEAD, NoGgufError
from tinsmith.export.gguf_kinds import WRITTEN
from tinsmith.export.gguf_vocab import Vocab
from tinsmith.models.families.shared import block
from tinsmith.models.families.spec import Tensors
from tinsmith.ops.rows import blocks

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFWriter

_READ_BYTES = 1 << 22
# As are vectors, and whatever is no weight.
_ALWAYS_WIDE = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")


class _Slot(NamedTuple):
    """A tensor's place in the file."""

    encoding: "GGMLQuantizationType"
    offset: int
    size: int


def check_gguf(config: Any, tokenizer: Any = None, stop_ids: Iterable[int] = ()) -> list[str]:
    """Raises the UsageError that `write_gguf` would, before any weight has been read. Returns warnings."""
    _library()
    return _check(config.get_text_config(), tokenizer, stop_ids)


def describe_missing_gguf(config: Any, tokenizer: Any) -> list[str]:
    """A note, if a result of this model cannot be exported for llama.cpp. It does not need the gguf package."""
    try:
        _check(config.get_text_config(), tokenizer, ())
    except NoGgufError as error:
        return [f"the result cannot be exported as GGUF, for llama.cpp or Ollama: {error.reason}"]
    return []


def _check(config: Any, tokenizer: Any, stop_ids: Iterable[int]) -> list[str]:
    warnings = architecture.check_architecture(config)
    return warnings if tokenizer is None else warnings + Vocab(tokenizer, config, stop_ids).warnings()


def write_gguf(
    path: Path,
    config: Any,
    tokenizer: Any,
    stop_ids: Iterable[int],
    tensors: Iterable[tuple[str, Tensor]],
    kind: str = "f16",
    name: str | None = None,
) -> None:
    """`config` is the text model's, and `tensors` have its names, in any order. None is kept once it has been written.

    The file is read back and checked. A failure leaves it unfinished, so `path` is one that the caller renames later.
    """
    if kind not in WRITTEN:
        raise UsageError(f"a GGUF file is written as one of {', '.join(WRITTEN)}, not as {kind!r}")
    check_gguf(config)
    gguf, vocab = _library(), Vocab(tokenizer, config, stop_ids)
    writer = gguf.GGUFWriter(path, architecture.spec_of(config).architecture)
    writer.add_type("model")
    writer.add_name(vocab.model_name(name or path.stem))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in architecture.settings(config).items():
        adders[type(value)](f"{writer.arch}.{key}", value)
    vocab.add_to(writer)
    expected, extras = architecture.expected_tensors(config), architecture.rope_tensors(config)
    parts = {part: each for item in expected.items() for part, each in architecture.arranged(config, *item).items()}
    slots = _declare(writer, config, parts | extras, kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    slots = {part: slot._replace(offset=start + slot.offset) for part, slot in slots.items()}
    with path.open("r+b") as file:
        checksums = {part: _put(file, slots[part], part, each) for part, each in extras.items()}
        checksums |= _write_tensors(file, slots, config, expected, tensors)
        file.truncate(writer.ggml_pad(file.seek(0, os.SEEK_END), writer.data_alignment))
        os.fsync(file.fileno())
        for part, slot in slots.items():
            if _checksum(file, slot) != checksums[part]:
                raise OSError(errno.EIO, f"{part} reads back differently from how it was written", str(path))


def _library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise missing_extra("writing GGUF", "gguf", "gguf") from None
    return gguf


def _declare(writer: "GGUFWriter", config: Any, parts: dict[str, Tensor], kind: str) -> dict[str, _Slot]:
    """Lists the tensors in the header. Their offsets count from its end, which is not yet known."""
    gguf = _library()
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(known_as, config.num_hidden_layers)
    own_names, slots, offset = architecture.spec_of(config).names, {}, 0
    for part, tensor in parts.items():
        name = part if part.startswith(("blk.", "rope_")) else names.get_name(part, try_suffixes=(".weight", ".bias"))
        name = next((f"{block(part)}.{own}" for end, own in own_names.items() if part.endswith(end)), name)
        if name is None:
            raise NoGgufError(f"llama.cpp has no place for {part}")
        is_wide = tensor.dim() == 1 or name.endswith(_ALWAYS_WIDE) or not name.endswith(".weight")
        encoding = gguf.GGMLQuantizationType["F32" if is_wide else kind.upper()]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[encoding][0]:  # a block cannot span two rows
            encoding = gguf.GGMLQuantizationType.F16
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
        slots[part] = slot = _Slot(encoding, offset, tensor.numel() // block_size * block_bytes)
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), slot.size, encoding)
        offset += writer.ggml_pad(slot.size, writer.data_alignment)
    return slots


def _write_tensors(
    file: BinaryIO, slots: dict[str, _Slot], config: Any, expected: Tensors, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, int]:
    """Returns their checksums."""
    checksums: dict[str, int] = {}
    missing, tied_head = dict.fromkeys(expected), None
    for name, tensor in tensors:
        is_tied_head = name == HEAD and name not in expected
        like = expected.get(EMBEDDING if is_tied_head else name)
        if like is None or like.shape != tensor.shape:
            raise NoGgufError(f"its configuration has no place for {name}, of shape {tuple(tensor.shape)}")
        if is_tied_head:
            tied_head = _put(None, slots[EMBEDDING], name, tensor.detach())
        else:
            parts = architecture.arranged(config, name, tensor.detach())
            checksums |= {part: _put(file, slots[part], name, each) for part, each in parts.items()}
            missing.pop(name, None)
            del parts
        del tensor  # or it would still be here while the next is made
    if missing:
        raise NoGgufError(f"it lacks {len(missing)} of its tensors, such as {next(iter(missing))}")
    if tied_head not in (None, checksums[EMBEDDING]):
        raise NoGgufError("its configuration ties the head to the embedding, but they differ")
    return checksums


def _put(file: BinaryIO | None, slot: _Slot, name: str, tensor: Tensor) -> int:
    """Encodes the tensor into its slot, and returns the checksum. Without a file, nothing is written."""
    checksum, encoding = 0, slot.encoding
    largest = torch.finfo(torch.float32 if encoding.name in ("F32", "BF16") else torch.float16).max
    if file is not None:
        file.seek(slot.offset)
    for rows in tensor.view(*[1] * (3 - tensor.dim()), *tensor.shape):  # an expert at a time
        for part in blocks(*rows.shape):
            values = rows[part].cpu().float()
            if not float(values.abs().max()) <= largest:
                raise NoGgufError(f"{name} holds NaN, or a value too large for {encoding.name.lower()}")
            data = _library().quantize(values.contiguous().numpy(), encoding).tobytes()
            checksum = zlib.crc32(data, checksum)
            if file is not None:
                file.write(data)
    return checksum


def _checksum(file: BinaryIO, slot: _Slot) -> int:
    file.seek(slot.offset)
    checksum = 0
    for done in range(0, slot.size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, slot.size - done)), checksum)
    return checksum
