"""diffusers' schedulers are the oracles: a denoiser that gave the training target must lead them to the image."""

import shutil
from statistics import NormalDist

import pytest
import torch

from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.errors import UsageError

from support.pipelines import edit_json

CLEAN, NOISE = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))


def with_scheduler(model, copy, name=None, **changes):
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(copy / "model_index.json", **{"scheduler": ["diffusers", name]} if name else {})
    edit_json(copy / "scheduler" / "scheduler_config.json", **changes)
    return open_pipeline(str(copy))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sd", {}),
        ("sd-v", {}),
        ("sd-v", {"prediction_type": "sample"}),
        ("sd-v", {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}),
        ("sdxl", {}),
        ("sdxl", {"prediction_type": "v_prediction"}),
    ],
)
def test_the_target_takes_the_scheduler_through_the_inputs_of_training(family, changes, saved, tmp_path):
    pipeline = with_scheduler(saved(family), tmp_path / "copy", **changes)
    add_noise, scheduler = pipeline.noise_adder(), pipeline.new_scheduler()
    scheduler.set_timesteps(10)
    sample = None
    for timestep in scheduler.timesteps:
        noised = add_noise(CLEAN, NOISE, (float(timestep) + 0.5) / 1000)
        assert noised.timestep == timestep
        sample = scheduler.add_noise(CLEAN, NOISE, timestep[None]) if sample is None else sample
        torch.testing.assert_close(scheduler.scale_model_input(sample, timestep), noised.noisy, atol=1e-4, rtol=1e-4)
        sample = scheduler.step(noised.target, timestep, sample).prev_sample
    assert (sample - CLEAN).square().mean() < 2e-3


@pytest.mark.parametrize("changes", [{}, {"use_dynamic_shifting": False}, {"time_shift_type": "linear"}])
def test_the_flow_target_does_so_too_with_the_schedulers_shift(changes, saved, tmp_path):
    pipeline = with_scheduler(saved("flux"), tmp_path / "copy", **changes)
    add_noise, scheduler = pipeline.noise_adder(), pipeline.new_scheduler()
    logits = torch.tensor([2.0, 0.5, 0.0, -1.5])
    scheduler.set_timesteps(sigmas=logits.sigmoid().tolist(), mu=pipeline.schedule.mu(scheduler.config, CLEAN.shape))
    sample = scheduler.scale_noise(CLEAN, scheduler.timesteps[:1], NOISE)
    for logit, timestep in zip(logits.tolist(), scheduler.timesteps, strict=True):
        noised = add_noise(CLEAN, NOISE, NormalDist().cdf(logit))
        assert noised.timestep == pytest.approx(float(timestep), rel=1e-5)
        torch.testing.assert_close(sample, noised.noisy)
        sample = scheduler.step(noised.target, timestep, sample).prev_sample
    torch.testing.assert_close(sample, CLEAN)


def test_a_scheduler_with_another_kind_of_target_is_refused(saved, tmp_path):
    pipeline = with_scheduler(saved("sdxl"), tmp_path / "copy", "EDMEulerScheduler", sigma_min=0.002, sigma_max=80)
    with pytest.raises(UsageError, match="EDMEulerScheduler, for which Tinsmith knows no training target"):
        pipeline.noise_adder()


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_zero_terminal_snr_is_honoured_where_the_scheduler_named_would_pass_over_it(prediction, saved, tmp_path):
    pipeline = with_scheduler(saved("sd"), tmp_path / "copy", rescale_betas_zero_snr=True, prediction_type=prediction)
    assert pipeline.class_name("scheduler") == "PNDMScheduler"
    add_noise, scheduler = pipeline.noise_adder(), pipeline.new_scheduler()
    torch.testing.assert_close(add_noise(CLEAN, NOISE, 1.0).noisy, NOISE, atol=2e-3, rtol=0)  # no signal is left
    scheduler.set_timesteps(10)
    assert scheduler.timesteps[0] == 999
    sample = scheduler.add_noise(CLEAN, NOISE, scheduler.timesteps[:1])
    for timestep in scheduler.timesteps:
        scheduler.scale_model_input(sample, timestep)
        target = add_noise(CLEAN, NOISE, (float(timestep) + 0.5) / 1000).target
        sample = scheduler.step(target, timestep, sample).prev_sample
    assert (sample - CLEAN).square().mean() < 2e-3
