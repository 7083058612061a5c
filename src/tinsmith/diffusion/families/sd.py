"""Stable Diffusion 1 and 2: a UNet that reads CLIP's last hidden states."""

import re
from typing import Any

from torch import Tensor

from tinsmith.diffusion.families.base import Conditioning, Pipeline
from tinsmith.diffusion.schedules import DiscreteDiffusion
from tinsmith.diffusion.text import Clip

_BEFORE_DIFFUSERS_0_9 = re.compile(r"0\.[0-8]\.")
_LEAST_LATENT_SIDE = 64


class StableDiffusion(Pipeline):
    title = "Stable Diffusion"
    pipeline_classes = ("StableDiffusionPipeline",)
    denoiser, denoiser_class = "unet", "UNet2DConditionModel"
    text_encoders = (Clip,)
    schedule = DiscreteDiffusion()
    default_guidance = 7.5

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        return model(latents, timesteps, given.text["states"]).sample

    def config(self, component: str) -> dict[str, Any]:
        """With the corrections that diffusers' pipeline makes to the first published ones."""
        config = super().config(component)
        if component == "scheduler":
            config |= {"steps_offset": 1, "clip_sample": False}
        is_early = _BEFORE_DIFFUSERS_0_9.match(str(config.get("_diffusers_version")))
        if component == self.denoiser and is_early and isinstance(config.get("sample_size"), int):
            config["sample_size"] = max(config["sample_size"], _LEAST_LATENT_SIDE)
        return config


FAMILY = StableDiffusion
