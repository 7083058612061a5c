"""A run evaluates often, keeps the weights of its lowest held-out loss, and stops when its patience ends."""

import json
import random
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tinsmith.cli import main
from tinsmith.runs.locating import locate_model, start_of_run
from tinsmith.training import run

from support.runs import (
    after_step,
    assert_refused,
    assert_same_run,
    assert_same_weights,
    contents,
    killed_after_step,
    metrics,
    write_chats,
)

pytestmark = pytest.mark.usefixtures("no_dry_run")
# With these a shorter run is the beginning of a longer one.
STEADY = ("--schedule", "constant", "--warmup-steps", 0, "--lr", 1e-2, "--dtype", "fp32")


@pytest.fixture
def train(finetune):
    return partial(finetune, "--data", write_chats("chats.jsonl"), *STEADY)


@pytest.fixture
def scripted(monkeypatch):
    """Sets the held-out loss of each step, from step 0 on."""

    def script(*losses):
        steps, real = [0], run.train

        def follow(*arguments, **options):
            for record in real(*arguments, **options):
                steps.append(record.step)
                yield record

        def announce(training, *arguments, real=run._Training._announce):
            steps.append(training.position.step)
            real(training, *arguments)

        monkeypatch.setattr(run, "train", follow)
        monkeypatch.setattr(run._Training, "_announce", announce)
        monkeypatch.setattr(run, "held_out_scores", lambda *arguments: {"loss": losses[steps[-1]]})

    return script


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def test_a_run_that_overfits_keeps_the_model_that_scored_lowest(finetune, model_folder):
    """Its letters are random, so once their frequencies are learnt there is only learning by heart."""
    draw = random.Random(0)
    rows = (json.dumps({"text": "".join(draw.choices("abcdefgh", k=12))}) + "\n" for _ in range(40))
    Path("noise.jsonl").write_text("".join(rows))
    options = ("--data", "noise.jsonl", "--seq-len", 16, "--batch-size", 40, *STEADY, "--keep-checkpoints", 0)
    _, stdout, stderr = finetune(*options, "--steps", 80)
    scores = {each["step"]: each["held_out_loss"] for each in metrics() if "held_out_loss" in each}
    step = min(scores, key=scores.get)
    assert list(scores) == list(range(8, 81, 8))
    assert scores[step] + 0.1 < summary()["held_out_loss_after"] < summary()["held_out_loss_before"]
    assert summary()["best"] == {"step": step, "held_out_loss": scores[step]}
    assert f"best model: run/best (step {step}, held-out loss {scores[step]:.4f})" in stdout
    assert f"after step {step}; run/best has that step's weights" in stderr
    finetune(*options, "--steps", 1, "--model", "run/best", "--out", "next")
    assert summary("next")["held_out_loss_before"] == pytest.approx(scores[step])
    assert start_of_run(Path("run/best")) == str(model_folder)


@pytest.mark.parametrize("options", ["", "--method lora --quantize nf4", "--method lora --from-scratch"])
def test_best_is_the_final_of_a_run_that_ends_there(train, scripted, options):
    scripted(5.6, 3.0, 0.97, 2.04)
    train(*options.split(), "--steps", 2, "--out", "short")
    train(*options.split(), "--steps", 3)
    assert_same_weights("run/best", "short/final")
    assert not Path("short/best").exists()
    for model, out in (("run/best", "got"), ("short", "expected")):
        assert main(["export", model, "--out", out, "--device", "cpu"]) == 0
    assert_same_weights("got", "expected")
    assert locate_model("run") == "run/final"
    assert_refused(train("--model", "short/best", "--out", "next"), "or short/final")


def test_where_no_step_beats_the_start_there_is_no_best(train, scripted):
    scripted(1.0, 2.0, 3.0)
    assert "the held-out loss rose;" in train("--steps", 2)[2]
    assert (Path("run/best").exists(), summary()["best"]) == (False, None)


@pytest.mark.parametrize("options", ["", "--eval-every 0"])
def test_going_on_with_a_finished_run_keeps_its_end_until_that_is_beaten(train, scripted, options):
    scripted(5.0, 4.0, 1.0, 2.0, 0.5)
    train("--steps", 2, *options.split())
    shutil.copytree("run/final", "was")
    train("--resume", "--steps", 3)
    assert_same_weights("run/best", "was")
    assert "run/best is removed" in train("--resume", "--steps", 4)[2]
    assert not Path("run/best").exists()


def test_a_loss_on_other_rows_is_no_standard(train, scripted):
    scripted(5.0, 1.0, 2.0, 7.0, 6.0, 8.0)
    train("--steps", 2)
    train("--resume", "--steps", 5, "--data", write_chats("more.jsonl", 60), "--allow-changes")
    assert summary()["best"] == {"step": 4, "held_out_loss": 6.0}


def test_patience_ends_a_killed_run_where_it_ends_the_unbroken_one(train, scripted):
    scripted(5.0, 4.0, 4.5, 3.0, 3.0, None, 1.0, 2.0)
    options = ("--steps", 7, "--patience", 2, "--save-every", 2)
    status, stdout, stderr = train(*options, "--out", "unbroken")
    assert (status, "stopped after step 5 of 7" in stdout) == (0, True)
    assert ("--patience 2" in stderr, "to go on" in stderr) == (True, False)
    for step in (4, 5):
        with killed_after_step(step):
            train(*options, "--resume")
    for _ in range(2):  # the second finds it ended
        assert train("--resume")[:2] == (0, stdout.replace("unbroken", "run"))
    assert_same_run("run", "unbroken")
    assert_same_weights("run/best", "unbroken/best")
    train("--resume", "--patience", 0)
    assert (len(metrics()), summary()["best"]["step"]) == (7, 6)


def test_patience_needs_losses_to_go_by(train):
    assert_refused(train("--patience", 1, "--eval-every", 0), "--eval-every 0 measures none")
    assert_refused(train("--patience", 1, "--data", write_chats("one.jsonl", 1)), "nothing of this data is held out")
    assert_refused(train("--patience", -1), "--patience must be")


def test_best_leaves_the_room_that_the_end_of_the_run_needs(train, scripted, model_folder, monkeypatch):
    size = (model_folder / "model.safetensors").stat().st_size
    disk = SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    scripted(5.0, 1.0, 2.0)
    with after_step(1, lambda: setattr(disk, "free", 1.5 * size)):
        status, _, stderr = train("--steps", 2, "--keep-checkpoints", 0)
    assert (status, Path("run/best").exists()) == (0, False)
    assert "step 1 is the best so far, but is not saved" in stderr
    assert "from its lowest, 1.0000 after step 1; try" in stderr


def test_a_model_that_the_user_named_best_stays_whole(train, scripted):
    scripted(5.0, 4.0, 3.0, 3.5)
    train("--steps", 1)
    mine = {path.name: data for path, data in contents(shutil.copytree("run/final", "run/best")).items()}
    train("--resume", "--steps", 3)
    assert {path.name: data for path, data in contents("run/best.kept").items()} == mine
    assert summary()["best"]["step"] == 2


def test_a_warm_up_longer_than_the_run_is_said(train):
    stderr = train("--steps", 2, "--warmup-steps", 100)[2]
    assert "--warmup-steps 100 is more than the run's 2 steps" in stderr
    assert f"only reaches {metrics()[-1]['lr']:.3g}," in stderr
