"""Between pictures and the latents that a denoiser works on."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tinsmith.backends import current_backend, use_backend
from tinsmith.diffusion.components import empty_component
from tinsmith.diffusion.pipeline import FLUX, FLUX_PATCH, SDXL, VAE, Pipeline
from tinsmith.errors import UsageError

# At twice the area, the VAE's first activations would reach the 2^32 bytes at which MPS fails.
MOST_RESOLUTION = 2048
_FLUX_LATENT_SIDE = 128
_TILE_LATENT_SIDE = 96
_HALF_RANGE = 127.5


@dataclass(frozen=True)
class Geometry:
    """Sizes in pixels, but for the channels."""

    latent_channels: int
    scale: int  # of one latent
    multiple: int  # of which each side of a picture must be one
    resolution: int  # the model's own

    def latent_shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """`size` is the width and the height."""
        return self.latent_channels, size[1] // self.scale, size[0] // self.scale

    def check(self, size: tuple[int, int]) -> None:
        if any(side % self.multiple or side < self.multiple for side in size):
            near = [max(1, round(side / self.multiple)) * self.multiple for side in dict.fromkeys(size)]
            raise UsageError(
                f"this model needs sides that are multiples of {self.multiple} pixels; "
                f"give --resolution {'x'.join(map(str, near))}"
            )
        if size[0] * size[1] > MOST_RESOLUTION**2:
            raise UsageError(f"--resolution is above the limit of {MOST_RESOLUTION} x {MOST_RESOLUTION}; lower it")


def geometry_of(pipeline: Pipeline) -> Geometry:
    vae = empty_component(pipeline, VAE, torch.float32).config
    scale, denoiser = 2 ** (len(vae.block_out_channels) - 1), pipeline.config(pipeline.family.denoiser)
    channels = vae.latent_channels * (FLUX_PATCH**2 if pipeline.family is FLUX else 1)
    if denoiser.get("in_channels", channels) != channels or denoiser.get("time_cond_proj_dim"):
        raise UsageError(
            f"the {pipeline.family.denoiser} of {pipeline.name} takes more than a text and a noisy picture, as those "
            "for inpainting or few-step guidance do; give --model a plain text-to-image pipeline"
        )
    if pipeline.family is SDXL and vae.latents_mean is not None and vae.latents_std is not None:
        raise UsageError(
            f"{pipeline.name} scales each channel of its latents by itself, as models trained with EDM do; "
            "give --model a pipeline with SDXL's own kind of VAE"
        )
    if pipeline.family is FLUX:
        return Geometry(vae.latent_channels, scale, scale * FLUX_PATCH, scale * _FLUX_LATENT_SIDE)
    side = denoiser.get("sample_size") or vae.sample_size // scale
    return Geometry(vae.latent_channels, scale, scale, scale * (side if isinstance(side, int) else min(side)))


def encode(vae: Any, picture: Image.Image) -> dict[str, Tensor]:
    """The mean and the deviation of the picture's latents, as the denoiser sees them, in fp32 on the host."""
    pixels = np.asarray(picture, dtype=np.float32).transpose(2, 0, 1) / _HALF_RANGE - 1
    with _wide_heads():
        latents = vae.encode(torch.from_numpy(pixels)[None].contiguous().to(vae.device).to(vae.dtype)).latent_dist
    mean, log_variance = latents.mean[0].float().cpu(), latents.logvar[0].float().cpu()
    factor, shift = vae.config.scaling_factor, vae.config.shift_factor or 0.0
    return {"mean": (mean - shift) * factor, "deviation": (log_variance / 2).exp() * factor}


def decode(vae: Any, latents: Tensor) -> Image.Image | None:
    """One picture, made in overlapping tiles so that its size does not set the memory. None if it is not finite."""
    vae.enable_tiling()
    vae.tile_latent_min_size = _TILE_LATENT_SIDE
    vae.tile_sample_min_size = _TILE_LATENT_SIDE * 2 ** (len(vae.config.block_out_channels) - 1)
    latents = latents / vae.config.scaling_factor + (vae.config.shift_factor or 0.0)
    with _wide_heads():
        pixels = vae.decode(latents.to(vae.device).to(vae.dtype)).sample[0].float().cpu()
    if not pixels.isfinite().all():
        return None
    return Image.fromarray(((pixels.clamp(-1, 1) + 1) * _HALF_RANGE).round().byte().permute(1, 2, 0).numpy())


def _wide_heads() -> AbstractContextManager[None]:
    """A VAE's one head is wider than the kernel goes, so it needs the portable path even where that is ruled out."""
    return use_backend("auto") if current_backend() == "native" else nullcontext()
