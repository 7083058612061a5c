"""What a family of image models must say, and what it gets unless it says otherwise."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, ClassVar, Self

import diffusers
import torch
import transformers
from torch import Tensor, nn

from tinsmith.diffusion.files import PipelineFiles
from tinsmith.diffusion.latents import VAE, Autoencoder, Geometry
from tinsmith.diffusion.layouts import Layout
from tinsmith.diffusion.schedules import AddNoise, NoiseSchedule
from tinsmith.diffusion.text import Tensors, TextEncoder, concatenate
from tinsmith.errors import Phrase, UsageError
from tinsmith.models import streaming
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.models.files.stored_tensor import StoredTensor
from tinsmith.nn.instances import Overrides


@dataclass(frozen=True)
class Conditioning:
    """What a denoiser may read beside the noisy latents and their timesteps."""

    text: Tensors  # from `join`, on the device
    crops: Tensor  # [batch, 6] on the host: the original's height and width, the crop's top, left, height and width
    guidance: float = 1.0  # for a distilled model; at 1 it gives the plain prediction, which is training's target


@dataclass(frozen=True)
class Guidance:
    scale: float
    classifier_free: bool  # each step also predicts for the negative prompt
    negative_prompt: str | None = None  # None for embeddings of zeros


@dataclass(frozen=True)
class FusedParts:
    """What `patch` changes besides attention and RMSNorm, which it finds by itself."""

    source: ModuleType  # of diffusers, where the attention processors are defined
    functions: Mapping[str, Callable[..., Any]]  # by their qualified names, replacements for those that apply RoPE
    changes: Mapping[type[nn.Module], Overrides]  # new methods, by class


class Pipeline(PipelineFiles, ABC):
    """An opened pipeline, without its weights. Each family is a subclass."""

    title: ClassVar[str]  # for notes; it is also in the keys of cached embeddings, so a new one stops runs resuming
    pipeline_classes: ClassVar[tuple[str, ...]]  # as "_class_name" in model_index.json
    denoiser: ClassVar[str]  # its component's name
    denoiser_class: ClassVar[str]  # in diffusers
    text_encoders: ClassVar[tuple[type[TextEncoder], ...]]  # the components text_encoder, text_encoder_2 and so on
    schedule: ClassVar[NoiseSchedule]
    default_guidance: ClassVar[float]
    autoencoder: ClassVar[Autoencoder] = Autoencoder()
    patch_size: ClassVar[int] = 1  # `predict` folds each square of latents with this side into the channels
    latent_side: ClassVar[int | None] = None  # at its own resolution, if the configurations do not say
    # An adapter goes on those of these layers that the denoiser has.
    target_layers: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")
    fused_parts: ClassVar[FusedParts | None] = None
    layout: ClassVar[Layout | None] = None  # of the denoiser in a single file, if the family has such files
    # A key that only its single files have, and the pipeline on the Hub that has their configurations. The first wins.
    origins: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        """Call the denoiser, for training and for sampling alike.

        Args:
            model: The denoiser.
            latents: [batch, channels, height, width], on its device and in its dtype.
            timesteps: [batch] in fp32, as the scheduler counts them.
            given: The text and the other conditions.

        Returns:
            The prediction that the scheduler takes, shaped as the latents are.
        """

    def join(self, parts: list[Tensors]) -> Tensors:
        """Make the denoiser's text of the encoders' embeddings, which come in their order: side by side."""
        return concatenate(parts, -1)

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        """How to sample, given what the user asked for."""
        scale = self.default_guidance if scale is None else scale
        if negative_prompt is not None and scale <= 1:
            raise UsageError(Phrase("{negative_prompt} needs a {guidance} above 1"), "leave it out")
        return Guidance(scale, True, negative_prompt or "") if scale > 1 else Guidance(scale, False)

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Combine the two predictions of classifier-free guidance."""
        return negative + scale * (positive - negative)

    def geometry(self) -> Geometry:
        """The sizes of the latents. It refuses a variant that `predict` could not call."""
        vae, denoiser = self.empty_component(VAE, torch.float32).config, self.config(self.denoiser)
        channels, scale = self.autoencoder.latent_size(vae)
        expected = channels * self.patch_size**2
        if denoiser.get("in_channels", expected) != expected or denoiser.get("time_cond_proj_dim"):
            cause = f"the {self.denoiser} of {self.name} takes more than a text and a noisy image"
            remedy = Phrase("give {model} a plain text-to-image pipeline, not one for inpainting or few-step guidance")
            raise UsageError(cause, remedy)
        side = self.latent_side or denoiser.get("sample_size") or vae.sample_size // scale
        side = side if isinstance(side, int) else min(side)
        return Geometry(channels, scale, scale * self.patch_size, scale * side)

    def layouts(self) -> dict[str, Layout]:
        """Of the components that a single file can hold."""
        return {self.denoiser: self.layout} if self.layout else {}

    @classmethod
    def origin(cls, tensors: Mapping[str, StoredTensor]) -> str | None:
        """The pipeline that completes a single file, if that is of this family. The denoiser's keys have no prefix."""
        return next((name for key, name in cls.origins.items() if key in tensors), None)

    def known_as(self) -> tuple[str, str]:
        """In a file's metadata: its architecture in ModelSpec, and its version in kohya's scripts."""
        name = self.title.lower().replace(" ", "-")
        return name, name.replace("-", "_")

    # What follows is the same for every family.

    @cached_property
    def encoders(self) -> dict[str, TextEncoder]:
        names = (f"text_encoder_{number}".removesuffix("_1") for number in itertools.count(1))
        return {name: kind(self, name) for kind, name in zip(self.text_encoders, names, strict=False)}

    @property
    def models(self) -> list[str]:
        return [VAE, *self.encoders, self.denoiser]

    @property
    def required(self) -> list[str]:
        return [*self.models, *(each.tokenizer_name for each in self.encoders.values()), "scheduler"]

    def without_extras(self) -> Self:
        """Such as a safety checker, for which a single file has no place."""
        extras: dict[str, Any] = {name: [None, None] for name in self.components if name not in self.required}
        extras |= dict.fromkeys(self.index.keys() & {"requires_safety_checker"}, False)
        return replace(self, index=self.index | extras)

    @property
    def adapter(self) -> SavedAdapter | None:
        return self.adapters.get(self.denoiser)

    def component_class(self, name: str) -> Any:
        if name in self.encoders:
            return getattr(transformers, self.class_name(name, self.encoders[name].classes))
        allowed = self.autoencoder.classes if name == VAE else [self.denoiser_class]
        return getattr(diffusers, self.class_name(name, allowed))

    def empty_component(self, name: str, dtype: torch.dtype) -> Any:
        """One of `models`, on the meta device."""
        kind, config = self.component_class(name), self.config(name)
        if config.get("quantization_config"):
            remedy = Phrase("give {model} the 16- or 32-bit original")
            raise UsageError(f"the {name} of {self.name} is quantized", remedy)
        with self.reading(name):
            if name in self.encoders:
                return streaming.empty_model(kind, kind.config_class.from_dict(config), dtype)
            with torch.device("meta"):
                return nn.Module.to(kind.from_config(config), dtype)  # diffusers' own `to` warns of every cast

    def new_scheduler(self) -> Any:
        kind = getattr(diffusers, name := self.class_name("scheduler"), None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
            raise UsageError(f"diffusers has no scheduler {name}, which {self.name} names", "upgrade diffusers")
        with self.reading("scheduler"):
            return self.schedule.honouring(kind.from_config(self.config("scheduler")))

    def prediction(self) -> str | None:
        return self.schedule.prediction(self.config("scheduler"))

    def describe_target(self) -> str:
        return f"the {self.denoiser}'s target is {self.schedule.describe_target(self.config('scheduler'))}"

    def noise_adder(self) -> AddNoise:
        if not self.schedule.can_train(scheduler := self.new_scheduler()):
            cause = f"{self.name} has a {type(scheduler).__name__}, for which Tinsmith knows no training target"
            raise UsageError(cause, Phrase("give {model} a pipeline with its family's usual scheduler"))
        return partial(self.schedule.add_noise, scheduler)
