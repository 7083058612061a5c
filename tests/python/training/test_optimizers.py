"""The options that choose an update rule, and those that only change where and when it runs."""

import copy
import math
import re
from pathlib import Path

import pytest
import torch

from tinsmith.runs.optimizers import make_optimizer, state_size
from tinsmith.runs.settings import Settings

from support.runners import DEVICES
from support.runs import assert_same_run, killed_after_step, losses, metrics, spoil_rows, weights
from support.tiny_model import tiny_model

pytestmark = pytest.mark.usefixtures("no_dry_run")


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("optimizer", "rate"), [("adamw", 2e-3), ("lion", 1e-3), ("sgd", 2e-2), ("adafactor --momentum 0.5", 3e-3)]
)
def test_each_rule_learns_and_gives_the_same_in_backward_on_disk_and_resumed(finetune, optimizer, rate, device):
    options = ["--optimizer", *optimizer.split(), "--lr", rate, "--steps", 6, "--max-grad-norm", 0, "--dtype", "bf16"]
    options += ["--device", device, "--save-every", 3]
    finetune(*options, "--step-in-backward", "off", "--out", "plain")
    options += ["--step-in-backward", "on", "--offload-dir", "my state"]
    with killed_after_step(4):
        finetune(*options)
    _, _, stderr = finetune(*options, "--resume")
    assert_same_run("run", "plain")
    assert losses()[-1] < losses()[0] - 0.5
    each, total = map(float, re.search(r"at (\S+) MB a step, the run will write (\S+) MB to my state", stderr).groups())
    assert total == pytest.approx(3 * each, abs=0.2)
    assert not list(Path("my state").iterdir())


def test_in_backward_clipping_is_explained_and_a_bad_loss_changes_nothing(finetune, monkeypatch):
    options = ("--step-in-backward", "on", "--schedule", "constant", "--lr", 1e-3)
    assert "clipped to 1 by itself" in finetune(*options, "--steps", 1)[2]
    before = {name: weight.clone() for name, weight in weights().items()}
    spoil_rows(monkeypatch, lambda rows: True)
    finetune(*options, "--steps", 2, "--resume")
    assert [record["skipped"] for record in metrics()] == [False, True]
    torch.testing.assert_close(weights(), before, rtol=0, atol=0)


def test_only_matrices_decay():
    model = tiny_model()
    before = copy.deepcopy(model)
    optimizer = make_optimizer(list(model.parameters()), Settings("model", Path("data"), lr=0.5, weight_decay=0.5))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.testing.assert_close(model.lm_head.weight, 0.75 * before.lm_head.weight)
    assert torch.equal(model.model.norm.weight, before.model.norm.weight)


@pytest.mark.parametrize("optimizer", ["adamw", "lion", "sgd"])
@pytest.mark.parametrize("bits", [4, 8, 32])
def test_the_room_asked_for_holds_the_state(optimizer, bits):
    weight = torch.nn.Parameter(torch.ones(256, 256))
    weight.grad = torch.ones_like(weight)
    settings = Settings("model", Path("data"), optimizer=optimizer, state_bits=bits)
    made = make_optimizer([weight], settings)
    made.step()
    size = sum(value.nbytes for value in made.state[weight].values() if isinstance(value, torch.Tensor))
    assert size <= state_size([weight], settings) <= math.ceil(1.25 * size)
