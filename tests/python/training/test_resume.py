"""A resumed run is the unbroken one, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.runs import (
    assert_refused,
    assert_same_run,
    checkpoints,
    killed_after_step,
    losses,
    metrics,
    saved_steps,
    terminated_after_step,
    weights,
)
from support.tiny_model import save_tiny_model

pytestmark = pytest.mark.usefixtures("no_dry_run")
OPTIONS = ("--steps", 8, "--lr", 1e-3, "--save-every", 3, "--eval-every", 2)  # an epoch is 5 steps


@pytest.fixture
def broken(finetune):
    """Killed after step 4, with a checkpoint of step 3."""
    with killed_after_step(4):
        finetune(*OPTIONS)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", "--dtype bf16 --state-bits 4 --batch-size 2 --grad-accum 2 --weight-decay 0.1"),  # has dropout
        ("llama", "--dtype fp32 --state-bits 16 --from-scratch"),
        ("llama", "--method lora --quantize nf4 --lora-dropout 0.2"),
        ("llama", "--method lokr"),
    ],
)
def test_a_run_killed_in_each_epoch_ends_as_the_unbroken_one(finetune, command, model_type, options):
    options = ["--model", save_tiny_model("base", model_type), *OPTIONS, *options.split()]
    _, expected, _ = finetune(*options, "--out", "unbroken")
    with killed_after_step(4):
        finetune(*options)
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    with killed_after_step(7):
        finetune(*options, "--resume")
    status, stdout, stderr = command("--resume", "--out", "run")
    assert (status, stdout) == (0, expected.replace("unbroken", "run"))
    assert "resuming after step 6" in stderr
    assert_same_run("run", "unbroken")
    saved = json.loads((checkpoints()[-1] / "checkpoint.json").read_text())["tensors"]
    assert all(("lora_" in name or "lokr_" in name) == ("--method" in options) for name in saved)


def test_a_signal_saves_and_resuming_replaces_the_model(finetune, command, monkeypatch):
    shutil.copytree(save_tiny_model("made"), "the base")
    finetune(*OPTIONS, "--model", "the base", "--out", "unbroken")
    with terminated_after_step(2):
        status, _, stderr = finetune(*OPTIONS, "--model", "the base", "--out", "my run")
    assert (status, saved_steps("my run")) == (143, [2])
    assert "tinsmith finetune --resume --out 'my run'" in stderr
    assert weights("my run")
    monkeypatch.chdir("made")  # from where the path that was given leads nowhere
    assert command("--resume", "--out", "../my run")[0] == 0
    assert_same_run("../my run", "../unbroken")
    assert [path.name for path in Path("../my run").glob("final*")] == ["final"]


@pytest.mark.parametrize("left_behind", [(), ("metrics.jsonl",), ("metrics.jsonl", "settings.toml.partial")])
def test_a_run_killed_before_its_folder_was_complete(finetune, command, left_behind):
    Path("run").mkdir()
    for name in left_behind:
        Path("run", name).touch()
    assert_refused(command("--resume", "--out", "run"), "holds no run to resume")
    assert finetune("--steps", 1, "--resume")[0] == 0


def test_a_run_killed_before_its_first_checkpoint_starts_again(command, model_folder, chat_file):
    options = ["--model", model_folder, "--data", chat_file, "--steps", 3]
    with killed_after_step(2):
        command(*options)
    first = losses("runs/chat-1")
    assert "starts at its first step" in command(*options, "--resume")[2]
    assert losses("runs/chat-1")[:-1] == first
    assert [path.name for path in Path("runs").iterdir()] == ["chat-1"]


def test_a_run_inside_the_folder_of_its_data_is_no_data(command, model_folder, chat_file):
    shutil.copy(chat_file, "chat.jsonl")
    options = ["--model", model_folder, "--data", "."]
    assert command(*options, "--steps", 1)[0] == 0
    status, _, stderr = command(*options, "--steps", 2, "--resume")
    folder = Path("runs", f"{Path.cwd().name}-1")
    assert (status, len(metrics(folder))) == (0, 2)
    assert f"as the folders of runs: {folder}" in stderr


def test_a_finished_run_goes_on_for_more_steps(finetune, command):
    options = ("--schedule", "constant", "--warmup-steps", 2)
    finetune(*options, "--steps", 7, "--out", "unbroken")
    finetune(*options, "--epochs", 1)
    assert_refused(command("--resume", "--out", "run", "--steps", 4), "has taken 5 steps already")
    assert command("--resume", "--out", "run")[0] == 0
    with killed_after_step(6):
        command("--resume", "--out", "run", "--steps", 7)
    assert command("--resume", "--out", "run")[0] == 0
    assert_same_run("run", "unbroken")


@pytest.mark.usefixtures("broken")
def test_changes_that_would_spoil_the_run_are_named_and_leave_it_alone(finetune, chat_file, model_folder):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    Path("edited.jsonl").write_text(chat_file.read_text().replace("tin", "tan", 1))
    save_tiny_model("other", seed=1)
    config = Path(shutil.copytree(model_folder, "reconfigured"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    before = contents()
    other_dtype = "bf16" if 'dtype = "fp32"' in Path("run/settings.toml").read_text() else "fp32"
    changes = [
        *("--seed 1", "--batch-size 2", "--grad-accum 2", "--seq-len 64", "--method lora", "--optimizer lion"),
        *("--lr 0.01", "--state-bits 4", "--max-grad-norm 0", "--step-in-backward on", f"--dtype {other_dtype}"),
        *("--data edited.jsonl", "--model other", "--model reconfigured"),
    ]
    for change in changes:
        assert_refused(finetune("--resume", *change.split()), f"cannot resume run: {change.split()[0]} ")
    assert_refused(finetune("--resume", "--seed", 1, "--allow-changes"), "--seed was 0 and is now 1")
    assert_refused(finetune(*OPTIONS), "add --resume")
    assert contents() == before


@pytest.mark.usefixtures("broken")
def test_changes_that_keep_the_run_are_taken(finetune, chat_file, model_folder):
    fourth = metrics()[3]
    moved = ["--data", shutil.copy(chat_file, "moved.jsonl"), "--model", shutil.copytree(model_folder, "moved")]
    same = ["--batch-size", 1, "--grad-accum", 4, "--activation-checkpointing", "on", "--max-grad-norm", 1]
    status, _, stderr = finetune("--resume", *moved, *same, "--lr", 5e-4, "--state-bits", 4, "--allow-changes")
    assert status == 0
    assert "--lr was 0.001 and is now 0.0005" in stderr
    assert metrics()[3]["loss"] == pytest.approx(fourth["loss"], rel=1e-2)
    assert metrics()[3]["lr"] == pytest.approx(fourth["lr"] / 2)


def test_an_adapters_base_must_be_the_same_to_the_last_weight(finetune, model_folder):
    file = Path(shutil.copytree(model_folder, "base"), "model.safetensors")
    finetune("--model", "base", "--method", "lora", "--steps", 1)
    changed = {name: weight.clone() for name, weight in load_file(file).items()}
    changed["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(changed, file, {"format": "pt"})
    assert_refused(finetune("--model", "base", "--resume", "--steps", 2), "--model base is not what the run began")


@pytest.mark.usefixtures("broken")
def test_inputs_that_are_read_differently_do_not_lock_the_weights_in(finetune, chat_file):
    Path("edited.jsonl").write_text(chat_file.read_text().replace("tin", "tan", 1))
    options = ("--resume", "--data", "edited.jsonl", "--model", save_tiny_model("other", seed=1))
    assert_refused(finetune(*options), "--allow-changes")
    status, stdout, stderr = finetune(*options, "--allow-changes")
    assert (status, len(metrics())) == (0, 8)
    assert "held-out loss before: not available" in stdout
    assert all(f"warning: {option}" in stderr for option in ("--model other", "--data edited.jsonl"))
    assert finetune(*options)[0] == 0


def test_a_model_that_was_moved_away_and_linked_is_left_there(finetune):
    finetune("--steps", 1)
    Path("run/final").symlink_to(Path("run/final").rename("kept").absolute())
    assert finetune("--resume", "--steps", 2)[0] == 0
    assert [(path.name, path.is_symlink()) for path in Path("run").glob("final*")] == [("final", False)]
    assert Path("kept/model.safetensors").is_file()


def test_a_finished_run_with_no_checkpoint_is_not_started_again(finetune):
    finetune("--steps", 1, "--keep-checkpoints", 0)
    assert not Path("run/checkpoints").exists()
    assert_refused(finetune("--resume", "--steps", 2), "no checkpoint to resume")


@pytest.mark.usefixtures("broken")
def test_a_run_goes_on_where_its_device_is_missing(command):
    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace('"cpu"', '"cuda:99"'))
    status, _, stderr = command("--resume", "--out", "run")
    assert status == 0
    assert "began on cuda:99, which this machine lacks" in stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("options", ["", "--method lora --quantize nf4", "--method lora --quantize int8"])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(finetune, devices, options):
    options = [*OPTIONS, *options.split()]
    finetune(*options, "--device", devices[0], "--out", "unbroken")
    with killed_after_step(4):
        finetune(*options, "--device", devices[0])
    assert finetune("--resume", "--device", devices[1])[0] == 0
    assert losses() == pytest.approx(losses("unbroken"), rel=0.01)
