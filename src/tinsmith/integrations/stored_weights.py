"""A model's safetensors files, read a tensor at a time, and the places that their tensors have in a model."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from tinsmith.integrations.downloads import fetch_first


class StoredWeights:
    """Nothing is mapped into memory: mapped pages would count against the process until the file is closed."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self.packed: set[str] = set()  # keys of bytes, which is how a quantised layer saves its weight
        self._files: dict[str, Any] = {}
        for path in files:
            file = safe_open(path, framework="pt", backend="pread")
            for key in file.offset_keys():
                entry = file.get_slice(key)
                self.shapes[key], self._files[key] = torch.Size(entry.get_shape()), file
                if entry.get_dtype() == "U8" and key.endswith(".weight") and len(self.shapes[key]) == 1:
                    self.packed.add(key)

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def unread(self, key: str) -> Any:
        """What transformers takes in place of a tensor, and reads when it gets to it."""
        return self._files[key].get_slice(key)


def open_weights(location: str, config: PreTrainedConfig, *, cached_only: bool) -> StoredWeights:
    """From a folder or the Hub."""

    def fetch(*names: str) -> Path:
        if (path := fetch_first(location, names, cached_only=cached_only)) is None:
            raise OSError(f"there is no file named {names[0]}")
        return path

    named = getattr(config, "transformers_weights", None)
    path = fetch(named) if named else fetch(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    if path.suffix != ".json":
        return StoredWeights([path])
    shards = set(json.loads(path.read_text(encoding="utf-8"))["weight_map"].values())
    return StoredWeights(map(fetch, sorted(shards)))


def locate_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """The model's name for each key that it takes as stored. Others are joined or split first, or not used."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own, names = model.state_dict(), {}
    for key in keys:
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, converted = key, None
        if name in own and converted is None:
            names[key] = name
    return names


def placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory. Unlike a meta tensor, it does not pull what is put beside it off the CPU."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
