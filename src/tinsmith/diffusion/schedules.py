"""Noise schedules: what a denoiser is shown and must predict in training, and the timesteps at which it samples."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import diffusers
import numpy as np
from torch import Tensor

_LEAST_QUANTILE = 1e-9
_TARGETS = {"epsilon": "the noise", "v_prediction": "v", "sample": "the clean latents"}
TIMESTEPS = 1000  # a transformer takes its timestep as a share of these
ZERO_SNR = "rescale_betas_zero_snr"


@dataclass(frozen=True)
class NoisedLatents:
    noisy: Tensor  # [channels, height, width], as the target is
    timestep: float
    target: Tensor


AddNoise = Callable[[Tensor, Tensor, float], NoisedLatents]  # `add_noise`, given its scheduler


class NoiseSchedule(ABC):
    """Each method takes the pipeline's own scheduler of diffusers."""

    @abstractmethod
    def can_train(self, scheduler: Any) -> bool:
        """Whether the scheduler expects a prediction of the kind that `add_noise` makes the target."""

    @abstractmethod
    def add_noise(self, scheduler: Any, clean: Tensor, noise: Tensor, quantile: float) -> NoisedLatents:
        """`quantile` picks among the levels that training samples: 0 is the least noise and 1 the most."""

    def prediction(self, config: dict[str, Any]) -> str | None:
        """A scheduler's `prediction_type`, given its configuration. None where there is no choice."""
        return None

    @abstractmethod
    def describe_target(self, config: dict[str, Any]) -> str: ...

    def honouring(self, scheduler: Any) -> Any:
        """The scheduler, or another if it passes over a part of its configuration that the model was trained with."""
        return scheduler

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: tuple[int, ...]) -> None:
        scheduler.set_timesteps(steps)

    def scale_input(self, scheduler: Any, latents: Tensor, timestep: Tensor) -> Any:
        return latents


class DiscreteDiffusion(NoiseSchedule):
    """As in DDPM: every timestep is as likely as any other, and the target is the noise, v or the clean latents."""

    def can_train(self, scheduler: Any) -> bool:
        config = scheduler.config
        # A configuration keeps the keys of the scheduler that it was first written for, so those prove nothing.
        is_discrete = hasattr(scheduler, "alphas_cumprod") and config.get("timestep_type", "discrete") == "discrete"
        return is_discrete and config.get("prediction_type", "epsilon") in _TARGETS

    def prediction(self, config: dict[str, Any]) -> str:
        return str(config.get("prediction_type", "epsilon"))

    def describe_target(self, config: dict[str, Any]) -> str:
        kind = self.prediction(config)
        return _TARGETS.get(kind, kind) + (", with zero terminal SNR" if config.get(ZERO_SNR) else "")

    def honouring(self, scheduler: Any) -> Any:
        config = dict(scheduler.config)
        if not (config.get(ZERO_SNR) and self.can_train(scheduler)):
            return scheduler
        if ZERO_SNR in inspect.signature(type(scheduler)).parameters:
            return scheduler
        # From a prediction of the noise, DDIM would divide by the signal, which is zero at the last timestep.
        is_noise = self.prediction(config) == "epsilon"
        kind: Any = diffusers.EulerDiscreteScheduler if is_noise else diffusers.DDIMScheduler
        return kind.from_config(config, **{ZERO_SNR: True}, timestep_spacing="trailing", clip_sample=False)

    def add_noise(self, scheduler: Any, clean: Tensor, noise: Tensor, quantile: float) -> NoisedLatents:
        timestep = min(int(quantile * len(scheduler.alphas_cumprod)), len(scheduler.alphas_cumprod) - 1)
        signal_share = scheduler.alphas_cumprod[timestep].item()
        alpha, sigma = math.sqrt(signal_share), math.sqrt(1 - signal_share)
        targets = {"epsilon": noise, "v_prediction": alpha * noise - sigma * clean, "sample": clean}
        target = targets[scheduler.config.get("prediction_type", "epsilon")]
        return NoisedLatents(alpha * clean + sigma * noise, timestep, target)

    def scale_input(self, scheduler: Any, latents: Tensor, timestep: Tensor) -> Any:
        return scheduler.scale_model_input(latents, timestep)


@dataclass(frozen=True)
class FlowMatching(NoiseSchedule):
    """Sigma, the share of noise, is logit-normal and then shifted as the scheduler shifts it for an image's size."""

    patch_size: int  # the side of the square of latents that is one token to the denoiser

    def can_train(self, scheduler: Any) -> bool:
        is_flow = isinstance(scheduler, diffusers.FlowMatchEulerDiscreteScheduler)
        return is_flow and not scheduler.config.invert_sigmas

    def describe_target(self, config: dict[str, Any]) -> str:
        return "the flow from the image to the noise"

    def add_noise(self, scheduler: Any, clean: Tensor, noise: Tensor, quantile: float) -> NoisedLatents:
        config, shift = scheduler.config, scheduler.config.shift
        if config.use_dynamic_shifting:
            mu = self.mu(config, clean.shape)
            shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
        logit = NormalDist().inv_cdf(min(max(quantile, _LEAST_QUANTILE), 1 - _LEAST_QUANTILE))
        sigma = shift / (shift + math.exp(-logit))
        return NoisedLatents((1 - sigma) * clean + sigma * noise, sigma * config.num_train_timesteps, noise - clean)

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: tuple[int, ...]) -> None:
        if steps == 1:  # whose sigma, being the first too, cannot be moved to where the last should be
            scheduler.register_to_config(shift_terminal=None)
        mu = self.sampling_mu(scheduler.config, steps, latent_shape)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)

    def sampling_mu(self, config: Any, steps: int, latent_shape: tuple[int, ...]) -> float:
        return self.mu(config, latent_shape)

    def mu(self, config: Any, latent_shape: tuple[int, ...]) -> float:
        """The scheduler spends more time in heavy noise the larger the image is; this tells it how much."""
        tokens = math.prod(latent_shape[-2:]) // self.patch_size**2
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return float(config.base_shift + share * (config.max_shift - config.base_shift))
