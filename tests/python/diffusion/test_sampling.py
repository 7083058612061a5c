import shutil

import numpy as np
import pytest
import torch

from tinsmith.audit import mps_audit
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.latents import Autoencoder
from tinsmith.diffusion.pipeline import open_pipeline

from support import pipelines
from support.pipelines import pixels, sampled_by_diffusers, with_weight

CPU = torch.device("cpu")


def test_a_negative_prompt_steers_as_in_diffusers(saved, generate):
    ours = pixels(generate(saved("sdxl"), "--negative-prompt", "a cat").out)
    assert np.abs(ours - sampled_by_diffusers(saved("sdxl"), negative_prompt="a cat")).max() <= 1


def test_fp16_keeps_wider_what_would_overflow(saved, generate, tmp_path):
    loud = with_weight(saved("flux"), tmp_path / "loud", "vae", "decoder.conv_in.bias", lambda bias: bias * 1e6)
    loader = Loader(open_pipeline(str(loud)), CPU, torch.float16)
    assert (loader.dtype_of("vae"), loader.dtype_of("text_encoder_2")) == (torch.float32, torch.bfloat16)
    with mps_audit() as report:
        path = generate(loud, "--dtype", "fp16", "--vae-dtype", "fp16", "--steps", 1).out
    assert not report.findings, report
    assert np.abs(pixels(path) - pixels(generate(loud, "--steps", 1).out)).mean() < 1


def test_a_large_image_is_decoded_in_tiles_that_join_up():
    torch.manual_seed(0)
    vae, sample = pipelines.vae(mid_block_add_attention=False).requires_grad_(False), torch.randn(1, 4, 100, 200)
    whole = (vae.decode(sample / vae.config.scaling_factor).sample[0].clamp(-1, 1).permute(1, 2, 0) + 1) * 127.5
    shapes = []
    vae.decoder.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert np.abs(pixels(Autoencoder().decode_image(vae, sample)) - whole.numpy()).mean() < 2
    assert max(shapes, key=torch.Size.numel) == (1, 4, 96, 96)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--resolution", "30x24"), "give --resolution 32x24"),
        (("--resolution", "large"), "such as 1024 or 1216x832"),
        (("--negative-prompt", "a cat"), "Flux takes none"),
        (("--temperature", 0), "only for language models"),
        (("--max-new-tokens", 256), "--max-new-tokens is only for language models"),
        (("--guidance", "nan"), "finite"),
        (("--out", "one.png", "--count", 2), "is one file"),
        (("--out", __file__), "cannot write"),
    ],
)
def test_a_mistake_is_explained(options, message, saved, generate):
    assert message in generate(saved("flux"), *options, status=2).err


@pytest.mark.parametrize(
    ("family", "file", "change", "options"),
    [
        ("flux2", "model_index.json", {"is_distilled": True}, {}),
        ("z_image", "scheduler/scheduler_config.json", {"shift": 3.0}, {"guidance_scale": 0.0}),
    ],
)
def test_a_distilled_model_samples_without_guidance(family, file, change, options, saved, generate, tmp_path):
    pipelines.edit_json((model := shutil.copytree(saved(family), tmp_path / "distilled")) / file, **change)
    assert abs(pipelines.pixels(generate(model).out) - pipelines.sampled_by_diffusers(model, **options)).max() <= 1
    assert "needs a --guidance above" in generate(model, "--negative-prompt", "a cat", status=2).err


@pytest.mark.parametrize(("family", "keyword"), [("z_image", "guidance_scale"), ("qwen_image", "true_cfg_scale")])
def test_guidance_is_counted_as_its_pipeline_does(family, keyword, saved, generate):
    ours = pipelines.pixels(generate(saved(family), "--guidance", 9, "--negative-prompt", "a cat").out)
    assert abs(ours - pipelines.sampled_by_diffusers(saved(family), negative_prompt="a cat", **{keyword: 9})).max() <= 1
