"""The one file for ComfyUI and Draw Things: read by their rules, it must give the weights that peft merges."""

import json

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tinsmith.diffusion.families import FAMILIES
from tinsmith.models.merging import merge_weights
from tinsmith.runs.folder import RunFolder

from support import pipelines
from support.image_adapters import patch_as_comfyui, patch_as_draw_things, trained

METHODS = {
    "lora": {"method": "lora"},
    "dora": {"method": "lora", "dora": True},
    "lokr": {"method": "lokr", "factor": 2},
}


def plain(family, loaded):
    return {name: each for name, each in pipelines.pipeline(family).components.items() if name in loaded.models}


def named(loaded, folder):
    loaded.save_named(RunFolder(folder))
    return load_file(folder / f"{folder.name}.safetensors")


def assert_merged(models, loaded):
    for name, model in models.items():
        torch.testing.assert_close(model.state_dict(), merge_weights(loaded.models[name]).state_dict())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_comfyui_applies_every_layer(family, method, saved, tmp_path):
    loaded = trained(saved(family), tmp_path / "final", **METHODS[method])
    models = plain(family, loaded)
    assert patch_as_comfyui(models, named(loaded, tmp_path)) == []
    assert_merged(models, loaded)


@pytest.mark.parametrize("method", METHODS)
def test_and_so_it_does_with_convolutions(method, saved, tmp_path):
    loaded = trained(saved("sd"), tmp_path / "final", target_layers=("conv1", "proj_in"), **METHODS[method])
    models = plain("sd", loaded)
    assert patch_as_comfyui(models, named(loaded, tmp_path)) == []
    assert_merged(models, loaded)


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_draw_things_applies_a_lora(family, saved, tmp_path):
    loaded = trained(saved(family), tmp_path / "final", method="lora")
    models = plain(family, loaded)
    left = patch_as_draw_things(models, named(loaded, tmp_path))
    if "transformer" in models:  # for whose text encoders it takes none
        models, left = {"transformer": models["transformer"]}, [key for key in left if key.startswith("transformer")]
    assert left == []
    assert_merged(models, loaded)


@pytest.mark.parametrize(("family", "method"), [("sdxl", "dora"), ("flux", "lokr")])
def test_a_run_from_before_these_files_exports_the_same_one(family, method, saved, tinsmith_command, tmp_path):
    loaded = trained(saved(family), final := tmp_path / "final", **METHODS[method])
    (final / "tinsmith_images.json").unlink()
    tinsmith_command("export", final.parent, "--out", out := tmp_path / "dog.safetensors")
    torch.testing.assert_close(load_file(out), named(loaded, tmp_path), rtol=0, atol=0)
    assert "already exists" in tinsmith_command("export", final, "--out", out, status=2).err
    assert "holds only an adapter" in tinsmith_command("plan", "--model", out, status=2).err


def test_it_names_its_base_rank_and_trigger_word_but_no_path(saved, tinsmith_command, tmp_path):
    trained(saved("sdxl"), final := tmp_path / "final", method="lora")
    pipelines.edit_json(final / "tinsmith_images.json", trigger="sks")
    tinsmith_command("export", final, "--out", out := tmp_path / "rex.safetensors")
    about = safe_open(out, "pt").metadata()
    assert about["modelspec.architecture"] == "stable-diffusion-xl-v1-base/lora"
    assert (about["modelspec.title"], about["modelspec.trigger_phrase"]) == ("rex", "sks")
    assert (about["ss_network_dim"], about["ss_sd_model_name"]) == ("2", saved("sdxl").name)
    assert str(saved("sdxl").parent) not in json.dumps(about)


def test_each_grid_has_the_adapter_that_gave_it(saved, finetune, generate, tmp_path):
    run, grids = tmp_path / "dog", ("--sample-count", 1, "--sample-steps", 1, "--sample-every", 1)
    finetune(saved("sd"), run, "--method", "lora", "--batch-size", 1, *grids)
    files = [grid.with_suffix(".safetensors") for grid in sorted(run.glob("samples/*.png"))]
    _, middle, last = map(load_file, files)
    torch.testing.assert_close(last, load_file(run / "dog.safetensors"), rtol=0, atol=0)
    assert any(not torch.equal(middle[key], last[key]) for key in last)
    theirs = diffusers.DiffusionPipeline.from_pretrained(saved("sd"))
    theirs.load_lora_weights(files[-1])
    assert abs(pipelines.pixels(generate(run).out) - pipelines.sampled_by_diffusers(theirs)).max() <= 1
