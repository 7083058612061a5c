import json
import shutil
import weakref
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.diffusion import passes
from tinsmith.diffusion.components import Loader
from tinsmith.runs.settings import Settings
from tinsmith.training.schedule import Schedule

from support import pipelines

RUNS = {
    "sd": ("--train-text-encoder",),
    "sd-v": ("--method", "lora", "--quantize", "int8", "--target-layers", "to_v,net.2"),
    "sdxl": ("--step-in-backward", "on", "--vae-dtype", "fp32", "--text-encoder-dtype", "fp32"),
    "flux": ("--method", "lokr", "--factor", 4, "--rank", 2, "--quantize", "nf4", "--train-text-encoder"),
}


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("family", RUNS)
def test_a_bf16_run_passes_the_audit_and_resumes_exactly(family, saved, finetune, tinsmith_command, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = (*RUNS[family], "--dtype", "bf16", "--activation-checkpointing", "on", "--batch-size", 2)
    finetune(saved(family), whole, *options, "--steps", 3, "--save-every", 2)
    shutil.copytree(whole, broken)
    for later in (broken / "final", max((broken / "checkpoints").iterdir()), tmp_path / "cache" / "images"):
        shutil.rmtree(later)
    with mps_audit() as report:
        result = tinsmith_command("finetune", "--resume", "--out", broken, "--sample-count", 1, "--sample-steps", 1)
    assert "resuming after step 2" in result.err
    assert not report.findings, report
    assert losses(broken) == losses(whole)
    torch.testing.assert_close(weights(broken / "final"), weights(whole / "final"), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "quantize"), [("flux2", "int8"), ("z_image", "nf4"), ("qwen_image", "int8")])
def test_so_does_a_transformers_lora_of_a_masked_subject(family, quantize, saved, finetune, tinsmith_command, tmp_path):
    whole, broken, folder = (
        tmp_path / "whole",
        tmp_path / "broken",
        pipelines.write_images(tmp_path / "dog", [(32, 32)]),
    )
    pipelines.image(9, (32, 32)).convert("L").save(folder / "0-masklabel.png")
    options = ("--data", folder, "--method", "lora", "--quantize", quantize, "--trigger", "sks", "--dtype", "bf16")
    options += ("--caption-dropout", 0.5, "--activation-checkpointing", "on", "--save-every", 1)
    finetune(saved(family), whole, *options)
    shutil.copytree(whole, broken)
    for later in (broken / "final", max((broken / "checkpoints").iterdir()), tmp_path / "cache" / "images"):
        shutil.rmtree(later)
    with mps_audit() as report:
        result = tinsmith_command("finetune", "--resume", "--out", broken, "--sample-count", 1, "--sample-steps", 1)
    assert "resuming after step 1" in result.err
    assert "not finite" not in result.err
    assert not report.findings, report
    torch.testing.assert_close(weights(broken / "final"), weights(whole / "final"), rtol=0, atol=0)


def test_only_as_many_blocks_are_recomputed_as_memory_demands(saved, tinsmith_command, tmp_path, monkeypatch):
    options = ("--model", saved("flux2"), "--data", pipelines.write_images(tmp_path / "dog", [(32, 32)]))
    options += ("--resolution", 32, "--dtype", "fp32", "--device", "cpu", "--replay", "off")
    for share in ("_COMFORTABLE_SHARE", "_AMPLE_SHARE"):  # either margin is larger than all of so small a model
        monkeypatch.setattr(f"tinsmith.planning.planner.{share}", 1.0)
    whole = tinsmith_command("plan", *options, "--json").json
    assert not whole["activation_checkpointing"]
    options += ("--memory-limit", f"{whole['total_bytes'] / 2**20 - 0.05:.2f}MB")
    assert tinsmith_command("plan", *options, "--json").json["kept_layers"] in (1, 2)
    options += ("--steps", 2, "--sample-count", 0)
    with mock.patch.object(passes, "checkpoint", wraps=passes.checkpoint) as checkpoint:
        said = tinsmith_command("finetune", *options, "--out", tmp_path / "some").err
    calls = [each for each in checkpoint.call_args_list if not each.args[1].is_meta]
    assert f"{len(calls) // 2} of the 3 layers run again" in said
    tinsmith_command("finetune", *options, "--out", tmp_path / "all", "--activation-checkpointing", "on")
    assert losses(tmp_path / "some") == losses(tmp_path / "all")


def test_a_run_learns_and_its_folder_serves_every_command(saved, photos, finetune, tinsmith_command, tmp_path):
    run, held_out = tmp_path / "run", tmp_path / "held out"
    grids = ("--sample-count", 2, "--sample-steps", 2, "--sample-every", 5, "--sample-prompt", "a dog")
    result = finetune(saved("sd-v"), run, "--steps", 8, "--held-out-images", 1, *grids)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["held_out_loss_after"] < 0.9 * summary["held_out_loss_before"]
    assert [path.name for path in sorted((run / "samples").iterdir())] == [f"step-00000{n}.png" for n in (0, 5, 8)]

    name = result.err.partition("held out: 1 (")[2].partition(".png")[0]
    held_out.mkdir()
    for path in photos.glob(f"{name}.*"):
        shutil.copy(path, held_out)
    scores = tinsmith_command("eval", "--model", run, "--data", held_out, "--device", "cpu", "--json").json
    assert scores["loss"] == pytest.approx(summary["held_out_loss_after"], rel=1e-5)
    assert scores["base"]["loss"] == pytest.approx(summary["held_out_loss_before"], rel=1e-5)

    pipeline = diffusers.DiffusionPipeline.from_pretrained(run / "final")
    (expected,) = pipeline("a dog", num_inference_steps=2, generator=torch.Generator().manual_seed(1)).images
    second = np.asarray(Image.open(run / "samples" / "step-000008.png"), dtype=int)[:, pipelines.SIZE :]
    assert np.abs(second - np.asarray(expected)).max() <= 1


def test_accumulation_changes_nothing_and_encoders_leave_before_the_denoiser_comes(
    saved, finetune, tmp_path, monkeypatch
):
    load, loaded = Loader.load, []

    def watched(self, component, *args, **kwargs):
        model = load(self, component, *args, **kwargs)
        if self.device.type != "meta":
            assert not any(weight() is not None for _, weight in loaded)
            loaded.append((component, weakref.ref(next(model.parameters()))))
        return model

    with monkeypatch.context() as patched:
        patched.setattr(Loader, "load", watched)
        finetune(saved("flux"), tmp_path / "at once", "--batch-size", 3, "--device", tinsmith.device())
    assert [name for name, _ in loaded] == ["vae", "text_encoder", "text_encoder_2", "transformer"]
    again = finetune(
        saved("flux"), tmp_path / "in parts", "--batch-size", 1, "--grad-accum", 3, "--device", tinsmith.device()
    )
    assert "encoding" not in again.err
    assert losses(tmp_path / "in parts") == pytest.approx(losses(tmp_path / "at once"), rel=1e-4)


def test_an_epoch_shows_every_row_once_and_no_step_mixes_buckets():
    groups = (0, 1, 0, 2, 0, 1, 0, 0, 1, 0, 0)
    schedule = Schedule(Settings("model", None, epochs=2, batch_size=2, grad_accum=2), len(groups), groups)
    steps = [[row for batch in schedule.batches(step) for row in batch] for step in range(1, schedule.steps + 1)]
    assert len(steps) == 8
    assert steps[:4] != steps[4:]
    assert all(len({groups[row] for row in rows}) == 1 for rows in steps)
    for epoch in (steps[:4], steps[4:]):
        assert sorted(row for rows in epoch for row in rows) == list(range(len(groups)))


def test_a_run_is_not_resumed_on_an_edited_image(saved, photos, finetune, tinsmith_command, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    finetune(saved("flux"), tmp_path / "run", "--data", folder, "--steps", 1, "--from-scratch")
    pipelines.image(99, (50, 50)).save(folder / "1.png")
    result = tinsmith_command("finetune", "--resume", "--out", tmp_path / "run", "--steps", 2, status=2)
    assert "does not give the rows" in result.err


def test_a_plan_needs_no_weights_and_counts_the_pixels(saved, tinsmith_command, tmp_path):
    folder = shutil.copytree(saved("flux"), tmp_path / "flux", ignore=shutil.ignore_patterns("*.safetensors"))
    small, large = (
        tinsmith_command(
            "plan", "--model", folder, "--method", "full", "--mac", "16GB", "--resolution", side, "--json"
        ).json
        for side in (256, 512)
    )
    assert small["weights_bytes"] == 2 * sum(each.numel() for each in pipelines.denoiser("flux").parameters())
    assert 3 < large["activations_bytes"] / small["activations_bytes"] <= 4


def test_a_plan_counts_the_text_encoders_that_are_trained(saved, tinsmith_command):
    options = (
        "--mac",
        "16GB",
        "--method",
        "full",
        "--train-text-encoder",
        "--activation-checkpointing",
        "on",
        "--json",
    )
    plan, made = tinsmith_command("plan", "--model", saved("sdxl"), *options).json, pipelines.pipeline("sdxl")
    weights = 2 * sum(each.num_parameters() for each in (made.unet, made.text_encoder, made.text_encoder_2))
    assert plan["weights_bytes"] == pytest.approx(weights, rel=0.01)
    assert plan["activations_bytes"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--dtype", "fp16"), "small gradients vanish"),
        (("--train-text-encoder", "--text-encoder-dtype", "fp16"), "small gradients vanish"),
        (("--resolution", 33), "multiples of 4 pixels; give --resolution 32"),
        (("--resolution", 4096), "limit of 2048"),
        (("--method", "lokr", "--factor", 64), "give --factor 32 or less"),
        (("--text-encoder-lr", 1e-5, "--no-train-text-encoder"), "trains no text encoder"),
        (("--sample-prompt", "[trigger] at sea"), "give --trigger"),
        (("--caption-dropout", 1), "at least 0 and below 1"),
        (("--seq-len", 64), "is for language models"),
        (("--held-out-images", 5), "leaves none of 5"),
        (("--data", __file__), "needs --data to be a folder of images"),
        (("--model", "small-llama", "--from-scratch"), "is a folder of images"),
        (("--model", __file__), "is no .safetensors checkpoint; Tinsmith never loads pickles"),
        (("--model", "small-llama", "--from-scratch", "--data", __file__), "is only for diffusion models"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_folder(options, message, saved, finetune, tmp_path):
    assert message in finetune(saved("flux"), tmp_path / "run", *options, status=2).err
    assert not (tmp_path / "run").exists()


def test_a_language_model_is_no_encoder_to_train(saved, finetune, tmp_path):
    assert "is for CLIP" in finetune(saved("z_image"), tmp_path / "run", "--train-text-encoder", status=2).err
