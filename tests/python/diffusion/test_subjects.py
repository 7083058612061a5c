"""What teaching a subject takes: the defaults, dropped and long captions, masks, rates and sample prompts."""

import json
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tinsmith.audit import mps_audit
from tinsmith.cli.options import with_defaults
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import crop_examples
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.folder import Reading, read_examples
from tinsmith.diffusion.model import LoadedModels
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.task import Batches
from tinsmith.diffusion.text import Tokenizers
from tinsmith.diffusion.workload import diffusion_workload
from tinsmith.runs.config import options_of, read_config, to_toml
from tinsmith.runs.resume import open_run

from support import pipelines
from support.pipelines import pixels
from support.runs import losses

# The small tokenizers take a letter as a token, and 14 of them in a window.
PIECES = ("a very small pups", "in a hat")
LONG = " ".join(PIECES)
USUAL = {"method": "lora", "steps": 1000, "batch_size": 1, "lr": 1e-4, "schedule": "constant", "warmup_steps": 0}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, USUAL | {"alpha": 16}),
        ({"rank": 8}, USUAL | {"alpha": 8}),
        ({"quantize": "nf4"}, USUAL),
        ({"method": "full"}, {"lr": 1e-5, "steps": 1000, "alpha": None}),
        ({"method": "lokr"}, {"lr": 1e-3, "alpha": None}),
        ({"optimizer": "lion"}, {"lr": 2e-5}),
        ({"epochs": 3, "lr": 3e-4}, {"epochs": 3, "steps": None, "lr": 3e-4}),
        ({"min_lr": 0.0}, {"schedule": "cosine", "warmup_steps": None}),
        ({"from_scratch": True}, {"method": "full", "lr": 5e-4, "schedule": "cosine"}),
        ({"text_encoder_lr": 1e-5}, {"train_text_encoder": True}),
    ],
)
def test_the_defaults(given, expected, saved):
    settings = with_defaults({"model": str(saved("sd"))} | given)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_an_adapter_goes_on_as_it_was_made(saved, finetune, tmp_path):
    finetune(saved("sd"), tmp_path / "run", "--method", "lokr", "--factor", 2, "--rank", 2, "--steps", 1)
    for model in ("run", "run/checkpoints/step-00000001"):
        settings = with_defaults({"model": str(tmp_path / model)})
        assert (settings.method, settings.alpha) == ("lokr", None)
        diffusion_workload(settings, [])


def test_a_run_that_an_earlier_version_saved_gets_no_new_default(saved, photos, tmp_path):
    stored = {"model": str(saved("sd")), "data": str(photos), "method": "lora", "lr": 2e-4, "schedule": "cosine"}
    (tmp_path / "settings.toml").write_text(to_toml(stored | {"batch_size": 4, "sample_prompt": "a dog, asleep"}))
    (tmp_path / "metrics.jsonl").touch()
    with open_run({"resume": True, "out": tmp_path}, with_defaults, lambda name, *_: name) as run:
        options = options_of(run.settings)
    assert not options.keys() & {"steps", "epochs", "alpha", "warmup_steps"}
    assert (options["plain_images"], options["sample_prompt"]) == (True, ["a dog, asleep"])


def loaded_with_batches(model, folder, caption, **options):
    loader = Loader(open_pipeline(str(model)), torch.device("cpu"), torch.float32)
    rows = crop_examples(read_examples(folder, Reading(caption))[0], pipelines.SIZE, 4)
    batches = Batches(Encodings(loader, None), **options)
    batches.prepare(rows)
    return LoadedModels(loader, {"unet": loader.load("unet")}), batches, rows


def test_a_mask_weighs_each_latents_error(saved, tmp_path):
    folder = pipelines.write_images(tmp_path / "photos", [(32, 32)] * 2)
    weights = torch.ones(2, 1, 16, 16)
    weights[0, :, 4:], weights[0, :, :, :2] = 0, 0.2
    Image.fromarray(np.kron((255 * weights[0, 0]).byte(), np.ones((2, 2), np.uint8))).save(folder / "0-masklabel.png")
    loaded, batches, rows = loaded_with_batches(saved("sd"), folder, None)
    (inputs,) = batches.for_training([(row, n) for n, row in enumerate(rows)], 0, 1)
    prediction = loaded.denoiser(inputs.noisy, inputs.timesteps, inputs.texts["text_encoder"]["states"]).sample
    expected = (weights * (prediction - inputs.targets) ** 2).mean((1, 2, 3)).sum()
    torch.testing.assert_close(loaded.summed_loss(inputs), expected)
    unmasked = replace(rows[0], example=replace(rows[0].example, mask=None))
    assert batches.fingerprint([unmasked]) != batches.fingerprint(rows[:1])


def test_a_dropped_caption_is_the_empty_one_and_leaves_the_noise_alone(saved, tmp_path):
    folder = pipelines.write_images(tmp_path / "photos", [(32, 32)])
    _, usual, (row,) = loaded_with_batches(saved("sd"), folder, None)
    _, dropping, _ = loaded_with_batches(saved("sd"), folder, None, caption_dropout=0.25)
    (kept,), (some,) = (each.for_training([(row, n) for n in range(200)], 0, 1) for each in (usual, dropping))
    empty, _ = pipelines.pipeline("sd").encode_prompt("", "cpu", 1, False)
    states = some.texts["text_encoder"]["states"]
    dropped = (states != kept.texts["text_encoder"]["states"]).flatten(1).any(1)
    assert 35 < dropped.sum() < 65
    torch.testing.assert_close(states[dropped], empty.expand_as(states[dropped]))
    assert torch.equal(some.noisy, kept.noisy)
    (scored,) = dropping.for_scoring([(row, n) for n in range(8)])
    assert torch.equal(scored.texts["text_encoder"]["states"], kept.texts["text_encoder"]["states"][:8])


def test_a_long_text_is_read_in_windows_in_training_and_in_sampling(saved, generate, tmp_path):
    theirs = diffusers.DiffusionPipeline.from_pretrained(saved("sdxl"))
    (first, _, pooled, _), (second, *_), (cat, _, cat_pooled, _) = map(theirs.encode_prompt, (*PIECES, "a cat"))
    states = torch.cat([first, second], 1)
    folder = pipelines.write_images(tmp_path / "photos", [(32, 32)] * 2)
    (folder / "0.txt").write_text(LONG)
    loaded, batches, rows = loaded_with_batches(saved("sdxl"), folder, None)
    long, short = batches.for_training([(row, n) for n, row in enumerate(rows)], 0, 1)
    torch.testing.assert_close(loaded.embed(long.texts), {"states": states, "pooled": pooled})
    assert loaded.embed(short.texts)["states"].shape[1] == 16
    workload = diffusion_workload(with_defaults({"model": str(saved("sdxl"))}), [row.example for row in rows])
    assert loaded.embed(workload.empty_inputs(loaded, 1, 32).texts)["states"].shape == states.shape

    # Attention to every key twice is attention to each once.
    negative = {"negative_prompt_embeds": cat.repeat(1, 2, 1), "negative_pooled_prompt_embeds": cat_pooled}
    options = {"width": 32, "height": 24, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(7)}
    (expected,) = theirs(prompt_embeds=states, pooled_prompt_embeds=pooled, **negative, **options).images
    path = generate(saved("sdxl"), "--prompt", LONG, "--negative-prompt", "a cat").out.splitlines()[1]
    assert np.abs(pixels(path) - pixels(expected)).max() <= 1


@pytest.mark.parametrize(("family", "one_window", "most"), [("sd", False, 114), ("sd", True, 16), ("flux", False, 512)])
def test_what_is_still_cut_is_said(family, one_window, most, saved):
    tokenizers = Tokenizers(open_pipeline(str(saved(family))).encoders, one_window=one_window)
    (note,) = tokenizers.describe_cuts(["a" * (most - 2), "a" * (most - 1)], "captions")
    assert note.startswith(f"1 of the captions are cut to the {most} tokens")


def test_text_encoders_learn_at_their_own_rate(saved, finetune, tmp_path):
    """Adam's first step moves a weight by the rate."""
    finetune(saved("sd"), tmp_path / "run", "--steps", 1, "--lr", 1e-2, "--text-encoder-lr", 1e-3, "--batch-size", 1)
    for name, rate in (("unet", 1e-2), ("text_encoder", 1e-3)):
        old, new = (load_file(*(each / name).glob("*.safetensors")) for each in (saved("sd"), tmp_path / "run/final"))
        assert max((new[key] - old[key]).abs().max() for key in old) == pytest.approx(rate, rel=0.01)


@pytest.mark.usefixtures("finetune")  # which leaves out the dry run
def test_a_run_with_all_of_it_passes_the_audit_and_resumes_exactly(saved, tinsmith_command, generate, tmp_path):
    folder = pipelines.write_images(tmp_path / "photos/2_dog", [(32, 32)] * 2)
    pipelines.image(9, (32, 32)).convert("L").save(folder / "0-masklabel.png")
    (folder / "1.txt").write_text(LONG)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = ("--data", folder.parent, "--class-data", pipelines.write_images(tmp_path / "dogs", [(40, 40)]))
    options += ("--trigger", "sks", "--caption-dropout", 0.3, "--text-encoder-lr", 1e-3, "--rank", 2, "--device", "cpu")
    options += ("--steps", 4, "--batch-size", 2, "--save-every", 3, "--sample-count", 1, "--sample-steps", 1)
    options += ("--sample-prompt", "[trigger], asleep", "--sample-prompt", LONG, "--dtype", "fp32")
    tinsmith_command("finetune", "--model", saved("sdxl"), "--out", whole, *options)
    assert read_config(whole / "settings.toml")["sample_prompt"] == ("[trigger], asleep", LONG)
    assert json.loads((whole / "metrics.jsonl").read_text().splitlines()[-1])["epoch"] == 1

    shutil.copytree(whole, broken)
    for later in (broken / "final", broken / "samples", max((broken / "checkpoints").iterdir())):
        shutil.rmtree(later)
    with mps_audit() as report:
        assert "resuming after step 3" in tinsmith_command("finetune", "--resume", "--out", broken).err
    assert not report.findings, report
    assert losses(broken) == losses(whole)
    for part in ("", "text_encoder", "text_encoder_2"):
        got, expected = (load_file(run / "final" / part / "adapter_model.safetensors") for run in (broken, whole))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)

    grid = np.hsplit(pixels(Image.open(broken / "samples/step-000004.png")), 2)
    for seed, prompt in enumerate(("sks, asleep", LONG)):
        paths = generate(whole, "--prompt", prompt, "--seed", seed, "--steps", 1, "--resolution", 32).out
        assert np.abs(grid[seed] - pixels(paths.splitlines()[1])).max() <= 1


def test_an_adapter_remembers_its_trigger(saved, finetune, generate, tinsmith_command, tmp_path):
    run, warning = tmp_path / "run", "the trigger sks, which no caption has; --trigger sks adds it"
    assert warning not in finetune(saved("sd"), run, "--method", "lora", "--trigger", "sks").err
    lines = generate(run, "--prompt", "[trigger] at sea", "--json").out.splitlines()
    assert json.loads(lines[-1])["prompt"] == "sks at sea"
    scoring = (
        "eval",
        "--model",
        run,
        "--data",
        pipelines.write_images(tmp_path / "one", [(32, 32)]),
        "--device",
        "cpu",
    )
    assert tinsmith_command(*scoring).err.count(warning) == 1
    assert warning not in tinsmith_command(*scoring, "--trigger", "sks").err
    assert warning in finetune(run, tmp_path / "further", "--method", "lora").err
