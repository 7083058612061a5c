import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tinsmith.audit import mps_audit
from tinsmith.integrations.diffusion import latents, text
from tinsmith.integrations.diffusion.components import Loader
from tinsmith.integrations.diffusion.files import is_pipeline, open_pipeline

from support import pipelines

CPU = torch.device("cpu")


@pytest.fixture
def generate(tinsmith_command, tmp_path):
    def command(model, *options, status=0):
        usual = ("--prompt", "a dog", "--resolution", "32x24", "--steps", 3, "--seed", 7, "--device", "cpu")
        return tinsmith_command(
            "generate", "--model", model, "--out", tmp_path / "out", *usual, *options, status=status
        )

    return command


def pixels(picture):
    return np.asarray(picture if isinstance(picture, Image.Image) else Image.open(picture.strip()), dtype=int)


def drawn_by_diffusers(folder, seed=7, **options):
    pipeline, generator = diffusers.DiffusionPipeline.from_pretrained(folder), torch.Generator().manual_seed(seed)
    return pixels(
        pipeline("a dog", width=32, height=24, num_inference_steps=3, generator=generator, **options).images[0]
    )


def rewritten(model, copy, component, change):
    (path,) = (shutil.copytree(model, copy) / component).glob("*.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path)
    return copy


@pytest.mark.parametrize(("family", "negative"), [("sd", None), ("sdxl", None), ("sdxl", "a cat"), ("flux", None)])
def test_pictures_are_those_of_diffusers(family, negative, saved, generate):
    options = ("--negative-prompt", negative) if negative else ()
    _, second = map(json.loads, generate(saved(family), "--count", 2, "--json", *options).out.splitlines())
    assert second["seed"] == 8
    assert np.abs(pixels(second["path"]) - drawn_by_diffusers(saved(family), 8, negative_prompt=negative)).max() <= 1


def test_fp16_keeps_wider_what_would_overflow(saved, generate, tmp_path):
    name = "decoder.conv_in.bias"
    loud = rewritten(saved("flux"), tmp_path / "loud", "vae", lambda tensors: tensors | {name: tensors[name] * 1e6})
    loader = Loader(open_pipeline(str(loud)), CPU, torch.float16)
    assert (loader.dtype_of("vae"), loader.dtype_of("text_encoder_2")) == (torch.float32, torch.bfloat16)
    with mps_audit() as report:
        path = generate(loud, "--dtype", "fp16", "--vae-dtype", "fp16", "--steps", 1).out
    assert not report.findings, report
    assert np.abs(pixels(path) - pixels(generate(loud, "--steps", 1).out)).mean() < 1


def test_a_large_picture_is_decoded_in_tiles_that_join_up():
    torch.manual_seed(0)
    vae, sample = pipelines.vae(mid_block_add_attention=False).requires_grad_(False), torch.randn(1, 4, 100, 200)
    whole = (vae.decode(sample / vae.config.scaling_factor).sample[0].clamp(-1, 1).permute(1, 2, 0) + 1) * 127.5
    shapes = []
    vae.decoder.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert np.abs(pixels(latents.decode(vae, sample)) - whole.numpy()).mean() < 2
    assert max(shapes, key=torch.Size.numel) == (1, 4, 96, 96)


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_the_planner_knows_the_shapes_of_the_embeddings(family, saved):
    loader = Loader(pipeline := open_pipeline(str(saved(family))), CPU, torch.float32)
    for name, tokenizer in text.open_tokenizers(pipeline).items():
        tokens = torch.tensor([tokenizer("a dog")])
        real = text.embed(pipeline.family, name, loader.load(name), tokens)
        empty = text.empty_embedding(pipeline, name, tokens)
        assert {key: each.shape for key, each in empty.items()} == {key: each.shape for key, each in real.items()}


def test_the_first_published_files_load_too(saved, generate, tmp_path):
    """They have other names for the VAE's attention and for CLIP's layers, and some come only as a variant."""

    def old_name(key):
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            key = key.replace(new, old)
        return key

    old = rewritten(saved("sd"), tmp_path / "a", "vae", lambda all_: {old_name(k): v for k, v in all_.items()})
    prefixed = lambda all_: {"text_model." + k.removeprefix("text_model."): v for k, v in all_.items()}  # noqa: E731
    old = rewritten(old, tmp_path / "b", "text_encoder", prefixed)
    (path,) = (old / "unet").glob("*.safetensors")
    path.rename(path.with_suffix(".fp16.safetensors"))
    assert (pixels(generate(old).out) == pixels(generate(saved("sd")).out)).all()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0001.png", "0002.png"]


def test_a_pipeline_is_found_in_the_hubs_cache(saved, generate, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--some--pipeline", "c" * 40
    shutil.copytree(saved("flux"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert not is_pipeline("some/other")
    assert pixels(generate("some/pipeline", "--steps", 1).out).shape == (24, 32, 3)


def test_damaged_files_are_explained(saved, generate, tmp_path):
    model = rewritten(saved("sd"), tmp_path / "copy", "unet", lambda tensors: dict(list(tensors.items())[1:]))
    assert "lacks 1 of the model's weights" in generate(model, status=2).err
    (path,) = (model / "unet").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:100])
    assert "cannot load the unet" in generate(model, status=2).err
    path.rename(path.with_suffix(".bin"))
    assert "never loads pickles" in generate(model, status=2).err
    (model / "model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    assert "is a KandinskyPipeline" in generate(model, status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--resolution", "30x24"), "give --resolution 32x24"),
        (("--resolution", "large"), "such as 1024 or 1216x832"),
        (("--negative-prompt", "a cat"), "Flux takes none"),
        (("--temperature", 0), "only for language models"),
        (("--guidance", "nan"), "finite"),
        (("--out", "one.png", "--count", 2), "is one file"),
        (("--out", __file__), "cannot write"),
    ],
)
def test_a_mistake_is_explained(options, message, saved, generate):
    assert message in generate(saved("flux"), *options, status=2).err
