"""What a denoiser is shown and what it must answer, at each level of noise that its scheduler will take it through."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import diffusers
from torch import Tensor

from tinsmith.diffusion.denoiser import flow_mu, open_scheduler
from tinsmith.diffusion.pipeline import FLUX, Pipeline
from tinsmith.errors import UsageError

_LEAST_QUANTILE = 1e-9


@dataclass(frozen=True)
class Exercise:
    noisy: Tensor
    timestep: float
    target: Tensor


# From clean latents, noise, and a quantile of the levels that training draws: 0 is the least noise and 1 the most.
Objective = Callable[[Tensor, Tensor, float], Exercise]


def objective_of(pipeline: Pipeline) -> Objective:
    scheduler = open_scheduler(pipeline)
    config, flows = scheduler.config, isinstance(scheduler, diffusers.FlowMatchEulerDiscreteScheduler)
    if pipeline.family is FLUX and flows and not config.invert_sigmas:
        return _flow_matching(config)
    # A configuration keeps the keys of the scheduler that it was first written for, so those prove nothing.
    is_discrete = hasattr(scheduler, "alphas_cumprod") and config.get("timestep_type", "discrete") == "discrete"
    predicted = config.get("prediction_type", "epsilon")
    if pipeline.family is not FLUX and is_discrete and predicted in ("epsilon", "v_prediction", "sample"):
        return _diffusion(scheduler.alphas_cumprod.tolist(), predicted)
    raise UsageError(
        f"{pipeline.name} is sampled by a {type(scheduler).__name__}, for which Tinsmith knows no training target; "
        "give --model a pipeline with its family's usual scheduler"
    )


def _diffusion(signal_shares: list[float], predicted: str) -> Objective:
    """Every timestep is as likely as any other."""

    def exercise(clean: Tensor, noise: Tensor, quantile: float) -> Exercise:
        timestep = min(int(quantile * len(signal_shares)), len(signal_shares) - 1)
        signal, rest = math.sqrt(signal_shares[timestep]), math.sqrt(1 - signal_shares[timestep])
        targets = {"epsilon": noise, "v_prediction": signal * noise - rest * clean, "sample": clean}
        return Exercise(signal * clean + rest * noise, timestep, targets[predicted])

    return exercise


def _flow_matching(config: Any) -> Objective:
    """The share of noise is logit-normal, and then shifted as the scheduler shifts it for a picture of this size."""

    def exercise(clean: Tensor, noise: Tensor, quantile: float) -> Exercise:
        shift = config.shift
        if config.use_dynamic_shifting:
            mu = flow_mu(config, clean.shape)
            shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
        logit = NormalDist().inv_cdf(min(max(quantile, _LEAST_QUANTILE), 1 - _LEAST_QUANTILE))
        share = shift / (shift + math.exp(-logit))
        return Exercise((1 - share) * clean + share * noise, share * config.num_train_timesteps, noise - clean)

    return exercise
