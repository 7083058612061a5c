"""Draws pictures, one at a time. The scheduler works in fp32 on the host, whatever the denoiser's dtype and device."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tinsmith.diffusion import latents, text
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.denoiser import Denoiser, flow_mu, open_scheduler
from tinsmith.diffusion.pipeline import FLUX, SD, SDXL, VAE, Pipeline
from tinsmith.diffusion.text import Embedding
from tinsmith.errors import UsageError

_USUAL_GUIDANCE = {SD: 7.5, SDXL: 5.0, FLUX: 3.5}


class Painter:
    """In fp32 its pictures are those of diffusers' pipeline, given a generator on the CPU with the same seed."""

    def __init__(
        self,
        pipeline: Pipeline,
        size: tuple[int, int],
        steps: int,
        guidance: float | None = None,
        negative_prompt: str | None = None,
    ) -> None:
        geometry = latents.geometry_of(pipeline)
        geometry.check(size)
        self._pipeline, self._size, self._steps, self._shape = pipeline, size, steps, geometry.latent_shape(size)
        self._guidance = _USUAL_GUIDANCE[pipeline.family] if guidance is None else guidance
        self._contrasts = pipeline.family is not FLUX and self._guidance > 1
        if negative_prompt is not None and not self._contrasts:
            raise UsageError("--negative-prompt needs a --guidance above 1, and Flux takes none; leave it out")
        if (
            pipeline.family is FLUX
            and (guidance or 0) > 1
            and not pipeline.config(FLUX.denoiser).get("guidance_embeds")
        ):
            raise UsageError("this Flux, like FLUX.1-schnell, was made to draw without guidance; leave out --guidance")
        with_zeros = pipeline.family is SDXL and pipeline.index.get("force_zeros_for_empty_prompt", True)
        # The text that guidance moves away from. None where there is no such thing, or zeros stand for it.
        self.negative = negative_prompt if with_zeros or not self._contrasts else negative_prompt or ""
        self._scheduler()  # so that it is refused now

    def texts(self, prompts: Sequence[str]) -> list[str]:
        """All that `denoise` will ask to have embedded."""
        return list(dict.fromkeys([*prompts, *([] if self.negative is None else [self.negative])]))

    @torch.no_grad()
    def denoise(self, denoiser: Denoiser, embedding_of: Callable[[str], Embedding], prompt: str, seed: int) -> Tensor:
        embedding, copies = embedding_of(prompt), 1 + self._contrasts
        if self._contrasts:
            zeros = {name: torch.zeros_like(tensor) for name, tensor in embedding.items()}
            embedding = text.stack([zeros if self.negative is None else embedding_of(self.negative), embedding])
        width, height = self._size
        frames = torch.tensor([[height, width, 0, 0, height, width]] * copies, dtype=torch.float32, device="cpu")
        scheduler, generator = self._scheduler(), torch.Generator("cpu").manual_seed(seed)
        extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        sample = torch.randn(1, *self._shape, generator=generator, device="cpu")
        sample = sample * getattr(scheduler, "init_noise_sigma", 1.0)
        for timestep in scheduler.timesteps:
            scaled = sample if self._pipeline.family is FLUX else scheduler.scale_model_input(sample, timestep)
            timesteps = torch.full((copies,), float(timestep), device="cpu")
            prediction = denoiser(scaled.expand(copies, -1, -1, -1), timesteps, embedding, frames, self._guidance).cpu()
            if self._contrasts:
                prediction = prediction[:1] + self._guidance * (prediction[1:] - prediction[:1])
            sample = scheduler.step(prediction, timestep, sample, **extra).prev_sample
        return sample

    def _scheduler(self) -> Any:
        scheduler = open_scheduler(self._pipeline)
        try:
            if self._pipeline.family is FLUX:
                sigmas = np.linspace(1, 1 / self._steps, self._steps)
                scheduler.set_timesteps(sigmas=sigmas, mu=flow_mu(scheduler.config, self._shape))
            else:
                scheduler.set_timesteps(self._steps)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            name = type(scheduler).__name__
            raise UsageError(f"the model's {name} cannot take {self._steps} steps ({error}); ask for others") from None
        return scheduler


def pictures_of(loader: Loader, samples: Sequence[Tensor]) -> Iterator[Image.Image | None]:
    """In order. What is not finite in 16 bits is decoded again in fp32; None stands for what still is not."""
    with loader.borrowed(VAE) as vae:
        for sample in samples:
            picture = latents.decode(vae, sample)
            if picture is None and vae.dtype != torch.float32 and sample.isfinite().all():
                with loader.borrowed(VAE, torch.float32) as wide:
                    picture = latents.decode(wide, sample)
            yield picture


def paint(
    loader: Loader, painter: Painter, requests: Sequence[tuple[str, int]], note: Callable[[str], None]
) -> Iterator[Image.Image]:
    """A picture for each prompt and seed. Only one of the pipeline's components is in memory at a time."""
    family, tokenizers = loader.pipeline.family, text.open_tokenizers(loader.pipeline)
    for name in family.models:  # so that none is found missing after minutes of drawing
        loader.pipeline.weight_files(name)
    parts: dict[str, list[Embedding]] = {each: [] for each in painter.texts([prompt for prompt, _ in requests])}
    for line in text.describe_cuts(tokenizers, parts, "prompts"):
        note(line)
    for name, tokenizer in tokenizers.items():
        with loader.borrowed(name) as encoder:
            for prompt, own in parts.items():
                tokens = torch.tensor([tokenizer(prompt)], device=loader.device)
                own.append({key: each.cpu() for key, each in text.embed(family, name, encoder, tokens).items()})

    def embedding_of(prompt: str) -> Embedding:
        return text.join(parts[prompt], loader.device, loader.dtype)

    samples: list[Tensor] = []
    with loader.borrowed(family.denoiser) as model:
        denoiser = Denoiser(model, family, loader.device, loader.dtype)
        for prompt, seed in requests:
            note(f"drawing picture {len(samples) + 1} of {len(requests)}, with --seed {seed}")
            samples.append(painter.denoise(denoiser, embedding_of, prompt, seed))
            if not samples[-1].isfinite().all():
                raise _not_finite(loader, family.denoiser)
    for picture in pictures_of(loader, samples):
        if picture is None:
            raise _not_finite(loader, VAE)
        yield picture


def grid_of(pictures: Sequence[Image.Image | None], size: tuple[int, int]) -> Image.Image:
    """As nearly square as can be. A picture that is missing is left black."""
    columns, (width, height) = math.ceil(math.sqrt(len(pictures))), size
    grid = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height))
    for index, picture in enumerate(pictures):
        if picture is not None:
            grid.paste(picture, (index % columns * width, index // columns * height))
    return grid


def _not_finite(loader: Loader, component: str) -> UsageError:
    remedy = "give --dtype bf16" if loader.dtype == torch.float16 else "check that its weights are sound"
    return UsageError(f"the {component} of {loader.pipeline.name} gave values that are not finite; {remedy}")
