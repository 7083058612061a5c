"""Each library that loads an adapter must compute what the model that was trained did."""

import copy
import shutil
from dataclasses import replace

import diffusers
import peft
import pytest
import torch
from lycoris import create_lycoris_from_weights
from safetensors.torch import load_file, save_file

from tinsmith.cli import main
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.workload import diffusion_workload
from tinsmith.errors import UsageError
from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.runs.settings import Settings

from support import pipelines
from support.image_adapters import loaded_for, trained


@torch.no_grad()
def output(family, name, model):
    if name.startswith("text"):
        return model.eval()(torch.arange(40, 54)[None]).last_hidden_state
    return model.eval()(**pipelines.denoiser_inputs(family)).sample


def assert_alike(family, loaded, model_named):
    for name, model in loaded.models.items():
        torch.testing.assert_close(
            output(family, name, model_named(name)), output(family, name, model), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("family", "dora"), [("sd", False), ("sd", True), ("sdxl", False), ("flux", False)])
def test_diffusers_and_peft_load_a_lora(family, dora, saved, tmp_path):
    loaded = trained(saved(family), folder := tmp_path / "final", method="lora", dora=dora)
    pipeline, name = diffusers.DiffusionPipeline.from_pretrained(saved(family)), next(iter(loaded.models))
    plain = copy.deepcopy(pipeline.components[name])
    assert (output(family, name, plain) - output(family, name, loaded.models[name])).abs().max() > 0.01
    pipeline.load_lora_weights(folder)
    assert_alike(family, loaded, pipeline.components.get)
    with_peft = peft.PeftModel.from_pretrained(plain, folder)
    assert_alike(family, loaded, (pipeline.components | {name: with_peft}).get)


@pytest.mark.parametrize(("family", "factor"), [("sd", 4), ("flux", 8)])
def test_peft_and_lycoris_load_a_lokr(family, factor, saved, tmp_path):
    loaded = trained(saved(family), folder := tmp_path / "final", method="lokr", factor=factor)
    plain = diffusers.DiffusionPipeline.from_pretrained(saved(family)).components
    folders = {name: folder / name if name.startswith("text") else folder for name in loaded.models}
    assert_alike(family, loaded, lambda name: peft.PeftModel.from_pretrained(copy.deepcopy(plain[name]), folders[name]))
    for name, own in folders.items():
        network, _ = create_lycoris_from_weights(1.0, str(own / "lycoris.safetensors"), plain[name])
        network.apply_to()
    assert_alike(family, loaded, plain.get)


@pytest.mark.parametrize(("family", "method", "quantize"), [("sdxl", "lora", None), ("flux", "lokr", "nf4")])
def test_an_export_is_the_model_that_was_trained(family, method, quantize, saved, tinsmith_command, tmp_path):
    loaded = trained(saved(family), tmp_path / "final", method=method, quantize=quantize)
    tinsmith_command("export", tmp_path, "--out", tmp_path / "merged", "--device", "cpu")
    assert_alike(family, loaded, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "merged").components.get)


def test_an_adapter_whose_pipeline_has_changed_is_refused_unless_that_is_named(saved, tmp_path, capsys):
    base = shutil.copytree(saved("sd"), tmp_path / "base")
    trained(base, tmp_path / "final", method="lora")
    (path,) = base.glob("unet/*.safetensors")
    save_file({key: 2 * each for key, each in load_file(path).items()}, path)
    with pytest.raises(UsageError, match="no longer has the weights"):
        loaded_for(Settings(str(tmp_path), tmp_path, method="lora"))
    export = ["export", str(tmp_path), "--out", str(tmp_path / "merged"), "--device", "cpu"]
    assert (main(export), "no longer has the weights" in capsys.readouterr().err) == (2, True)
    assert main([*export, "--model", str(base)]) == 0


def test_an_export_can_be_narrowed_but_for_its_vae(saved, tinsmith_command, tmp_path):
    tinsmith_command("export", saved("flux"), "--out", tmp_path / "narrow", "--dtype", "bf16", "--device", "cpu")
    dtypes = {
        path.parent.name: {each.dtype for each in load_file(path).values()} for path in tmp_path.rglob("*tensors")
    }
    assert dtypes.pop("vae") == {torch.float32}
    assert list(dtypes.values()) == [{torch.bfloat16}] * 3


def test_a_run_goes_on_from_an_adapter_or_merges_it(saved, tmp_path):
    loaded = trained(saved("flux"), tmp_path / "final", method="lora", quantize="int8")
    assert any(isinstance(module, QuantizedLinear) for module in loaded.loader.load("text_encoder_2").modules())
    settings = Settings(str(tmp_path), tmp_path, method="lora")
    further, whole = loaded_for(settings), loaded_for(replace(settings, method="full", train_text_encoder=True))
    for each in (further, whole):
        assert_alike("flux", loaded, each.models.__getitem__)
    assert all(each.requires_grad == ("lora" in name) for name, each in further.models.named_parameters())
    assert all(each.requires_grad and "lora" not in name for name, each in whole.models.named_parameters())
    with pytest.raises(UsageError, match="was made with another --rank"):
        diffusion_workload(replace(settings, rank=4), [])


def test_weights_are_quantized_as_in_training_whatever_dtype_they_run_in(saved, tmp_path):
    loaded = trained(saved("flux"), tmp_path / "final", method="lora", quantize="nf4")
    narrow = Loader(open_pipeline(str(tmp_path)), torch.device("cpu"), torch.bfloat16).load("transformer")
    layers = {name: each for name, each in narrow.named_modules() if isinstance(each, QuantizedLinear)}
    assert {layer.weight_dtype for layer in layers.values()} == {torch.bfloat16}
    for name, layer in layers.items():
        assert torch.equal(layer.quantized, loaded.denoiser.get_submodule(name).quantized)


def test_a_text_encoder_is_never_held_in_less_than_int8(saved):
    loader = Loader(open_pipeline(str(saved("flux"))), torch.device("cpu"), torch.float32, "nf4")
    schemes = {
        name: {each.scheme for each in loader.load(name).modules() if isinstance(each, QuantizedLinear)}
        for name in loader.pipeline.models
    }
    assert schemes == {"vae": set(), "text_encoder": set(), "text_encoder_2": {"int8"}, "transformer": {"nf4"}}
