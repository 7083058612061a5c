"""Between images and the latents that a denoiser works on."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tinsmith.backends import current_backend, use_backend
from tinsmith.errors import Phrase, Setting, UsageError

VAE = "vae"
# At twice the area, the VAE's first activations would reach the 2^32 bytes at which MPS fails.
MOST_RESOLUTION = 2048
TILE_LATENT_SIDE = 96
_HALF_RANGE = 127.5


@dataclass(frozen=True)
class Geometry:
    """Sizes in pixels, but for the channels."""

    latent_channels: int
    scale: int  # of one latent
    multiple: int  # of which each side of an image must be one
    resolution: int  # the model's own

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        return self.latent_channels, height // self.scale, width // self.scale

    def checked(self, width: int | None, height: int | None = None) -> tuple[int, int]:
        """The width and the height, if the model can take them. The defaults are the model's own, and a square."""
        width = self.resolution if width is None else width
        size = (width, width if height is None else height)
        if any(side % self.multiple or side < self.multiple for side in size):
            near = (str(max(1, round(side / self.multiple)) * self.multiple) for side in dict.fromkeys(size))
            remedy = Phrase("give {}", Setting("resolution", "x".join(near)))
            raise UsageError(f"this model needs sides that are multiples of {self.multiple} pixels", remedy)
        if size[0] * size[1] > MOST_RESOLUTION**2:
            raise UsageError(Phrase("{resolution} is above the limit of {} x {}", *[MOST_RESOLUTION] * 2), "lower it")
        return size


class Autoencoder:
    """How a family uses its VAE. It holds no weights. This one is for a single scale and shift of all the latents."""

    classes: tuple[str, ...] = ("AutoencoderKL",)  # in diffusers

    def latent_size(self, config: Any) -> tuple[int, int]:
        """The channels of a latent, and the side of its square of pixels."""
        return config.latent_channels, _scale(config)

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From [1, 3, height, width] in [-1, 1] to the scaled latents' mean and deviation, in fp32 on the host."""
        latents = vae.encode(pixels).latent_dist
        mean, log_variance = latents.mean.float().cpu(), latents.logvar.float().cpu()
        factor, shift = vae.config.scaling_factor, vae.config.shift_factor or 0.0
        return (mean - shift) * factor, (log_variance / 2).exp() * factor

    def decode(self, vae: Any, latents: Tensor) -> Any:
        """The inverse of `encode`."""
        return self.decode_in_tiles(vae, latents / vae.config.scaling_factor + (vae.config.shift_factor or 0.0))

    def decode_in_tiles(self, vae: Any, latents: Tensor) -> Any:
        """Of the VAE's own latents. The tiles overlap, and keep the image's size from setting the memory."""
        vae.enable_tiling()
        vae.tile_latent_min_size, vae.tile_sample_min_size = TILE_LATENT_SIDE, TILE_LATENT_SIDE * _scale(vae.config)
        return vae.decode(latents.to(vae.device).to(vae.dtype)).sample

    def encode_image(self, vae: Any, image: Image.Image) -> dict[str, Tensor]:
        """The "mean" and the "deviation" of the image's latents, each [channels, height, width]."""
        pixels = torch.from_numpy(np.asarray(image, dtype=np.float32).transpose(2, 0, 1) / _HALF_RANGE - 1)
        with _wide_heads():
            mean, deviation = self.encode(vae, pixels[None].contiguous().to(vae.device).to(vae.dtype))
        return {"mean": mean[0], "deviation": deviation[0]}

    def decode_image(self, vae: Any, latents: Tensor) -> Image.Image | None:
        """The image of [1, channels, height, width] latents. None if it is not finite."""
        with _wide_heads():
            pixels = self.decode(vae, latents)[0].float().cpu()
        if not pixels.isfinite().all():
            return None
        return Image.fromarray(((pixels.clamp(-1, 1) + 1) * _HALF_RANGE).round().byte().permute(1, 2, 0).numpy())


def _scale(config: Any) -> int:
    return int(2 ** (len(config.block_out_channels) - 1))


def _wide_heads() -> AbstractContextManager[None]:
    """A VAE's one head is wider than the kernel goes, so it needs the portable path even where that is ruled out."""
    return use_backend("auto") if current_backend() == "native" else nullcontext()
