"""Pipelines as they were published, which differ from what `save_pretrained` writes today."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch

from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.errors import UsageError

from support import pipelines
from support.pipelines import edit_json, edit_weights, pixels, sampled_by_diffusers

OLD_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def old_vae(tensors):
    for new, old in OLD_ATTENTION.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    return tensors


def old_clip(tensors):
    positions = {"embeddings.position_ids": torch.arange(16)[None]}
    return {"text_model." + key.removeprefix("text_model."): each for key, each in (tensors | positions).items()}


@pytest.fixture(scope="module")
def first(saved, tmp_path_factory):
    """With the oddities of Stable Diffusion 1.4, 1.5 and 2.1."""
    folder = shutil.copytree(saved("sd"), tmp_path_factory.mktemp("first") / "pipeline")
    edit_weights(folder / "vae", old_vae)
    edit_weights(folder / "text_encoder", old_clip)
    edit_json(folder / "text_encoder" / "config.json", bos_token_id=0, pad_token_id=1, eos_token_id=2)
    edit_json(folder / "unet" / "config.json", _diffusers_version="0.2.2", upcast_attention=True)
    edit_json(folder / "scheduler" / "scheduler_config.json", steps_offset=0)

    shutil.rmtree(tokenizer := folder / "tokenizer")
    tokenizer.mkdir()
    (tokenizer / "vocab.json").write_text(json.dumps(pipelines.clip_tokenizer().get_vocab()))
    (tokenizer / "merges.txt").write_text("#version: 0.2\n")
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 16, "pad_token": "<|endoftext|>"}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    (tokenizer / "special_tokens_map.json").write_text('{"pad_token": "z"}')

    (extractor := folder / "feature_extractor").mkdir()
    (extractor / "preprocessor_config.json").write_text('{"feature_extractor_type": "CLIPFeatureExtractor"}')
    edit_json(folder / "model_index.json", feature_extractor=["transformers", "CLIPImageProcessor"])
    return folder


@pytest.mark.filterwarnings("ignore:The configuration file")
def test_the_first_files_sample_as_in_diffusers_and_so_does_their_export(
    first, generate, tinsmith_command, tmp_path, monkeypatch
):
    monkeypatch.setattr("tinsmith.models.files.tensor_files._LEAST_SHARD_BYTES", 1)  # a real VAE is larger than a shard
    tinsmith_command("export", first, "--out", tmp_path / "exported", "--device", "cpu")
    assert np.abs(pixels(generate(first).out) - sampled_by_diffusers(tmp_path / "exported")).max() <= 1
    assert (tmp_path / "exported" / "feature_extractor" / "preprocessor_config.json").is_file()


def test_the_first_configurations_are_read_as_diffusers_reads_them(first):
    pipeline = open_pipeline(str(first))
    with pytest.warns(FutureWarning):
        theirs = diffusers.DiffusionPipeline.from_pretrained(first)
    assert pipeline.geometry().resolution == theirs.unet.config.sample_size * theirs.vae_scale_factor == 128
    tokens = pipeline.encoders["text_encoder"].tokenize("a")["input_ids"]
    assert tokens[0, -1] == theirs.tokenizer.convert_tokens_to_ids("z")


def test_a_flux_without_guidance_in_shards_samples_as_in_diffusers(generate, tmp_path):
    """As FLUX.1-schnell is. Its T5 says that nothing is tied, yet stores its embedding once."""
    made = pipelines.pipeline("flux")
    made.transformer = type(made.transformer).from_config(made.transformer.config, guidance_embeds=False)
    made.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    made.save_pretrained(folder := tmp_path / "schnell", max_shard_size=30_000)
    edit_json(folder / "text_encoder_2" / "config.json", tie_word_embeddings=False)
    assert np.abs(pixels(generate(folder, "--guidance", 0).out) - sampled_by_diffusers(folder)).max() <= 1
    assert "leave out --guidance" in generate(folder, "--guidance", 3.5, status=2).err
    (shard := max(folder.glob("transformer/*.safetensors"))).unlink()
    assert f"lacks transformer/{shard.name}" in generate(folder, status=2).err


def test_latents_that_are_scaled_by_the_channel_are_refused(saved, tmp_path):
    folder = shutil.copytree(saved("sdxl"), tmp_path / "copy")
    edit_json(folder / "vae" / "config.json", latents_mean=[1.0] * 4, latents_std=[8.0] * 4)
    with pytest.raises(UsageError, match="scales each channel"):
        open_pipeline(str(folder)).geometry()


def test_damaged_files_are_explained(saved, generate, tmp_path):
    model = shutil.copytree(saved("sd"), tmp_path / "copy")
    edit_weights(model / "unet", lambda tensors: dict(list(tensors.items())[1:]))
    assert "lacks 1 of the model's weights" in generate(model, status=2).err
    (path,) = (model / "text_encoder").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:100])
    assert "cannot load the text_encoder" in generate(model, status=2).err
    path.rename(path.with_suffix(".bin"))
    assert "never loads pickles" in generate(model, status=2).err
    (model / "model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    assert "is a KandinskyPipeline" in generate(model, status=2).err
