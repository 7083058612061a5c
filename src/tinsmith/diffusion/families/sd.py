"""Stable Diffusion 1 and 2: a UNet that reads CLIP's last hidden states."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tinsmith.diffusion import layouts
from tinsmith.diffusion.families.base import Conditioning, Pipeline
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.layouts import Layout
from tinsmith.diffusion.schedules import DiscreteDiffusion
from tinsmith.diffusion.text import Clip
from tinsmith.models.files.stored_tensor import StoredTensor

_BEFORE_DIFFUSERS_0_9 = re.compile(r"0\.[0-8]\.")
_LEAST_LATENT_SIDE = 64
_PROJECTION = "middle_block.1.proj_in.weight"  # a convolution in version 1, and a matrix in 2
# Version 2's files do not say what they predict. ComfyUI takes it to be v if these biases spread further than this.
_TELLING_BIASES, _V_DEVIATION = "output_blocks.11.1.transformer_blocks.0.norm1.bias", 0.09


class StableDiffusion(Pipeline):
    title = "Stable Diffusion"
    pipeline_classes = ("StableDiffusionPipeline",)
    denoiser, denoiser_class = "unet", "UNet2DConditionModel"
    text_encoders = (Clip,)
    schedule = DiscreteDiffusion()
    default_guidance = 7.5
    layout = layouts.UNET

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

    def layouts(self) -> dict[str, Layout]:
        clip = layouts.clip("cond_stage_model.")
        if self._is_version_2():
            clip = layouts.open_clip("cond_stage_model.", "conditioner.embedders.0.")
        return super().layouts() | {VAE: layouts.vae(), "text_encoder": clip}

    @classmethod
    def origin(cls, tensors: Mapping[str, StoredTensor]) -> str | None:
        if _PROJECTION not in tensors or "label_emb.0.0.weight" in tensors:
            return None
        if len(tensors[_PROJECTION].shape) > 2:
            return "stable-diffusion-v1-5/stable-diffusion-v1-5"
        biases = tensors.get(_TELLING_BIASES)
        is_v = biases is not None and biases.read().float().std(correction=0) > _V_DEVIATION
        return "stabilityai/stable-diffusion-2-1" if is_v else "stabilityai/stable-diffusion-2-1-base"

    def known_as(self) -> tuple[str, str]:
        if not self._is_version_2():
            return "stable-diffusion-v1", "sd_v1"
        is_v = self.prediction() == "v_prediction"
        return ("stable-diffusion-v2-768-v", "sd_v2_v") if is_v else ("stable-diffusion-v2-512", "sd_v2")

    def _is_version_2(self) -> bool:
        return bool(self.config(self.denoiser).get("use_linear_projection"))


FAMILY = StableDiffusion
