"""A step's loss and gradients are those of diffusers' DreamBooth scripts, which are restated here on its pipelines."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tinsmith.diffusion.data.dataset import crop_examples
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.folder import Reading, read_examples
from tinsmith.diffusion.task import Batches
from tinsmith.runs.settings import Settings

from support import pipelines
from support.image_adapters import loaded_for


def flux2(made, pixels, captions, spread, noised):
    latents = made._patchify_latents(made.vae.encode(pixels).latent_dist.mode())
    mean, variance = (each.view(1, -1, 1, 1) for each in (made.vae.bn.running_mean, made.vae.bn.running_var))
    noisy, timesteps, target = noised((latents - mean) / (variance + made.vae.config.batch_norm_eps).sqrt())
    (text, text_ids), ids = made.encode_prompt(captions), made._prepare_latent_ids(latents)
    prediction = made.transformer(made._pack_latents(noisy), text, timesteps / 1000, ids, text_ids).sample
    return made._unpack_latents_with_ids(prediction, ids), target


def z_image(made, pixels, captions, spread, noised):
    config = made.vae.config
    latents = (made.vae.encode(pixels).latent_dist.mode() - config.shift_factor) * config.scaling_factor
    (noisy, timesteps, target), text = noised(latents), made.encode_prompt(list(captions))[0]
    prediction = made.transformer(list(noisy.unsqueeze(2)), (1000 - timesteps) / 1000, text).sample
    return -torch.stack(prediction).squeeze(2), target


def qwen_image(made, pixels, captions, spread, noised):
    config, encoded = made.vae.config, made.vae.encode(pixels.unsqueeze(2)).latent_dist
    mean, deviation = (torch.tensor(each).view(1, -1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
    noisy, timesteps, target = noised(((encoded.mean + encoded.std * spread.unsqueeze(2) - mean) / deviation)[:, :, 0])
    (text, mask), shapes = made.encode_prompt(captions), [(1, noisy.shape[2] // 2, noisy.shape[3] // 2)] * len(noisy)
    prediction = made.transformer(made._pack_latents(noisy, *noisy.shape), text, mask, timesteps / 1000, shapes).sample
    return made._unpack_latents(prediction, *pixels.shape[2:], made.vae_scale_factor)[:, :, 0], target


@pytest.mark.parametrize("script", [flux2, z_image, qwen_image])
def test_the_loss_is_that_of_the_script(script, saved, tmp_path):
    """At the same noise, for captions of unlike lengths, which the scripts pad and mask."""
    family, folder = script.__name__, pipelines.write_images(tmp_path / "photos", [(32, 32)] * 2)
    (folder / "1.txt").write_text("a dog that is asleep in a bucket, seen from above")
    rows = crop_examples(read_examples(folder, Reading())[0], 32, 4)
    loaded = loaded_for(Settings(str(saved(family)), folder, method="full"))
    loaded.checkpoint_activations()
    inputs = Batches(Encodings(loaded.loader, None)).for_training([(row, n) for n, row in enumerate(rows)], 3, 1)
    ours = sum(map(loaded.summed_loss, inputs)) / len(rows)

    timesteps, generators = (
        torch.cat([each.timesteps for each in inputs]),
        map(np.random.default_rng, ([3, 1, 0], [3, 1, 1])),
    )
    shape = (2, *inputs[0].noisy.shape[1:])
    draws = [(each.random(), each.standard_normal(shape, dtype=np.float32))[1] for each in generators]
    (spread, noise), sigmas = torch.from_numpy(np.stack(draws, 1)), timesteps.view(-1, 1, 1, 1) / 1000
    made, captions = pipelines.pipeline(family), [row.example.caption for row in rows]
    pixels = made.image_processor.preprocess([pipelines.image(seed, (32, 32)) for seed in range(2)])
    both = script(made, pixels, captions, spread, lambda x: ((1 - sigmas) * x + sigmas * noise, timesteps, noise - x))
    theirs = functional.mse_loss(*both)

    def with_gradients(loss, model):
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    torch.testing.assert_close(with_gradients(ours, loaded.denoiser), with_gradients(theirs, made.transformer))
