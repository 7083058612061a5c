"""Loads a transformers model a tensor at a time, so that no more is ever in memory than the result and one weight.

transformers builds the model around placeholders, which settles its ties, buffers and dtypes; then each is filled.
"""

import copy
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tinsmith.errors import UsageError
from tinsmith.integrations.messages import some_of
from tinsmith.integrations.stored_weights import StoredWeights, locate_keys, placeholder


def empty_model(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """On the meta device. `model_class` may be one of transformers' Auto classes."""
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"):
        model: PreTrainedModel = build(copy.deepcopy(config), dtype=dtype)
    return model


def stream_model(
    empty: PreTrainedModel, stored: StoredWeights, device: torch.device, quantize: str, location: str
) -> PreTrainedModel:
    """A model like the `empty` one, with the stored weights. `location` is theirs, for messages."""
    keys = _deferred_keys(empty, stored)
    expected = empty.state_dict()
    state = {key: stored.unread(key) for key in stored.shapes}
    state |= {key: placeholder(stored.shapes[key], expected[name].dtype) for name, key in keys.items()}
    loaded: Any = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=state,
        dtype=empty.config.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # refused below, by name
    )
    model: PreTrainedModel = loaded[0]
    _check_complete(loaded[1], location)
    model.name_or_path = model.config.name_or_path = location

    aliases = names_by_tensor(model)
    # The largest go first, while the device is still empty.
    for name in sorted(keys, key=lambda name: -expected[name].numel()):
        blank = model.get_parameter_or_buffer(name)
        _assign(model, aliases[name], stored.read(keys[name]).to(device).to(blank.dtype))
    return model.to(device)  # type: ignore[arg-type]


def names_by_tensor(model: nn.Module) -> dict[str, list[str]]:
    """For the name of each parameter and buffer, all the names that the same tensor has."""
    groups = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        groups[id(tensor)].append(name)
    return {name: group for group in groups.values() for name in group}


def _deferred_keys(model: PreTrainedModel, stored: StoredWeights) -> dict[str, str]:
    """By name, the key of each tensor that transformers need not see."""
    aliases = names_by_tensor(model)
    keys = {name: key for key, name in locate_keys(model, stored.shapes).items() if name in aliases}
    # Where both of two tied weights are stored, it compares them to decide whether they are tied after all.
    copies = Counter(aliases[name][0] for name in keys)
    return {name: key for name, key in keys.items() if copies[aliases[name][0]] == 1}


def _check_complete(report: dict[str, Any], location: str) -> None:
    if misfits := sorted(name for name, *_shapes in report["mismatched_keys"]):
        raise UsageError(
            f"{len(misfits)} weights of {location} do not have the shapes that its config.json gives "
            f"({some_of(misfits)}); restore the config.json that was saved with them"
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{location} lacks {len(missing)} of the model's weights, which would start at random "
            f"({some_of(missing)}); give --model a complete model"
        )


def _assign(model: PreTrainedModel, names: list[str], value: Tensor) -> None:
    if isinstance(old := model.get_parameter_or_buffer(names[0]), nn.Parameter):
        value = nn.Parameter(value, requires_grad=old.requires_grad)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)
