"""The language model that a run trains: its weights, quantized or not, and its adapter."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinsmith.models import from_scratch
from tinsmith.models.adapters.folder import CONFIG as ADAPTER_CONFIG
from tinsmith.models.int8_training import hold_as_int8
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import ModelFiles, open_model
from tinsmith.models.saving import save_generation_config, save_model
from tinsmith.models.streamed_loading import Streaming
from tinsmith.models.streaming import empty_model, quantize_weights
from tinsmith.nn.deferred import one_at_a_time
from tinsmith.runs.adapters import adapter_options, check_continuation, quantization_scheme
from tinsmith.runs.checkpoint import Manifest
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.locating import locate_model
from tinsmith.runs.settings import SMALL_LLAMA, Settings

# peft takes seconds to import, so the modules that need it are imported only by a run with an adapter.


def open_files(settings: Settings, resumed: Manifest | None = None) -> ModelFiles:
    files = _open_files(settings, resumed)
    if resumed is None:
        return files
    return replace(files, quantizes_experts="experts" in resumed.fingerprints, trained=tuple(resumed.tensors))


def _open_files(settings: Settings, resumed: Manifest | None) -> ModelFiles:
    if settings.from_scratch:
        return from_scratch.open_config(None if settings.model == SMALL_LLAMA else settings.model)
    # A run that began with a multimodal model's towers in memory has them, or their adapters, in its checkpoints.
    towers = resumed is not None and "towers" not in resumed.fingerprints
    files = open_model(locate_model(settings.model), revision=resumed.revision if resumed else None, towers=towers)
    if files.adapter is not None and (settings.method != "full" or settings.trains_int8):
        check_continuation(settings, files.adapter, lambda: empty_model(files.model_class, files.config, torch.float32))
    return files


def open_configuration(settings: Settings) -> ModelFiles:
    """Enough to build the model on the meta device. It may be a bare config.json, with no tokenizer."""
    location = settings.model
    if not settings.from_scratch and not os.path.isfile(location):  # noqa: PTH113 (pathlib's raises on a long name)
        location = locate_model(location)
    if settings.from_scratch or Path(location, ADAPTER_CONFIG).is_file():
        return open_files(settings)
    return from_scratch.open_config(location)


def asked_scheme(settings: Settings, files: ModelFiles) -> str | None:
    """Unasked, another library's quantized base stays quantized only where it is frozen and not sharded."""
    needs_floats = settings.method == "full" or settings.parallel == "fsdp"
    if settings.trains_int8:
        return "none"
    return settings.quantize or ("none" if needs_floats and files.trained_scheme is None else None)


def build_model(
    settings: Settings,
    files: ModelFiles,
    dtype: torch.dtype,
    device: torch.device,
    *,
    sharded: bool = False,
    streaming: Streaming | None = None,
) -> PreTrainedModel:
    """On the meta device it has the same layers and sizes, and no weights are read.

    If it will be `sharded`, its matrices stay in their files until then, unless an adapter must be merged into them.
    Likewise until they are made int8 weights that train.
    """
    if settings.from_scratch:
        model = from_scratch.fresh_model(files, dtype, device, settings.seed)
        scheme, only = files.quantization(model, asked_scheme(settings, files) or "none")
        quantize_weights(model, scheme, files.location, only)
    else:
        is_full = settings.method == "full"
        options = {
            "tables_on_disk": not is_full,
            "sharded": settings.trains_int8 or (sharded and not (is_full and files.adapter)),
        }
        model = load_weights(
            files, dtype, device, asked_scheme(settings, files), trainable=True, streaming=streaming, **options
        )
    if settings.method == "full" and (files.adapter is not None or quantization_scheme(model) != "none"):
        from tinsmith.models.merging import merge_weights

        merge_weights(model, in_place=True)
    elif settings.method != "full" and files.adapter is None:
        from tinsmith.models.adapters.injection import add_adapter

        with one_at_a_time(model):
            add_adapter(model, adapter_options(settings), settings.seed, task_type="CAUSAL_LM", trained=files.trained)
    if settings.trains_int8:
        hold_as_int8(model, model if settings.from_scratch else empty_model(files.model_class, files.config, dtype))
    return model


def save_trained(
    model: PreTrainedModel,
    base: str | None,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    folder: Path,
    processor: Mapping[str, str] | None = None,
) -> None:
    """The model, or its adapter if it has one. Without a `base`, the weights under that go into a folder beside it.

    `processor` has the texts of its files by their names, if the data had pictures.
    """
    if not hasattr(model, "peft_config"):
        return save_model(model, tokenizer, stop_ids, folder)
    from tinsmith.models.adapters.injection import frozen_tensors, save_adapter

    if base is None:
        base = str(folder.with_name("base"))
        RunFolder(folder.parent).write_folder(
            Path(base), lambda partial: save_model(model, tokenizer, stop_ids, partial, frozen_tensors(model))
        )
    save_adapter(model, folder, base, quantization_scheme(model), model.dtype)
    save_generation_config(model.generation_config, tokenizer, stop_ids, folder)
    tokenizer.save_pretrained(folder)
    for name, text in (processor or {}).items():
        (folder / name).write_text(text, encoding="utf-8")
    return None
