"""A model's stored tensors, read one at a time, and the names that they have in a transformers model.

Loading and export see weights only through `StoredWeights`. There, another library's checkpoint looks like one of
floats that transformers saved: formats/ has the readers.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from tinsmith.errors import UsageError
from tinsmith.models.files.folders import read_json
from tinsmith.models.files.formats.published import Published
from tinsmith.models.files.formats.reading import plain_tensors
from tinsmith.models.files.hub import Repository
from tinsmith.models.files.stored_tensor import TensorFile, Tensors
from tinsmith.models.files.tensor_files import FLOATS

_PIECE_ELEMENTS = 1 << 24


class StoredWeights:
    """Nothing is mapped into memory: mapped pages would count against the process until the file is closed."""

    def __init__(
        self, files: Iterable[str | Path], convert: Callable[[Tensors, dict[str, str]], Tensors] | None = None
    ) -> None:
        """`convert` takes the files' tensors and their metadata, and gives the tensors to show in their place."""
        self.paths = [Path(path) for path in files]
        opened = [TensorFile(path) for path in self.paths]
        self._tensors = {key: each for file in opened for key, each in file.tensors().items()}
        if convert is not None and opened:
            self._tensors = convert(self._tensors, opened[0].metadata)
        self.shapes = {key: each.shape for key, each in self._tensors.items()}
        self.dtypes = {key: each.dtype for key, each in self._tensors.items() if each.dtype in FLOATS.values()}
        # Keys of bytes, which is how a quantized layer saves its weight, and quantized experts their stacks.
        self.quantized = {
            key
            for key, each in self._tensors.items()
            if each.dtype == torch.uint8 and key.endswith((".weight", "_proj")) and len(each.shape) == 1
        }

    def read(self, key: str) -> Tensor:
        return self._tensors[key].read()

    def read_onto(self, key: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`read(key).to(device, dtype)`, with only a piece on the host meanwhile: on a Mac, that is the same memory."""
        stored = self._tensors[key]
        step = max(1, _PIECE_ELEMENTS // max(1, stored.shape[1:].numel()))
        if not stored.shape or stored.shape[0] <= step or (device.type, dtype) == ("cpu", stored.dtype):
            return self.read(key).to(device).to(dtype)
        result = torch.empty(stored.shape, dtype=dtype, device=device)
        for start in range(0, len(result), step):
            result[start : start + step] = self.read_rows(key, start, start + step).to(device)
        return result

    def read_rows(self, key: str, start: int, stop: int) -> Tensor:
        """`read(key)[start:stop]`, for which only those rows are read. It is safe on several threads."""
        start, stop, _ = slice(start, stop).indices(self.shapes[key][0])
        return self._tensors[key].rows(start, max(start, stop))

    def unread(self, key: str) -> Any:
        """What transformers takes in place of a tensor, and reads when it gets to it."""
        return self._tensors[key]

    def borrow(self, key: str, other: "StoredWeights", other_key: str) -> None:
        """From now on, `key` is read from the other's files."""
        self.shapes[key], self._tensors[key] = other.shapes[other_key], other._tensors[other_key]


def open_weights(repository: Repository, config: PreTrainedConfig, published: Published | None = None) -> StoredWeights:
    """Fetches a model's safetensors files, and reads their headers. `published` is their format, if not plain."""
    published = published or Published()

    def convert(tensors: Tensors, metadata: dict[str, str]) -> Tensors:
        return plain_tensors(tensors, published, config, saved_by_mlx=metadata.get("format") == "mlx")

    return StoredWeights(_weight_files(repository, config, published), convert)


def _weight_files(repository: Repository, config: PreTrainedConfig, published: Published) -> list[Path]:
    named = getattr(config, "transformers_weights", None)
    names: Sequence[str] = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    paths = [first := repository.fetch_first(*names)]
    if first is not None and first.suffix == ".json":
        names = sorted(set(read_json(first)["weight_map"].values()))
        paths = [repository.fetch_first(name) for name in names]
    # mlx-lm takes whatever files there are. Old ones have no index, and some have that of the model they came from.
    if None in paths and published.library == "MLX":
        for pattern in ("model*.safetensors", "weights*.safetensors"):
            if found := repository.names(pattern):
                names, paths = found, [repository.fetch_first(name) for name in found]
                break
    if None in paths:
        remedy = "Tinsmith never loads pickles (.bin, .pt), so load it once yourself and call save_pretrained"
        raise UsageError(f"it has no {names[paths.index(None)]}", remedy if first is None else "fetch it again")
    return list(filter(None, paths))


def locate_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """The model's name for each key that it takes as stored. Others are joined or split first, or not used."""
    return {key: name for key, name, rule, _ in _destinations(model, keys) if rule is None}


@dataclass
class Conversion:
    """Stored tensors that transformers joins or splits as it loads them, such as the experts of one layer."""

    name: str  # of the first weight that comes of them
    rule: WeightConverter
    patterns: dict[str, str]  # for each key, the rule's pattern that it matches

    def read(self, stored: StoredWeights, model: PreTrainedModel) -> dict[str, Tensor]:
        """Under the model's names."""
        rule: Any = copy.deepcopy(self.rule)
        for key, pattern in self.patterns.items():
            rule.add_tensor(self.name, key, pattern, functools.partial(stored.read, key))
        made = rule.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def conversions(model: PreTrainedModel, keys: Iterable[str]) -> list[Conversion]:
    found: dict[str, Conversion] = {}
    for key, name, rule, pattern in _destinations(model, sorted(keys, key=dot_natural_key)):
        if rule is not None:
            found.setdefault(name, Conversion(name, rule, {})).patterns[key] = pattern
    return list(found.values())


def used_rules(model: PreTrainedModel, keys: Iterable[str]) -> list[Any]:
    """Those of transformers' renamings and conversions that loading these keys applies."""
    list(_destinations(model, keys, rules := get_model_conversion_mapping(model)))
    return [rule for rule in rules if rule.was_used()]


def _destinations(
    model: PreTrainedModel, keys: Iterable[str], rules: Any = None
) -> Iterator[tuple[str, str, Any, Any]]:
    """Each key that the model uses, its name there, and the rule and pattern that convert it, if any do."""
    rules = rules or get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    own = model.state_dict()
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own:
            yield key, name, None if pattern is None else by_pattern[pattern], pattern


def placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory. Unlike a meta tensor, it does not pull what is put beside it off the CPU."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
