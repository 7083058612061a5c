"""Saves a fully trained model a tensor at a time, with its base's keys and dtypes and the parts that never loaded."""

import copy
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from tinsmith.models.adapters.folder import quantization_of
from tinsmith.models.files.provenance import provenance_of
from tinsmith.models.files.small_files import add_older_keys
from tinsmith.models.files.stored_weights import StoredWeights, conversions, locate_keys, used_rules
from tinsmith.models.files.tensor_files import is_finite, write_shards
from tinsmith.models.layer_names import has_adapter
from tinsmith.models.opening import ModelSource, open_model
from tinsmith.models.streaming import empty_model, quantizable_weights, requantized
from tinsmith.ops.quantization.trainable import as_floats
from tinsmith.optim.rounding import rounded

_BLOCK = re.compile(r".*?\.\d+\.|")  # a name up to its layer's number
_BASE_FILES = "_tinsmith_base_files"


class BaseFiles:
    """How the files of its base hold a model. They stay open, so a run can end although they were moved or deleted."""

    def __init__(self, source: ModelSource, empty: PreTrainedModel, stored: StoredWeights, scheme: str | None) -> None:
        self.stored, self.small_files = stored, source.small_files()
        self.names = locate_keys(empty, stored.shapes)
        self.converted = {key for each in conversions(empty, stored.shapes) for key in each.patterns}
        self._rules = used_rules(empty, stored.shapes)
        self._scheme, only = quantization_of(source.adapter, scheme)
        self._quantized = set(quantizable_weights(empty, self._scheme, source.repository.name, only))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def attach(self, model: PreTrainedModel) -> None:
        """Has `save_model` write the model as these files are laid out, even if it was never loaded from them."""
        vars(model)[_BASE_FILES] = self
        vars(model).setdefault("_weight_conversions", self._rules)  # as transformers' loading leaves them

    def as_stored(self, key: str, tensor: Tensor) -> tuple[str, Tensor]:
        """The key, and the tensor in the dtype that the files have for it."""
        is_loaded = key in self.names or key in self.converted
        if not is_loaded or self.stored.shapes[key] != tensor.shape or not tensor.is_floating_point():
            return key, tensor
        dtype, was_quantized = self.stored.dtypes.get(key, tensor.dtype), self.names.get(key) in self._quantized
        if was_quantized or tensor.dtype not in (dtype, torch.float32):
            # Loading rounded this one. If training then left it alone, as it does a vision tower, that is undone.
            original = self.stored.read(key)
            loaded = original.to(tensor.device).to(tensor.dtype)
            if torch.equal(requantized(loaded, self._scheme) if was_quantized else loaded, tensor):
                return key, original.to(dtype)
        narrowed = rounded(tensor, dtype, dtype)
        return key, narrowed if is_finite(narrowed) else tensor  # bf16 holds values that fp16 does not


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    folder: Path,
    state: Mapping[str, Tensor] | None = None,
    read: Callable[[str], Tensor] | None = None,
) -> None:
    """Writes a model's folder, set to stop generating where training taught it to.

    `state` replaces the model's state dict. For a model on the meta device, `read` gives each tensor of that by name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    base: BaseFiles | None = vars(model).get(_BASE_FILES)
    tensors = state or model.state_dict(keep_vars=True)
    size = sum(each.numel() for each in set(tensors.values())) * model.dtype.itemsize
    named = _under_stored_keys(model, base, tensors, read or (lambda name: as_floats(tensors[name].detach())))
    write_shards(folder, named if base is None else itertools.starmap(base.as_stored, named), size)
    if base is not None:
        base.small_files.write(folder, base.small_files.config_for(model.config), tokenizer)
    else:
        model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)
        add_older_keys(folder)
        tokenizer.save_pretrained(folder)
    save_generation_config(model.generation_config, tokenizer, stop_ids, folder)


def portable_saving(base: Any) -> dict[str, Any]:
    """For `override_methods`: a `save_pretrained` whose config.json has the keys that mlx-lm and Ollama read."""

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        result = base.save_pretrained(self, save_directory, *arguments, **options)
        if options.get("is_main_process", True) and Path(save_directory, CONFIG_NAME).is_file():
            add_older_keys(Path(save_directory))
        return result

    return {"save_pretrained": save_pretrained}


def saving_with_towers(base: Any) -> dict[str, Any]:
    """Likewise, for the text part of a multimodal model: it is saved in its base's class, with the base's towers."""

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        if (known := provenance_of(self)) is None or options.get("state_dict") or has_adapter(self):
            return base.save_pretrained(self, save_directory, *arguments, **options)
        files, state = open_model(known.name, revision=known.revision, towers=True), self.state_dict(keep_vars=True)
        empty = empty_model(files.model_class, files.config, self.dtype)
        layout = BaseFiles(files, empty, files.stored_weights(), None)
        tensors = _under_stored_keys(self, layout, state, lambda name: state[name].detach())
        options |= {"state_dict": dict(tensors), "save_original_format": False}
        result = base.save_pretrained(self, save_directory, *arguments, **options)
        if options.get("is_main_process", True):
            config = layout.small_files.config_for(self.config, self.dtype)
            layout.small_files.write(Path(save_directory), config, tokenizer=None)
        return result

    return {"save_pretrained": save_pretrained}


def _under_stored_keys(
    model: PreTrainedModel, base: BaseFiles | None, state: Mapping[str, Tensor], read: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """First under the base's keys, and then the rest under those that transformers would save."""
    written: set[Tensor] = set()
    if base is not None:
        for key in base.stored.shapes:
            if key in base.names:
                written.add(state[base.names[key]])
                yield key, read(base.names[key])
            elif key not in base.converted:
                yield key, base.stored.read(key)
    blocks = defaultdict(list)
    # Of two tied names, transformers saves the one that the other is tied to.
    for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
        if state[name] not in written:
            written.add(state[name])
            blocks[_BLOCK.findall(name)[0]].append(name)
    for names in blocks.values():  # a conversion may join several tensors of one layer, and it copies them
        # The bytes of quantized experts cannot be cut into a tensor for each.
        whole = [name for name in names if state[name].dtype == torch.uint8 and not name.endswith(".weight")]
        yield from ((name, read(name)) for name in whole)
        converted = revert_weight_conversion(model, {name: read(name) for name in names if name not in whole})
        for key in list(converted):
            yield key, converted.pop(key)


def save_generation_config(
    config: GenerationConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], folder: Path
) -> None:
    """Writes a generation_config.json that stops at these tokens."""
    changed: Any = copy.deepcopy(config)
    if stop_ids:
        if not isinstance(own := config.eos_token_id, list) or set(own) != set(stop_ids):
            changed.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        if config.pad_token_id is None:
            changed.pad_token_id = stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    # `save_pretrained` refuses settings that some published models carry, and that transformers loads.
    changed.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True, keys_to_pop=["compile_config"])
