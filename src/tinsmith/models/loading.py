"""Loads the weights of a model that has been opened, with its adapter. `tinsmith.from_pretrained` does both."""

import copy
import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tinsmith import devices
from tinsmith.errors import Phrase, Setting, UsageError, renaming
from tinsmith.models.adapters.folder import QUANTIZATIONS, check_base
from tinsmith.models.adapters.recording import record_when_saved
from tinsmith.models.adapters.resizing import borrow_resized
from tinsmith.models.deferring import defer_tables
from tinsmith.models.files.folders import local_folder
from tinsmith.models.files.provenance import Provenance, identify, remember
from tinsmith.models.files.stored_weights import StoredWeights, locate_keys
from tinsmith.models.opening import ModelSource, ModelUnavailableError, explaining_failures, open_source
from tinsmith.models.quantized import declare_quantized
from tinsmith.models.saving import BaseFiles, portable_saving
from tinsmith.models.sharded_loading import deferred_model, expect_shards
from tinsmith.models.streamed_loading import Blocks, Streaming
from tinsmith.models.streaming import empty_model, quantize_weights, stream_model
from tinsmith.nn.deferred import one_at_a_time
from tinsmith.nn.instances import override_methods
from tinsmith.ops.quantization import QuantizedLayout

_HUB_OPTIONS = ("revision", "token", "cache_dir")


def from_pretrained(
    location: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: str | torch.device | None = None,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> PreTrainedModel:
    """Loads a transformers model a tensor at a time, and quantizes each weight as it is read.

    Args:
        location: A name on the Hub, or the folder of a model, an adapter or a run.
        quantize: "int8", "nf4" or "none". None is as the adapter was trained, or keeps the values that were saved.
        dtype: Of what is not quantized: a dtype or its name. None and "auto" are the adapter's, or else the model's.
        device: None is what `tinsmith.device()` gives.
        model_class: One of transformers' model classes or Auto classes.
        **options: The Hub's `revision`, `token` and `cache_dir`, and values for the configuration, as `num_labels`.

    Returns:
        The model in evaluation mode. An adapter is in its layers, frozen, with no wrapper around the model.
        If it is quantized, a large untied embedding stays in its file until it trains or its `weight` is read.

    Raises:
        UsageError: An argument is invalid, the files are missing, damaged, pickled or in a format that is not read,
            or an adapter's base has changed since its training.
    """
    if quantize not in (None, *QUANTIZATIONS):
        raise UsageError(Phrase("from_pretrained: {quantize} must be 'int8', 'nf4' or 'none'; got {!r}", quantize))
    dtype = options.pop("torch_dtype", None) or dtype  # as transformers used to call it
    wanted = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if wanted not in (None, "auto") and not isinstance(wanted, torch.dtype):
        raise UsageError(Phrase("from_pretrained: {dtype} must be one of torch's, its name or 'auto'; got {!r}", dtype))
    target, hub = devices.device(device), {key: options.pop(key) for key in _HUB_OPTIONS if key in options}

    def override(_name: str, config: PreTrainedConfig) -> None:
        for key, value in options.items():
            if not hasattr(config, key):
                raise UsageError(Phrase("from_pretrained: {} is no option, nor in the configuration", Setting(key)))
            setattr(config, key, value)

    with renaming(model="location"):
        source = open_source(os.fspath(local_folder(location) or location), model_class, override, None, **hub)
        trained_as = source.adapter and source.adapter.dtype
        chosen: Any = wanted if isinstance(wanted, torch.dtype) else trained_as or source.config.dtype or torch.float32
        is_quantized = source.scheme(quantize) != "none"
        model = load_weights(source, chosen, target, quantize, identified=True, tables_on_disk=is_quantized)
    record_when_saved(model, trained_as or model.dtype)
    declare_quantized(model)
    override_methods(model, portable_saving)
    return model


def load_weights(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    quantize: str | None = None,
    *,
    trainable: bool = False,
    identified: bool = False,
    tables_on_disk: bool = True,
    sharded: bool = False,
    streaming: Streaming | None = None,
) -> PreTrainedModel:
    """The model in evaluation mode, with its adapter if it has one. For the meta device no weights are read.

    A `quantize` of None is what the adapter was trained on. An `identified` model knows its `Provenance`, for the
    record of an adapter. A `trainable` one does too, and keeps its `BaseFiles` for `save_model`.
    `tables_on_disk` defers the large untied embeddings. For a model that will be `sharded`, all matrices are deferred.
    With `streaming`, some of its blocks may stay on disk, and are frozen.
    """
    adapter = source.adapter
    with explaining_failures(source.location):
        empty = empty_model(source.model_class, source.config, dtype).eval()
    scheme, only = source.quantization(empty, quantize)

    def as_planned(meta: Any, stored: StoredWeights | None) -> None:
        held_as, names = _saved_quantization(stored, meta) if stored and stored.quantized else (scheme, only)
        quantize_weights(meta, held_as, source.repository.name, names)
        if tables_on_disk:
            defer_tables(meta, None, torch.device("meta"))

    if device.type == "meta":
        model: PreTrainedModel = empty
        as_planned(model, _local_weights(source) if scheme == "none" and not sharded else None)
        if sharded:
            expect_shards(model)
    else:
        stored = source.stored_weights()
        planned = functools.partial(as_planned, stored=stored if scheme == "none" else None)
        blocks = streaming.choose(empty, planned, stored.paths) if streaming else None
        provenance = _check_weights(source, stored, empty, identified or trainable, blocks)
        # Another dtype would give other codes than the adapter learnt. Further training records its own.
        quantized_from = source.quantized_from if adapter is None or trainable else adapter.dtype
        defer = functools.partial(defer_tables, stored=stored, device=device) if tables_on_disk else None
        if sharded and scheme == "none" and not stored.quantized:
            model = deferred_model(empty, stored, device, source.repository.name, defer)
        else:
            name = source.repository.name
            model = stream_model(empty, stored, device, scheme, name, quantized_from, only, defer, blocks)
        if provenance is not None:
            remember(model, provenance)
        if trainable:
            BaseFiles(source, empty, stored, quantize).attach(model)
    if adapter is not None:
        from tinsmith.models.adapters.injection import load_adapter  # peft takes seconds to import

        with one_at_a_time(model):
            load_adapter(model, adapter, trainable=trainable)
    if source.generation_config is not None and model.can_generate():
        model.generation_config = copy.deepcopy(source.generation_config)
    return model


def _local_weights(source: ModelSource) -> StoredWeights | None:
    """Those of a folder, which a quantized model may have saved. Nothing is fetched for a plan."""
    if Path(source.repository.name).is_dir() and not source.published.library:
        with suppress(ModelUnavailableError):  # a plan needs no weights
            return source.stored_weights()
    return None


def _saved_quantization(stored: StoredWeights, empty: PreTrainedModel) -> tuple[str, tuple[str, ...]]:
    """The scheme and the names of the weights that are stored as Tinsmith quantized them."""
    smallest = min(stored.quantized, key=lambda key: stored.shapes[key].numel())
    return QuantizedLayout.of(stored.read(smallest)).scheme, tuple(locate_keys(empty, stored.quantized).values())


def open_checked_weights(
    source: ModelSource, empty: PreTrainedModel, *, identified: bool = False
) -> tuple[StoredWeights, Provenance | None]:
    """The stored weights for the `empty` model. Under an adapter, they must be those that it was trained on."""
    stored = source.stored_weights()
    return stored, _check_weights(source, stored, empty, identified)


def _check_weights(
    source: ModelSource, stored: StoredWeights, empty: PreTrainedModel, identified: bool, blocks: Blocks | None = None
) -> Provenance | None:
    adapter, provenance = source.adapter, None
    if identified or (adapter and adapter.fingerprint):
        provenance = identify(
            source.repository.name, stored.paths, source.config, blocks.fingerprint if blocks else None
        )
        if adapter is not None:
            check_base(adapter, provenance.fingerprint)
    if adapter is not None:
        borrow_resized(stored, empty, adapter)
    return provenance


def checkpoint_activations(model: Any) -> None:
    """Has a transformers model keep only each layer's input, and recompute the layer in the backward pass."""
    # Later versions of transformers have renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def keep_activations(layers: Sequence[Any], count: int) -> None:
    """Of these checkpointed layers, the last `count` are not recomputed. Backward frees their activations first."""
    for place, layer in enumerate(reversed(layers)):
        layer.gradient_checkpointing = place >= count
