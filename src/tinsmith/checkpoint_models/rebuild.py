"""The model in a checkpoint, written as its run would have written final/ at that step. It takes no data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from tinsmith import devices
from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.diffusion.pipeline import is_pipeline, open_pipeline
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.model import asked_scheme, build_model, open_files, save_trained
from tinsmith.models import opening
from tinsmith.models.adapters.token_rows import train_rows
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.loading import open_checked_weights
from tinsmith.models.saving import BaseFiles, save_model
from tinsmith.models.streamed_loading import Streaming
from tinsmith.models.streaming import empty_model, names_by_tensor
from tinsmith.planning.streaming import for_inference
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.checkpoint import Checkpoint
from tinsmith.runs.config import settings_of, typed_options
from tinsmith.runs.settings import Settings
from tinsmith.training.storage.identity import fingerprints_of_model
from tinsmith.training.storage.saving import prompting_of, restore_weights

# The model as it was before the first step, or None if saving reads the checkpoint itself; and how to save it.
Built = tuple[nn.Module | None, Callable[[Path], None]]

_WEIGHT = "weight/"  # what a checkpoint puts before a parameter's name


def rebuild(checkpoint: Checkpoint, folder: Path) -> None:
    """A full run of a language model is streamed. Others are built on the host, as the run may still use the GPU."""
    settings = settings_of(typed_options(checkpoint.manifest.options, checkpoint.path))
    # An adapter's random base can be sampled again only by the kind of device that sampled it.
    device = devices.device(settings.device if settings.from_scratch and settings.method != "full" else "cpu")
    build = _pipeline if is_pipeline(settings.model) else _language_model
    needs = f"{checkpoint.path} needs the model that its run began with, {settings.model}"
    try:
        with torch.random.fork_rng(devices=[]):
            model, save = build(checkpoint, settings, choose_precision(device, settings.dtype))
    except UsageError as error:
        remedy = Phrase("restore that, or {}", error.remedy) if error.remedy else "restore that"
        raise UsageError(Phrase("{}: {}", needs, error.cause), remedy) from None
    began, found = checkpoint.manifest.fingerprints, fingerprints_of_model(model or nn.Module(), settings)
    if any(began[name] != found[name] for name in began.keys() & found.keys() - {"start"}):
        raise UsageError(f"{needs}, which has changed since", "restore it")
    if model is not None:
        restore_weights(checkpoint, {name: each for name, each in model.named_parameters() if each.requires_grad})
    save(folder)


def _language_model(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    opening.silence_logging()
    files = open_files(settings, checkpoint.manifest)
    if prompting := prompting_of(checkpoint):
        files.tokenizer.chat_template, stop_ids = prompting["chat_template"], prompting["stop_ids"]
    else:
        encoder = ChatEncoder if files.tokenizer.chat_template else Encoder
        stop_ids = encoder(files.tokenizer, files.stop_ids).stop_ids
    if settings.method == "full":
        meta, base_files = build_model(settings, files, precision.dtype, torch.device("meta")), None
        if not settings.from_scratch:
            empty = empty_model(files.model_class, files.config, precision.dtype)
            base_files = BaseFiles(files, empty, open_checked_weights(files, empty)[0], asked_scheme(settings, files))
            base_files.attach(meta)
        if read := tensor_reader(checkpoint, meta, base_files):
            return None, lambda folder: save_model(meta, files.tokenizer, stop_ids, folder, read=read)
    model = build_model(settings, files, precision.dtype, precision.device, streaming=_streaming(settings, precision))
    if tokens := prompting.get("trained_tokens"):
        train_rows(model, tokens)
    base = None if settings.from_scratch else files.repository.name
    return model, lambda folder: save_trained(
        model, base, files.tokenizer, stop_ids, folder, prompting.get("processor")
    )


def _pipeline(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    # This says so if diffusers is missing.
    pipeline = open_pipeline(settings.model, revision=checkpoint.manifest.revision, prediction=settings.prediction)

    from tinsmith.diffusion.components import silence_logging
    from tinsmith.diffusion.model import load_for_training, loader_for

    silence_logging()
    loader = loader_for(settings, pipeline, precision.device, precision.dtype)
    loaded = load_for_training(settings, replace(loader, streaming=_streaming(settings, precision)))
    return loaded.models, loaded.save


def _streaming(settings: Settings, precision: Precision) -> Streaming | None:
    return None if settings.obstacle_to_streaming else for_inference(settings.stream_weights, precision.device)


def tensor_reader(checkpoint: Checkpoint, model: nn.Module, base: BaseFiles | None) -> Callable[[str], Tensor] | None:
    """Reads each tensor of a meta model by name: from the checkpoint, or from the base if it was not trained.

    None unless those files hold exactly this model. The buffers of one from scratch, for example, are in neither.
    """
    listed = {key: files for key, files in checkpoint.manifest.tensors.items() if key.startswith(_WEIGHT)}
    opened = {file: StoredWeights([checkpoint.path / file]) for file in set().union(*listed.values())}
    aliases, state = names_by_tensor(model), model.state_dict(keep_vars=True)
    base_keys = {name: key for key, name in base.names.items()} if base else {}

    def joined(key: str, part: Callable[[StoredWeights, str], Tensor]) -> Tensor:
        """Under FSDP2, each process saved some of the rows."""
        parts = [part(opened[file], key) for file in listed[key]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read(name: str) -> Tensor:
        if base is not None and not state[name].requires_grad:
            return base.stored.read(base_keys[name])
        return joined(_WEIGHT + aliases[name][0], StoredWeights.read)

    saved = {key: joined(key, lambda file, key: torch.empty(file.shapes[key], device="meta")).shape for key in listed}
    trained = {_WEIGHT + name: each.shape for name, each in model.named_parameters() if each.requires_grad}
    has_the_rest = all(each.requires_grad or name in base_keys for name, each in state.items())
    return read if saved == trained and has_the_rest else None
