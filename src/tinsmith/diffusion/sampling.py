"""Samples images, one at a time. The scheduler works in fp32 on the host, whatever the denoiser's dtype and device."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.families.base import Conditioning, Guidance, Pipeline
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.model import LoadedModels, Texts
from tinsmith.diffusion.text import Tokenizers, concatenate, moved
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import note


class Sampler:
    """In fp32 its images are those of diffusers' pipeline, given a generator on the CPU with the same seed."""

    def __init__(self, pipeline: Pipeline, size: tuple[int | None, int | None], steps: int, guidance: Guidance) -> None:
        """`size` is the width and the height, as `Geometry.checked` takes them."""
        geometry = pipeline.geometry()
        self.size = geometry.checked(*size)
        self._pipeline, self._steps, self._guidance = pipeline, steps, guidance
        self._shape = geometry.latent_shape(*self.size)
        self._scheduler()  # so that it is refused now

    def texts(self, prompts: Sequence[str]) -> list[str]:
        """All that `denoise` will ask `texts_of` for."""
        return [each for each in dict.fromkeys([*prompts, self._guidance.negative_prompt]) if each is not None]

    @torch.no_grad()
    def denoise(self, loaded: LoadedModels, texts_of: Callable[[str], Texts], prompt: str, seed: int) -> Tensor:
        """The latents of one image, [1, channels, height, width] in fp32 on the host."""
        guidance, (width, height) = self._guidance, self.size
        texts = [loaded.embed(texts_of(prompt))]
        if guidance.classifier_free:
            zeros, negative = {name: torch.zeros_like(x) for name, x in texts[0].items()}, guidance.negative_prompt
            texts.insert(0, zeros if negative is None else loaded.embed(texts_of(negative)))
        # Prompts of unlike lengths take a pass each, since padding would change what the shorter one means.
        is_alike = all(texts[0][name].shape == each.shape for name, each in texts[-1].items())
        texts, copies = ([concatenate(texts)], len(texts)) if is_alike else (texts, 1)
        crops = torch.tensor([[height, width, 0, 0, height, width]] * copies, dtype=torch.float32, device="cpu")
        passes = [Conditioning(text, crops, guidance.scale) for text in texts]
        scheduler, generator = self._scheduler(), torch.Generator("cpu").manual_seed(seed)
        extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latents = torch.randn(1, *self._shape, generator=generator, device="cpu")
        latents = latents * getattr(scheduler, "init_noise_sigma", 1.0)
        for timestep in scheduler.timesteps:
            scaled = self._pipeline.schedule.scale_input(scheduler, latents, timestep).expand(copies, -1, -1, -1)
            timesteps = torch.full((copies,), float(timestep), device="cpu")
            prediction = torch.cat([loaded.predict(scaled, timesteps, given).cpu() for given in passes])
            if guidance.classifier_free:
                prediction = self._pipeline.guide(prediction[:1], prediction[1:], guidance.scale)
            latents = scheduler.step(prediction, timestep, latents, **extra).prev_sample
        return latents

    def _scheduler(self) -> Any:
        scheduler = self._pipeline.new_scheduler()
        try:
            self._pipeline.schedule.set_timesteps(scheduler, self._steps, self._shape)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            cause = f"the model's {type(scheduler).__name__} cannot take {self._steps} steps ({error})"
            raise UsageError(cause, "ask for others") from None
        return scheduler


def decode_images(loader: Loader, samples: Sequence[Tensor]) -> Iterator[Image.Image | None]:
    """In order. What is not finite in 16 bits is decoded again in fp32; None stands for what still is not."""
    decode = loader.pipeline.autoencoder.decode_image
    with loader.borrowed(VAE) as vae:
        for latents in samples:
            image = decode(vae, latents)
            if image is None and vae.dtype != torch.float32 and latents.isfinite().all():
                with loader.borrowed(VAE, torch.float32) as wide:
                    image = decode(wide, latents)
            yield image


def sample_images(loader: Loader, sampler: Sampler, requests: Sequence[tuple[str, int]]) -> Iterator[Image.Image]:
    """Yield an image for each prompt and seed. Only one of the pipeline's components is in memory at a time."""
    pipeline, prompts = loader.pipeline, sampler.texts([prompt for prompt, _ in requests])
    tokenizers = Tokenizers(pipeline.encoders)
    texts = {prompt: tokenizers.tokenize(prompt) for prompt in prompts}
    for name in pipeline.models:  # so that none is found missing after minutes of sampling
        pipeline.weight_files(name)
    for line in tokenizers.describe_cuts(prompts, "prompts"):
        note(line)
    for name, encoder in pipeline.encoders.items():
        with loader.borrowed(name) as model:
            for own in texts.values():  # from tokens to embeddings
                own[name] = moved(encoder.encode(model, moved(own[name], loader.device)), torch.device("cpu"))
    samples: list[Tensor] = []
    with loader.borrowed(pipeline.denoiser) as model:
        loaded = LoadedModels(loader, {pipeline.denoiser: model})
        for prompt, seed in requests:
            note(Phrase("sampling image {} of {}, with {}", len(samples) + 1, len(requests), Setting("seed", seed)))
            samples.append(sampler.denoise(loaded, texts.__getitem__, prompt, seed))
            if not samples[-1].isfinite().all():
                raise _not_finite(loader, pipeline.denoiser)
    for image in decode_images(loader, samples):
        if image is None:
            raise _not_finite(loader, VAE)
        yield image


def _not_finite(loader: Loader, component: str) -> UsageError:
    remedy = Phrase("give {dtype:bf16}") if loader.dtype == torch.float16 else "check that its weights are sound"
    return UsageError(f"the {component} of {loader.pipeline.name} gave values that are not finite", remedy)
