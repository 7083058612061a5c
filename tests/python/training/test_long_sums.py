"""A step of many passes, or of several processes, loses no small term."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tinsmith.language.model import build_model, open_files
from tinsmith.precision import Precision
from tinsmith.runs.settings import Settings
from tinsmith.training import loop
from tinsmith.training.task import Batch

from support import forks, shard_probes
from support.runs import assert_same_run, killed_after_step, write_chats
from support.tiny_model import save_tiny_model


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def test_256_micro_batches_give_the_sum_of_their_gradients():
    settings = Settings(str(save_tiny_model("base", num_hidden_layers=1)), "data")
    model = build_model(settings, open_files(settings), torch.bfloat16, torch.device("cpu"))
    exact = copy.deepcopy(model).double()
    rows = torch.randint(4, 12, (256, 1, 6), generator=torch.Generator().manual_seed(0))
    exact(rows[:, 0], labels=rows[:, 0]).loss.backward()

    task = SimpleNamespace(model=model, precision=Precision(torch.device("cpu"), torch.bfloat16))
    task.set_training = model.train
    batches = [Batch(lambda row=row: model(row, labels=row).loss, 1, 6) for row in rows]
    loop._accumulate_gradients(task, model.parameters(), batches, in_backward=False)
    flat = [torch.cat([each.grad.flatten() for each in one.parameters()]) for one in (model, exact)]
    assert error(*flat) < 0.005


def test_such_a_run_resumes_bit_for_bit(finetune, no_dry_run):
    options = ["--dtype", "bf16", "--batch-size", 1, "--grad-accum", 5, "--steps", 2, "--save-minutes", 1e-9]
    assert finetune(*options, "--out", "unbroken")[0] == 0
    with killed_after_step(2):
        finetune(*options)
    assert "resuming after step 1" in finetune(*options, "--resume")[2]
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("parallel", "through_host"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_four_processes_round_their_sums_once_more(model_folder, parallel, through_host):
    options = ["--model", model_folder, "--data", write_chats("chats.jsonl", 48), "--device", "cpu", "--dtype", "bf16"]
    options += ["--held-out", 0, "--steps", 1, "--batch-size", 4, "--grad-accum", 12, "--keep-checkpoints", 0]
    prepare = partial(shard_probes.sum_known_terms, through_host=through_host)
    statuses, outputs = forks.as_torchrun(4, [*options, "--parallel", parallel, "--out", "run"], prepare)
    assert statuses == [0] * 4, outputs
    exact = torch.stack(shard_probes.known_terms(range(48))).double().sum(0) / 4
    found = load_file("sum-0.safetensors")["sum"]
    assert error(found, exact) < 1.25 * error(exact.bfloat16(), exact)
