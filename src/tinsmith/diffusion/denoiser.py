"""One way to call a UNet or a Flux transformer, for training and for sampling, and its scheduler."""

import math
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.diffusion.components import reading
from tinsmith.diffusion.pipeline import FLUX, FLUX_PATCH, SDXL, Family, Pipeline
from tinsmith.diffusion.text import Embedding
from tinsmith.errors import UsageError

_FLOW_TIMESTEPS = 1000


@dataclass(frozen=True)
class Denoiser:
    model: Any
    family: Family
    device: torch.device
    dtype: torch.dtype

    def __call__(self, latents: Tensor, timesteps: Tensor, text: Embedding, frames: Tensor, guidance: float) -> Tensor:
        """The prediction in fp32, shaped as the `[batch, channels, height, width]` latents are.

        Only SDXL reads `frames`: the original's height and width, the crop's top and left, and its height and width.
        Only a distilled Flux reads `guidance`.
        """
        latents, timesteps = latents.to(self.device).to(self.dtype), timesteps.to(self.device)
        if self.family is FLUX:
            return self._flux(latents, timesteps, text, guidance).float()
        added = {"text_embeds": text["pooled"], "time_ids": frames.to(self.device)} if self.family is SDXL else None
        prediction: Tensor = self.model(latents, timesteps, text["states"], added_cond_kwargs=added).sample
        return prediction.float()

    def _flux(self, latents: Tensor, timesteps: Tensor, text: Embedding, guidance: float) -> Tensor:
        patches = functional.pixel_unshuffle(latents, FLUX_PATCH)
        rows, columns = (torch.arange(side, device=self.device).float() for side in patches.shape[2:])
        prediction = self.model(
            hidden_states=patches.flatten(2).transpose(1, 2).contiguous(),
            encoder_hidden_states=text["states"],
            pooled_projections=text["pooled"],
            timestep=timesteps / _FLOW_TIMESTEPS,
            guidance=torch.full_like(timesteps, guidance) if self.model.config.guidance_embeds else None,
            img_ids=torch.cartesian_prod(rows[:1], rows, columns),
            txt_ids=rows.new_zeros(text["states"].shape[1], 3),
        ).sample
        return functional.pixel_shuffle(prediction.transpose(1, 2).reshape(patches.shape), FLUX_PATCH)


def open_scheduler(pipeline: Pipeline) -> Any:
    """A new one, of the pipeline's own kind."""
    name = pipeline.class_name("scheduler")
    kind = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
        raise UsageError(f"diffusers has no scheduler {name}, which {pipeline.name} names; upgrade diffusers")
    with reading(pipeline, "scheduler"):
        return kind.from_config(pipeline.config("scheduler"))


def flow_mu(config: Any, latent_shape: tuple[int, ...]) -> float:
    """Flux's scheduler spends more time in heavy noise the larger the picture is; this tells it how much."""
    patches = math.prod(latent_shape[-2:]) // FLUX_PATCH**2
    share = (patches - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
    return float(config.base_shift + share * (config.max_shift - config.base_shift))
