"""What every family must do, with diffusers as the oracle. A new one needs only its builder in support/pipelines.py."""

import json
from itertools import pairwise

import diffusers
import numpy as np
import peft
import pytest
import torch

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.families import FAMILIES
from tinsmith.diffusion.pipeline import open_pipeline

from support import pipelines
from support.pipelines import pixels, sampled_by_diffusers

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def loader(family, saved):
    return Loader(open_pipeline(str(saved(family))), torch.device("cpu"), torch.float32)


def test_images_are_those_of_diffusers(family, saved, generate):
    _, second = map(json.loads, generate(saved(family), "--count", 2, "--json").out.splitlines())
    assert second["seed"] == 8
    assert np.abs(pixels(second["path"]) - sampled_by_diffusers(saved(family), 8)).max() <= 1


def test_the_planner_knows_the_shapes_of_the_embeddings(loader):
    for name, encoder in loader.pipeline.encoders.items():
        real = encoder.embed(loader.load(name), encoder.tokenize("a dog " * 200))
        assert {key: each.shape for key, each in real.items()} == {k: (1, *v) for k, v in encoder.shapes().items()}


def test_decoding_undoes_the_scaling_of_encoding(loader):
    """The test of images holds decoding to diffusers, and this one holds encoding to decoding."""
    vae, autoencoder, raw = loader.load("vae").requires_grad_(False), loader.pipeline.autoencoder, []
    encode, decode = vae.encode, vae.decode
    vae.encode = lambda x: raw.append((encoded := encode(x)).latent_dist.mean) or encoded
    vae.decode = lambda z: raw.append(z) or decode(z)
    mean = autoencoder.encode_image(vae, pipelines.image(0, (32, 24)))["mean"]
    assert mean.shape == loader.pipeline.geometry().latent_shape(32, 24)
    autoencoder.decode_image(vae, mean[None])
    torch.testing.assert_close(*raw)


def test_a_denoiser_that_gave_the_target_would_lead_the_scheduler_to_the_clean_latents(loader):
    pipeline, scheduler = loader.pipeline, loader.pipeline.new_scheduler()
    clean, noise = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    add_noise = pipeline.noise_adder()
    levels = [add_noise(clean, noise, quantile) for quantile in np.linspace(0, 1, 2001)]
    assert all(first.timestep <= second.timestep for first, second in pairwise(levels))
    pipeline.schedule.set_timesteps(scheduler, 20, clean.shape)
    latents = None
    for timestep in scheduler.timesteps:
        nearest = levels[np.abs(np.array([each.timestep for each in levels]) - float(timestep)).argmin()]
        scale = pipeline.schedule.scale_input(scheduler, torch.ones(()), timestep)
        latents = nearest.noisy / scale if latents is None else latents
        assert (scale * latents - nearest.noisy).square().mean() < 2e-3
        latents = scheduler.step(nearest.target, timestep, latents).prev_sample
    assert (latents - clean).square().mean() < 2e-3


def test_a_lora_is_planned_learns_and_samples_alike_in_diffusers(
    family, saved, tinsmith_command, photos, generate, tmp_path
):
    run, options = tmp_path / "run", ("--method", "lora", "--steps", 4, "--lr", 1e-2, "--sample-count", 0)
    small = ("--resolution", 16, "--held-out-images", 1, "--dtype", "fp32", "--device", "cpu", "--batch-size", 2)
    tinsmith_command("finetune", "--model", saved(family), "--data", photos, "--out", run, *options, *small)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["held_out_loss_after"] < summary["held_out_loss_before"]
    theirs = diffusers.DiffusionPipeline.from_pretrained(saved(family))
    if hasattr(theirs, "load_lora_weights"):
        theirs.load_lora_weights(run / "final")
    else:
        peft.PeftModel.from_pretrained(getattr(theirs, FAMILIES[family].denoiser), run / "final")
    ours = pixels(generate(run).out)
    assert (
        np.abs(ours - sampled_by_diffusers(theirs)).max()
        <= 1
        < np.abs(ours - sampled_by_diffusers(saved(family))).max()
    )
