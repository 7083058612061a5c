"""A model for FSDP2, whose matrices are still in their files. Each process then reads only its own rows of them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.models.deferring import stored_source
from tinsmith.models.files.stored_weights import Conversion, StoredWeights, conversions, locate_keys, placeholder
from tinsmith.models.streaming import StoredShapes, build_around, names_by_tensor, unseen_keys
from tinsmith.nn.deferred import DeferredParameter, Source

_IN_SHARDS = "_tinsmith_loads_in_shards"


def deferred_model(
    empty: PreTrainedModel,
    stored: StoredWeights,
    device: torch.device,
    location: str,
    defer: Callable[[PreTrainedModel], None] | None = None,
) -> PreTrainedModel:
    """A model like the `empty` one. Only its vectors and buffers are read. `defer` is as in `stream_model`."""
    expected = {name: each for name, each in empty.named_parameters(remove_duplicate=False) if each.dim() > 1}
    state, sources = {key: stored.unread(key) for key in stored.shapes}, {}
    for name, key in unseen_keys(empty, stored).items():
        if name in expected:
            state[key] = placeholder(stored.shapes[key], expected[name].dtype)
            sources[name] = stored_source(stored, key, is_table=False)
    for conversion in conversions(empty, stored.shapes):
        made = conversion.read(StoredShapes(stored), empty)  # type: ignore[arg-type]
        # If transformers would convert the results once more, it must be given the parts.
        if made.keys() <= expected.keys() and locate_keys(empty, made) == {name: name for name in made}:
            state = {key: each for key, each in state.items() if key not in conversion.patterns}
            for name, tensor in made.items():
                state[name] = placeholder(tensor.shape, expected[name].dtype)
                sources[name] = Source(functools.partial(_converted, conversion, stored, empty, name), is_table=False)
    model = build_around(empty, state, location)
    vars(model).pop("_weight_conversions", None)  # it has not seen them all; `BaseFiles` knows them
    if defer is not None:
        defer(model)
    aliases = names_by_tensor(model)
    for name, source in sources.items():
        if not isinstance(weight := model.get_parameter(name), DeferredParameter):
            deferred = DeferredParameter.like(weight, source, device)
            for owner, _, attribute in (alias.rpartition(".") for alias in aliases[name]):
                setattr(model.get_submodule(owner), attribute, deferred)
    model.to(device)
    return model


def expect_shards(model: nn.Module) -> None:
    """Tells the planner that the real model is never whole in one process."""
    vars(model)[_IN_SHARDS] = True


def loads_in_shards(model: nn.Module) -> bool:
    return _IN_SHARDS in vars(model)


def _converted(conversion: Conversion, stored: StoredWeights, empty: PreTrainedModel, name: str, rows: slice) -> Tensor:
    """It is whole on the host for a moment."""
    return conversion.read(stored, empty)[name][rows].contiguous()
