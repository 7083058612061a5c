"""A fully trained model as its base's files hold it: the same keys and dtypes, and the parts that were never loaded."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from tinsmith.models.files.rounding import is_finite, rounded
from tinsmith.models.files.small_files import SmallFiles
from tinsmith.models.files.stored_weights import StoredWeights, conversions, locate_keys
from tinsmith.models.streaming import names_by_tensor, requantized

_BLOCK = re.compile(r".*?\.\d+\.|")


@dataclass(frozen=True, eq=False)
class Origin:
    """The files that a model was loaded from. They stay open, so a run can end although they were moved or deleted."""

    stored: StoredWeights
    small_files: SmallFiles
    names: dict[str, str]  # the model's name for each key that it takes as stored
    converted: frozenset[str]  # keys that transformers joined or split, such as those of single experts
    packed: frozenset[str]  # names of the weights that were quantized as they were read
    scheme: str

    @classmethod
    def of(
        cls, empty: PreTrainedModel, stored: StoredWeights, small_files: SmallFiles, packed: set[str], scheme: str
    ) -> Self:
        converted = frozenset(key for each in conversions(empty, stored.shapes) for key in each.patterns)
        return cls(stored, small_files, locate_keys(empty, stored.shapes), converted, frozenset(packed), scheme)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def trained_tensors(model: PreTrainedModel, origin: Origin) -> Iterator[tuple[str, Tensor]]:
    """On the CPU, one at a time."""
    state, aliases = model.state_dict(), names_by_tensor(model)
    for key in origin.stored.shapes:
        if key in origin.names:
            yield key, _as_stored(state[origin.names[key]], key, origin)
        elif key not in origin.converted:
            yield key, origin.stored.read(key)
    written = {alias for name in origin.names.values() for alias in aliases.get(name, [name])}
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in state:
        if name not in written:
            written.update(aliases.get(name, ()))
            blocks[_BLOCK.findall(name)[0]][name] = state[name]
    for block in blocks.values():  # converting copies, so not all at once
        for key, tensor in revert_weight_conversion(model, block).items():
            yield key, _as_stored(tensor, key, origin)


def _as_stored(tensor: Tensor, key: str, origin: Origin) -> Tensor:
    stored = origin.stored
    dtype = stored.dtypes.get(key, tensor.dtype)
    if stored.shapes.get(key) == tensor.shape and tensor.is_floating_point():
        was_packed = origin.names.get(key) in origin.packed
        if was_packed or tensor.dtype not in (dtype, torch.float32):
            # Loading rounded this one. If training then left it alone, as it does a vision tower, that is undone.
            original = stored.read(key)
            loaded = original.to(tensor.device).to(tensor.dtype)
            if torch.equal(requantized(loaded, origin.scheme) if was_packed else loaded, tensor):
                return original.to(dtype)
        if is_finite(narrowed := rounded(tensor, dtype, dtype)):  # bf16 holds values that fp16 does not
            tensor = narrowed
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
