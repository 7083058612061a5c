"""SDXL: a UNet that reads two CLIPs, and how its image was cropped."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from tinsmith.diffusion import layouts
from tinsmith.diffusion.families.base import Conditioning, Guidance, Pipeline
from tinsmith.diffusion.latents import VAE, Geometry
from tinsmith.diffusion.layouts import Layout
from tinsmith.diffusion.schedules import DiscreteDiffusion
from tinsmith.diffusion.text import Clip, Tensors
from tinsmith.errors import Phrase, UsageError


class PenultimateClip(Clip):
    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        return {"states": model(**tokens, output_hidden_states=True).hidden_states[-2]}


class ProjectedClip(Clip):
    classes = ("CLIPTextModelWithProjection",)

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        output = model(**tokens, output_hidden_states=True)
        return {"states": output.hidden_states[-2], "pooled": output.text_embeds}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return super().shapes() | {"pooled": (self.config.projection_dim,)}


class Sdxl(Pipeline):
    title = "SDXL"
    pipeline_classes = ("StableDiffusionXLPipeline",)
    denoiser, denoiser_class = "unet", "UNet2DConditionModel"
    text_encoders = (PenultimateClip, ProjectedClip)
    schedule = DiscreteDiffusion()
    default_guidance = 5.0
    layout = layouts.UNET
    origins: ClassVar = {"label_emb.0.0.weight": "stabilityai/stable-diffusion-xl-base-1.0"}

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        added = {"text_embeds": given.text["pooled"], "time_ids": given.crops.to(latents.device)}
        return model(latents, timesteps, given.text["states"], added_cond_kwargs=added).sample

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        guidance = super().guidance(scale, negative_prompt)
        with_zeros = self.index.get("force_zeros_for_empty_prompt", True)
        return replace(guidance, negative_prompt=negative_prompt) if with_zeros else guidance

    def geometry(self) -> Geometry:
        if all(self.config(VAE).get(key) is not None for key in ("latents_mean", "latents_std")):
            cause = f"{self.name} scales each channel of its latents by itself, as models trained with EDM do"
            raise UsageError(cause, Phrase("give {model} a pipeline with SDXL's own kind of VAE"))
        return super().geometry()

    def layouts(self) -> dict[str, Layout]:
        first, second = layouts.clip("conditioner.embedders.0."), layouts.open_clip("conditioner.embedders.1.")
        return super().layouts() | {VAE: layouts.vae(), "text_encoder": first, "text_encoder_2": second}

    def known_as(self) -> tuple[str, str]:
        return "stable-diffusion-xl-v1-base", "sdxl_base_v1-0"


FAMILY = Sdxl
