"""Leaves a model's large embedding tables in its files. A step needs only the rows of its tokens."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.errors import KernelUnavailableError, UsageError
from tinsmith.models.files.stored_tensor import DecodedRows, FileTensor, StoredTensor, TensorFile
from tinsmith.models.files.stored_weights import StoredWeights, locate_keys
from tinsmith.native import library
from tinsmith.nn.deferred import DeferredParameter, Source, keep_deferred

# A lookup on disk waits for the device, which a table of positions or of token types is too small to pay for.
LEAST_TABLE_ELEMENTS = 1 << 23


def defer_tables(model: PreTrainedModel, stored: StoredWeights | None, device: torch.device) -> None:
    """For a model whose weights have not been read yet. Without `stored` it is on the meta device, for a plan."""
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    keys = {} if stored is None else {name: key for key, name in locate_keys(model, stored.shapes).items()}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Embedding) or layer.max_norm is not None:
            continue
        if owners[id(layer.weight)] > 1 or layer.weight.numel() < LEAST_TABLE_ELEMENTS:
            continue
        source = stored_source(stored, key) if stored and (key := keys.get(f"{name}.weight")) else None
        if stored is None or (source is not None and source.gather is not None):
            layer.weight = DeferredParameter.like(layer.weight, source, device)
            keep_deferred(layer)


def stored_source(stored: StoredWeights, key: str, *, is_table: bool = True) -> Source:
    """It can gather rows if the file has them as they are, or quantized each by itself, as MLX's are."""
    tensor = stored.unread(key)
    rows = _gathering(tensor)

    def read(part: slice) -> Tensor:
        start, stop, _ = part.indices(tensor.shape[0])
        if isinstance(rows, _FileRows):
            return rows(torch.arange(start, max(start, stop), device="cpu"))
        return stored.read_rows(key, start, stop)

    return Source(read, rows, is_table)


def _gathering(tensor: StoredTensor) -> Callable[[Tensor], Tensor] | None:
    if isinstance(tensor, FileTensor) and (file := _row_file(tensor.file)):
        return _FileRows(file, tensor)
    if isinstance(tensor, DecodedRows) and None not in (parts := list(map(_gathering, tensor.parts))):
        return lambda indices: tensor.decode(*(part(indices) for part in filter(None, parts)))
    return None


class _RowFile:
    """csrc/disk/row_file.h"""

    def __init__(self, file: TensorFile) -> None:
        self.handle = library.ops()._rows_open(file.descriptor, str(file.path))
        weakref.finalize(self, library.ops()._rows_close, self.handle).atexit = False


_OPENED: weakref.WeakKeyDictionary[TensorFile, _RowFile] = weakref.WeakKeyDictionary()


def _row_file(file: TensorFile) -> _RowFile | None:
    try:
        return _OPENED[file] if file in _OPENED else _OPENED.setdefault(file, _RowFile(file))
    except KernelUnavailableError:
        return None


class _FileRows:
    def __init__(self, file: _RowFile, tensor: FileTensor) -> None:
        self._file, self._tensor = file, tensor

    def __call__(self, indices: Tensor) -> Tensor:
        tensor = self._tensor
        rows = torch.empty((len(indices), *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")
        gather: Any = library.ops()._rows_gather.default
        try:
            gather(self._file.handle, tensor.offset, tensor.shape[0], indices, rows)
        except RuntimeError as error:
            cause = f"some of the model's weights stay in its files, and can no longer be read: {error}"
            raise UsageError(cause, "restore that file, and load the model again") from None
        return rows
