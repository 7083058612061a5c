"""The Hub's own client, against a repository that is served from a folder."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
from huggingface_hub import constants

from tinsmith.diffusion.pipeline import is_pipeline, open_pipeline

from support import loopback_hub
from support.loopback_hub import COMMIT, serving
from support.pipelines import edit_json, pixels, write_images

NAME = "some/pipeline"
UNET = "unet/diffusion_pytorch_model"
DUPLICATES = ("whole.safetensors", "whole.ckpt", f"{UNET}.bin", f"{UNET}.non_ema.safetensors", "vae_1_0/config.json")


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("sd"), tmp_path / "repository")
    edit_json(folder / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files |= dict.fromkeys(DUPLICATES, b"{}") | {f"{UNET}.fp16.safetensors": files[f"{UNET}.safetensors"]}
    files |= {"safety_checker/config.json": b"{}", "safety_checker/model.safetensors": files[f"{UNET}.safetensors"]}
    with serving(NAME, files, tmp_path / "hub", monkeypatch) as server:
        yield server


def weights_among(files):
    return sorted(each for each in files if each.endswith((".safetensors", ".bin", ".ckpt")))


def test_each_weight_is_fetched_once_and_only_when_needed(hub, tinsmith_command, photos, generate, monkeypatch):
    tinsmith_command("data", photos, "--model", NAME)
    assert not weights_among(hub.fetched)
    pipeline = open_pipeline(NAME)
    for name in pipeline.models:
        pipeline.weight_files(name)
    wanted = ["text_encoder/model", UNET, "vae/diffusion_pytorch_model"]
    assert weights_among(hub.fetched) == [f"{each}.safetensors" for each in wanted]
    assert not set(hub.fetched) & set(DUPLICATES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not is_pipeline("some/other")
    assert pixels(generate(NAME, "--steps", 1).out).shape == (24, 32, 3)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_variant_serves_if_it_is_in_the_cache_or_the_only_one(is_cached, hub):
    if is_cached:
        huggingface_hub.hf_hub_download(NAME, f"{UNET}.fp16.safetensors")
    else:
        del hub.files[f"{UNET}.safetensors"]
    assert [path.name for path in open_pipeline(NAME).weight_files("unet")] == [
        "diffusion_pytorch_model.fp16.safetensors"
    ]
    assert weights_among(hub.fetched) == [f"{UNET}.fp16.safetensors"]


def test_shards_are_those_that_their_index_names(hub):
    shards = [f"{UNET}-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = {"weight_map": {shard: shard.removeprefix("unet/") for shard in shards}}
    hub.files |= dict.fromkeys(shards, b"{}") | {f"{UNET}.safetensors.index.json": json.dumps(index).encode()}
    del hub.files[f"{UNET}.safetensors"]
    assert len(open_pipeline(NAME).weight_files("unet")) == 2
    assert weights_among(hub.fetched) == shards


def test_a_whole_pipeline_keeps_its_safety_checker(hub, finetune, tmp_path):
    finetune(NAME, tmp_path / "run", "--steps", 1, "--batch-size", 1, "--keep-checkpoints", 0)
    for name in ("safety_checker/config.json", "safety_checker/model.safetensors"):
        assert (tmp_path / "run" / "final" / name).read_bytes() == hub.files[name]


def test_telling_a_pipeline_imports_no_torch(hub, saved):
    check = "print(*map(is_pipeline, sys.argv[1:]), 'torch' in sys.modules)"
    script = f"import sys; from tinsmith.diffusion.pipeline import is_pipeline; {check}"
    open_pipeline(NAME)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    printed = subprocess.check_output([sys.executable, "-c", script, saved("sd"), NAME], env=environment, text=True)
    assert printed.split() == ["True", "True", "False"]


def test_a_busy_hub_does_not_make_a_language_model_of_a_pipeline(hub):
    hub.fault = lambda path: len(hub.requests) <= 2 and 503
    assert is_pipeline(NAME)


def test_a_gated_or_misspelt_name_is_explained(hub, finetune, generate, tmp_path):
    hub.is_gated = True
    assert "is gated; accept its terms" in finetune(NAME, tmp_path / "run", status=2).err
    assert "check the name and the network" in finetune("some/other", tmp_path / "run", status=2).err
    assert "check the name and the network" in generate("some/other", status=2).err


def test_an_adapter_keeps_to_the_revision_of_its_base(hub, finetune, generate, tinsmith_command, tmp_path, monkeypatch):
    run, photos = tmp_path / "run", write_images(tmp_path / "photos", [(8, 8)])
    finetune(NAME, run, "--method", "lora", "--steps", 1, "--batch-size", 1)
    score = ("eval", "--model", run, "--data", photos, "--resolution", 8, "--device", "cpu", "--json")
    image, scores = pixels(generate(run).out), tinsmith_command(*score).json

    monkeypatch.setattr(loopback_hub, "COMMIT", "d" * 40)
    original = hub.files[f"{UNET}.safetensors"]
    doubled = {key: 2 * each for key, each in safetensors.torch.load(original).items()}
    hub.files[f"{UNET}.safetensors"] = safetensors.torch.save(doubled)
    assert (pixels(generate(run).out) == image).all()
    assert tinsmith_command(*score).json == scores
    shutil.copytree(run, tmp_path / "resumed")
    finetune(NAME, tmp_path / "resumed", "--method", "lora", "--steps", 2, "--batch-size", 1, "--resume")

    # Where that revision is gone, the latest will do only if it has the same weights.
    hub.fault = lambda path: COMMIT in path and 404
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert "no longer has the weights" in generate(run, status=2).err
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.files[f"{UNET}.safetensors"] = original
    assert (pixels(generate(run).out) == image).all()
