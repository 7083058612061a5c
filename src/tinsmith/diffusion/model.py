"""The components of a pipeline that a run holds and trains, and their loss on a batch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.diffusion import text
from tinsmith.diffusion.components import Loader, component_class
from tinsmith.diffusion.denoiser import Denoiser
from tinsmith.diffusion.export import write_pipeline
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.pipeline import FLUX, Pipeline
from tinsmith.diffusion.text import Embedding
from tinsmith.models.loading import checkpoint_activations
from tinsmith.runs.adapters import adapter_options
from tinsmith.runs.settings import Settings

# For each text encoder, its embedding; or, if the run holds that encoder, its input under this name.
Texts = dict[str, Embedding]
TOKENS = "tokens"

# A distilled Flux that is told of no guidance is asked for the plain prediction, which is what the target is.
_TRAINING_GUIDANCE = 1.0
_UNET_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")
_FLUX_LAYERS = (*_UNET_LAYERS, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "proj_mlp", "proj_out")
_CLIP_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")


@dataclass(frozen=True)
class Inputs:
    """Rows of one size."""

    noisy: Tensor
    timesteps: Tensor
    frames: Tensor
    texts: Texts
    targets: Tensor


class Held:
    """The denoiser, and any text encoders that stay in memory with it."""

    def __init__(self, loader: Loader, models: dict[str, Any]) -> None:
        self.loader, self.models, self._family = loader, nn.ModuleDict(models), loader.pipeline.family
        self.denoiser = Denoiser(models[self._family.denoiser], self._family, loader.device, loader.dtype)

    def embedding(self, texts: Texts) -> Embedding:
        parts = (
            text.embed(self._family, name, self.models[name], part[TOKENS].to(self.loader.device))
            if name in self.models
            else part
            for name, part in texts.items()
        )
        return text.join(parts, self.loader.device, self.loader.dtype)

    def summed_loss(self, inputs: Inputs) -> Tensor:
        """Of each row's mean squared error, so that a row weighs the same whatever its size."""
        embedding = self.embedding(inputs.texts)
        prediction = self.denoiser(inputs.noisy, inputs.timesteps, embedding, inputs.frames, _TRAINING_GUIDANCE)
        return (prediction - inputs.targets.to(self.loader.device)).square().flatten(1).mean(1).sum()

    def save(self, folder: Path) -> None:
        loader, trained = self.loader, dict(self.models.items())
        if not hasattr(self.denoiser.model, "peft_config"):
            return write_pipeline(loader.pipeline, folder, loader.device, trained=trained)
        from tinsmith.diffusion.adapter_files import save_adapters

        return save_adapters(trained, loader, folder)

    def checkpoint_activations(self) -> None:
        self.denoiser.model.enable_gradient_checkpointing()
        for name in self.models.keys() - {self._family.denoiser}:
            checkpoint_activations(self.models[name])


def loader_for(settings: Settings, pipeline: Pipeline, device: torch.device, dtype: torch.dtype) -> Loader:
    return Loader(pipeline, device, dtype, settings.quantize, settings.vae_dtype, settings.text_encoder_dtype)


def trained_encoders(settings: Settings, pipeline: Pipeline) -> tuple[str, ...]:
    """An adapter that is trained further is trained whole."""
    continued = () if settings.method == "full" else pipeline.adapters
    return tuple(name for name in pipeline.family.clips if settings.train_text_encoder or name in continued)


def hold_for_training(settings: Settings, loader: Loader) -> Held:
    """On the meta device it has the same layers and sizes, and no weights are read."""
    names = (loader.pipeline.family.denoiser, *trained_encoders(settings, loader.pipeline))
    return Held(loader, {name: _trainable(settings, loader, name) for name in names})


def _trainable(settings: Settings, loader: Loader, name: str) -> Any:
    pipeline = loader.pipeline
    is_denoiser = name == pipeline.family.denoiser
    if settings.from_scratch and is_denoiser and loader.device.type != "meta":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            model = component_class(pipeline, name).from_config(pipeline.config(name))
        model = nn.Module.to(model, loader.device, loader.dtype)
    else:
        model = loader.load(name, trainable=True)
    # peft takes seconds to import.
    if settings.method == "full" and name in pipeline.adapters:
        from tinsmith.models.adapters.merging import merge

        merge(model, in_place=True)
    elif settings.method != "full" and name not in pipeline.adapters:
        from tinsmith.models.adapters.injection import add_adapter

        usual = _FLUX_LAYERS if pipeline.family is FLUX else _UNET_LAYERS
        present = tuple(each for each in usual if any(key.endswith(f".{each}") for key, _ in model.named_modules()))
        layers = settings.target_layers or present if is_denoiser else _CLIP_LAYERS
        add_adapter(model, replace(adapter_options(settings), target_layers=layers), settings.seed)
    patch_diffusion(model)
    return model
