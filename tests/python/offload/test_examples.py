"""The examples of a plain loop, of Trainer and of accelerate: each learns, resumes, and is the same when offloaded."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainingArguments

from tinsmith.optim import AdamW8bit

from support.offload import Twins, assert_on_disk
from support.runners import CPU, REAL_GPUS
from support.tiny_model import save_tiny_model, tiny_model

EXAMPLES = Path(__file__).parents[3] / "examples"
BEST = next(iter(REAL_GPUS), CPU)
RATE = 0.01


def forget_accelerates_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _leave_no_trace():
    forget_accelerates_state()
    with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"), torch.random.fork_rng():
        torch.use_deterministic_algorithms(BEST.device.type == "cuda")
        yield
    torch.use_deterministic_algorithms(False)
    forget_accelerates_state()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example into the folder `out`, and returns its variables, with the final weights and the losses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    save_tiny_model(tmp_path / "model")
    Path("text.txt").write_text("the tin is cut, the tin is bent. " * 8)

    def run(script, out, *options):
        common = ["text.txt", "--model=model", "--steps=6", "--length=16", f"--lr={RATE}", f"--out={out}"]
        monkeypatch.setattr(sys, "argv", [script, *common, *options])
        with BEST.running("adam"):
            variables = runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        losses = [float(loss) for loss in re.findall(r"\bloss\W+([\d.]+)", capsys.readouterr().out)]
        if "trainer" in variables:
            variables["optimizer"] = variables["trainer"].optimizer
        return variables | {"final": Path(out, "final", "model.safetensors").read_bytes(), "losses": losses}

    return run


def test_the_plain_loop(run):
    plain, offloaded = run("plain_loop.py", "plain"), run("plain_loop.py", "offloaded", "--offload-dir=state")
    assert plain["losses"][-1] < plain["losses"][0] - 1
    assert offloaded["final"] == plain["final"]
    assert all(each.grad is None for each in offloaded["model"].parameters())
    assert_on_disk(offloaded["optimizer"])


@pytest.mark.parametrize("script", ["with_trainer.py", "with_accelerate.py"])
def test_a_run_is_the_same_offloaded_and_resumed(run, script):
    plain = run(script, "plain")
    assert plain["losses"][-1] < plain["losses"][0] - 1
    assert plain["optimizer"].param_groups[0]["initial_lr"] == RATE

    offloaded = run(script, "offloaded", "--offload-dir=state", "--save-every=3")
    resumed = run(script, "resumed", "--offload-dir=other", "--resume=offloaded/checkpoint-3")
    assert resumed["losses"] == plain["losses"][3:]
    for each in (offloaded, resumed):
        assert each["final"] == plain["final"]
        assert_on_disk(getattr(each["optimizer"], "optimizer", each["optimizer"]))


def test_trainer_builds_the_optimizer_with_the_rate_among_its_keywords(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(4, 8)]
    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=0.5, save_strategy="no")
    built = (AdamW8bit, {"lr": RATE, "offload_dir": tmp_path / "state"})
    trainer = Trainer(tiny_model(), arguments, train_dataset=rows, optimizer_cls_and_kwargs=built)
    trainer.train()
    assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [RATE, RATE]
    assert_on_disk(trainer.optimizer.optimizer)


def test_accelerate_wraps_an_optimizer_that_has_state_without_moving_it(tmp_path):
    twins = Twins(tmp_path, [(1024, 1024)], device=BEST.device).step()
    if BEST.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    size = twins.offloaded.offload.path.stat().st_size
    wrapped = Accelerator().prepare(twins.offloaded)
    if BEST.device.type == "cuda":
        assert torch.cuda.max_memory_allocated() <= before + 512  # the least allocation, for the two numbers of `shape`
    assert wrapped.optimizer.offload.path.stat().st_size == size
    twins.step().assert_equal()
