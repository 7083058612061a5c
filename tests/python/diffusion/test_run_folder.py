"""A diffusion run's folder: what the user put there stays, and its checkpoints serve as models."""

import pytest

from support.pipelines import pixels
from support.runs import contents, plant


def test_resuming_keeps_the_users_files_among_components_and_samples(saved, finetune, tmp_path):
    run, options = tmp_path / "run", ("--sample-count", 1, "--sample-steps", 1, "--batch-size", 1)
    finetune(saved("sd"), run, *options, "--steps", 1)
    planted = plant(run, "final/unet/README.md", "samples/mine.png")
    planted[run / "samples/step-000002.png.kept"] = plant(run, "samples/step-000002.png").popitem()[1]
    finetune(saved("sd"), run, *options, "--resume")
    assert planted.items() <= contents(run).items()
    assert [path.name for path in run.rglob("*.kept")] == ["step-000002.png.kept"]
    assert (run / "samples/step-000002.png").read_bytes().startswith(b"\x89PNG")


def test_images_and_cached_latents_join_the_files_that_are_there(saved, generate, finetune, tmp_path):
    planted = plant(tmp_path, "out/0001.png", "one.png", "latents/mine.entry", "latents/mine.draft")
    assert generate(saved("sd"), "--steps", 1).out.strip().endswith("0002.png")
    assert "never overwritten" in generate(saved("sd"), "--out", tmp_path / "one.png", status=2).err
    finetune(saved("sd"), tmp_path / "run", "--steps", 1, "--batch-size", 1, "--cache-dir", tmp_path / "latents")
    assert planted.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_checkpoint_samples_what_final_does(saved, finetune, generate, tmp_path, method):
    run = tmp_path / "run"
    finetune(saved("sd"), run, "--steps", 1, "--batch-size", 1, "--method", method)
    models = (run / "checkpoints/step-00000001", run, saved("sd"))
    got, expected, untrained = (pixels(generate(model, "--steps", 1).out).tolist() for model in models)
    assert got == expected != untrained
