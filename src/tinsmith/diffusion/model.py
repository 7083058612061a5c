"""The components of a pipeline that are in memory together: their prediction, their loss, and their set-up to train."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.export import write_pipeline
from tinsmith.diffusion.families.base import Conditioning, Pipeline
from tinsmith.diffusion.passes import blocks_of, checkpoint_blocks
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.pipeline import SINGLE_FILE_SUFFIX
from tinsmith.diffusion.text import Tensors, moved
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.models.loading import checkpoint_activations
from tinsmith.runs.adapters import adapter_options
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.settings import Settings

# For each text encoder, its embeddings; or its tokens, if that encoder is loaded and runs in each pass.
Texts = dict[str, Tensors]


@dataclass(frozen=True)
class Inputs:
    """A batch of images of one size."""

    noisy: Tensor  # [batch, channels, height, width], as the targets are
    timesteps: Tensor  # [batch]
    crops: Tensor  # [batch, 6], as in `Conditioning`
    texts: Texts
    targets: Tensor
    masks: Tensor | None = None  # [batch, 1, height, width]: each latent's weight in the loss


class LoadedModels:
    """The denoiser, and any text encoders that stay in memory with it."""

    def __init__(self, loader: Loader, models: dict[str, Any]) -> None:
        self.loader, self.pipeline, self.models = loader, loader.pipeline, nn.ModuleDict(models)
        self.denoiser = models[self.pipeline.denoiser]
        self.blocks = blocks_of(self.denoiser) if self.pipeline.denoiser == "transformer" else []

    def embed(self, texts: Texts) -> Tensors:
        """The text as the denoiser takes it."""
        parts = []
        for name, part in texts.items():
            part = moved(part, self.loader.device)
            if name in self.models:
                part = self.pipeline.encoders[name].encode(self.models[name], part)
            parts.append({key: x.to(self.loader.dtype) if x.is_floating_point() else x for key, x in part.items()})
        return self.pipeline.join(parts)

    def predict(self, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        """The family's prediction, in fp32 on the device, for latents and timesteps from anywhere."""
        latents, timesteps = latents.to(self.loader.device).to(self.loader.dtype), timesteps.to(self.loader.device)
        return self.pipeline.predict(self.denoiser, latents, timesteps, given).float()

    def summed_loss(self, inputs: Inputs) -> Tensor:
        """The sum of each row's mean squared error, so that a row weighs the same whatever its size."""
        given = Conditioning(self.embed(inputs.texts), inputs.crops)
        prediction: Tensor = self.predict(inputs.noisy, inputs.timesteps, given)
        errors = (prediction - inputs.targets.to(self.loader.device)).square()
        return (errors if inputs.masks is None else errors * inputs.masks.to(errors.device)).flatten(1).mean(1).sum()

    def save(self, folder: Path) -> None:
        """Write the adapters, or without any the whole pipeline."""
        trained = dict(self.models.items())
        try:
            if not hasattr(self.denoiser, "peft_config"):
                return write_pipeline(self.pipeline, folder, self.loader.device, trained=trained)
            from tinsmith.diffusion.adapter_files import save_adapters

            return save_adapters(trained, self.loader, folder)
        except SafetensorError as error:  # a full disk, for one
            raise OSError(str(error)) from error

    def save_named(self, run: RunFolder, grid: Path | None = None) -> None:
        """Write the adapters, if there are any, as one file: beside the grid that they gave, or else as the run's."""
        if not hasattr(self.denoiser, "peft_config"):
            return
        from tinsmith.diffusion.named_adapter import save_named_adapter

        models, name = dict(self.models.items()), run.path.resolve().name
        path = grid.with_suffix(SINGLE_FILE_SUFFIX) if grid else run.path / f"{name}{SINGLE_FILE_SUFFIX}"
        title = f"{name} {grid.stem}" if grid else name
        run.write_file(path, lambda partial: save_named_adapter(models, self.pipeline, partial, title))
        if grid is None:
            note(f"the adapter for ComfyUI is {path}")

    def checkpoint_activations(self) -> None:
        checkpoint_blocks(self.blocks)
        if not self.blocks:
            self.denoiser.enable_gradient_checkpointing()
        for name in self.models.keys() - {self.pipeline.denoiser}:
            checkpoint_activations(self.models[name])


def loader_for(settings: Settings, pipeline: Pipeline, device: torch.device, dtype: torch.dtype) -> Loader:
    """The loader with a run's dtypes, quantization and trigger word."""
    if settings.trains_int8:
        raise UsageError(
            "only a language model's int8 weights can train", Phrase("give {method:lora}, or no {quantize}")
        )
    pipeline = replace(pipeline, trigger=settings.trigger or pipeline.trigger)
    return Loader(pipeline, device, dtype, settings.quantize, settings.vae_dtype, settings.text_encoder_dtype)


def trained_encoders(settings: Settings, pipeline: Pipeline) -> list[str]:
    """An adapter that is trained further is trained whole."""
    continued = () if settings.method == "full" else pipeline.adapters
    trainable = (name for name, encoder in pipeline.encoders.items() if encoder.target_layers)
    return [name for name in trainable if settings.train_text_encoder or name in continued]


def load_for_training(settings: Settings, loader: Loader) -> LoadedModels:
    """Load the models that a run trains, as they are before its first step. For the meta device no weights are read."""
    names = (loader.pipeline.denoiser, *trained_encoders(settings, loader.pipeline))
    return LoadedModels(loader, {name: _trainable(settings, loader, name) for name in names})


def _trainable(settings: Settings, loader: Loader, name: str) -> Any:
    pipeline = loader.pipeline
    is_denoiser = name == pipeline.denoiser
    if settings.from_scratch and is_denoiser and loader.device.type != "meta":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            model = pipeline.component_class(name).from_config(pipeline.config(name))
        model = nn.Module.to(model, loader.device, loader.dtype)
    else:
        model = loader.load(name, trainable=True)
    # peft takes seconds to import.
    if settings.method == "full" and name in pipeline.adapters:
        from tinsmith.models.merging import merge_weights

        merge_weights(model, in_place=True)
    elif settings.method != "full" and name not in pipeline.adapters:
        from tinsmith.models.adapters.injection import add_adapter

        own = _default_layers(model, pipeline.target_layers if is_denoiser else pipeline.encoders[name].target_layers)
        layers = settings.target_layers or own if is_denoiser else own
        add_adapter(model, replace(adapter_options(settings), target_layers=layers), settings.seed)
    patch_diffusion(model)
    return model


def _default_layers(model: nn.Module, endings: tuple[str, ...]) -> tuple[str, ...]:
    """Those that the model has. An ending that also names a container is given as its layers' whole paths."""
    layers: list[str] = []
    for ending in endings:
        found = {path: each for path, each in model.named_modules() if path.endswith(f".{ending}")}
        leaves = [path for path, each in found.items() if not isinstance(each, nn.ModuleList)]
        layers += [ending] if found and len(leaves) == len(found) else leaves
    return tuple(layers)
