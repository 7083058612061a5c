"""Runs in real processes: killed, and shared by two over gloo."""

import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tinsmith import devices
from tinsmith.errors import UsageError
from tinsmith.processes import Processes
from tinsmith.runs.settings import Settings
from tinsmith.training.parallel import take_device

from support import forks
from support.preferences import write_for
from support.runs import assert_same_run, checkpoints, losses, metrics, saved_steps, weights, write_chats
from support.tiny_model import save_tiny_model


@pytest.fixture
def options(chat_file):
    """Odd sizes, so that shards are uneven and cut blocks of state. Step 4 has one row, so one process has none."""
    sizes = {"vocab_size": 261, "intermediate_size": 131, "num_hidden_layers": 1, "tie_word_embeddings": True}
    data = Path("chat.jsonl")
    data.write_text("".join(chat_file.read_text().splitlines(keepends=True)[:14]))
    return [
        *("--model", save_tiny_model("base", **sizes), "--data", data, "--device", "cpu", "--dtype", "fp32"),
        *("--steps", 7, "--lr", 2e-3, "--batch-size", 2, "--grad-accum", 2, "--eval-every", 2, "--out", "run"),
    ]


def assert_follows(run, expected):
    for got, wanted in zip(metrics(run), metrics(expected), strict=True):
        for name in ("loss", "grad_norm", "held_out_loss", "tokens"):
            assert got.get(name, 0) == pytest.approx(wanted.get(name, 0), rel=1e-3)


def test_killed_again_and_again_in_mid_save_a_run_ends_as_the_unbroken_one(command, options):
    options += ["--model", save_tiny_model("dropout", "gpt2"), "--save-every", 1, "--steps", 5]
    command(*options, "--out", "unbroken")
    draws, statuses = random.Random(0), []
    for moment in (3, *(draws.randrange(10, 60) for _ in range(3))):
        process = forks.start([*options, "--resume"], partial(forks.kill_at_file_operation, moment))
        statuses.append(forks.status_of(process))
    assert statuses == [-signal.SIGKILL] * 4
    assert "resuming after step" in command(*options, "--resume")[2]
    assert_same_run("run", "unbroken")
    assert saved_steps() == [4, 5]


@pytest.mark.parametrize("through_host", [False, True], ids=["torch's DDP", "as on MPS"])
def test_replicas_stay_identical_and_follow_one_process(command, options, through_host):
    command(*options, "--out", "alone")
    statuses, outputs = forks.as_torchrun(2, options, partial(forks.keep_each_replica, through_host=through_host))
    assert statuses == [0, 0], outputs
    assert "held-out loss after" in outputs[0]
    assert outputs[1] == ""
    assert Path("replica-0.safetensors").read_bytes() == Path("replica-1.safetensors").read_bytes()
    assert_follows("run", "alone")


def test_uneven_shards_follow_one_process_and_resume_at_another_count(command, options):
    command(*options, "--out", "alone")
    options += ["--parallel", "fsdp"]
    statuses, outputs = forks.as_torchrun(2, options, partial(forks.keep_each_replica, terminate_rank="1"))
    assert statuses == [143, 143], outputs
    shards = [load_file(f"replica-{rank}.safetensors")["model.embed_tokens.weight"] for rank in (0, 1)]
    assert [len(shard) for shard in shards] == [131, 130]
    assert torch.equal(AutoModelForCausalLM.from_pretrained("run/final").lm_head.weight, torch.cat(shards))
    assert len(list(checkpoints()[-1].glob("*.safetensors"))) == 2

    assert command("--resume", "--out", "run", "--save-every", 5)[0] == 0
    assert_follows("run", "alone")
    shutil.rmtree(checkpoints()[-1])
    statuses, outputs = forks.as_torchrun(2, ["--resume", "--out", "run"])
    assert statuses == [0, 0], outputs
    assert "resuming after step 5" in outputs[0]
    assert_follows("run", "alone")


@pytest.mark.parametrize(("objective", "mode"), [("dpo", "fsdp"), ("kto", "ddp")])
def test_preferences_on_two_processes_follow_one(command, options, objective, mode):
    options += ["--data", write_for(objective, count=12), "--held-out", 3, "--steps", 4]
    command(*options, "--out", "alone")
    statuses, outputs = forks.as_torchrun(2, [*options, "--parallel", mode])
    assert statuses == [0, 0], outputs
    assert_follows("run", "alone")
    for name in ("margin", "held_out_margin"):
        assert metrics()[-1][name] == pytest.approx(metrics("alone")[-1][name], rel=1e-3)


def test_shards_are_gathered_into_best_and_patience_stops_every_process(command, options):
    options += ["--data", write_chats("chats.jsonl"), "--optimizer", "sgd", "--schedule", "constant", "--eval-every", 1]
    command(*options, "--steps", 1, "--out", "alone")
    options += ["--patience", 1, "--parallel", "fsdp"]
    statuses, outputs = forks.as_torchrun(2, options, partial(forks.score_in_turn, [5.0, 1.0, 2.0]))
    assert statuses == [0, 0], outputs
    assert len(metrics()) == 2
    torch.testing.assert_close(load_file("run/best/model.safetensors"), weights("alone"))


@pytest.mark.parametrize("more", ["--parallel fsdp --method lora --dtype bf16", "--method lokr --quantize int8"])
def test_adapters_on_two_processes(command, options, more):
    options += [*more.split(), "--steps", 3]
    command(*options, "--out", "alone")
    statuses, outputs = forks.as_torchrun(2, options)
    assert statuses == [0, 0], outputs
    assert losses() == pytest.approx(losses("alone"), rel=1e-2)
    assert {name: each.shape for name, each in weights().items()} == {
        name: each.shape for name, each in weights("alone").items()
    }


@pytest.mark.parametrize(
    ("device", "changes", "words"),
    [
        ("cpu", {"step_in_backward": "on"}, "before the processes have shared gradients"),
        ("mps", {"parallel": "fsdp"}, "cannot run on mps"),
        ("cpu", {"parallel": "fsdp", "method": "lora", "quantize": "nf4"}, "cannot shard quantized"),
    ],
)
def test_what_cannot_be_spread_is_refused(monkeypatch, device, changes, words):
    monkeypatch.setattr(devices, "device", torch.device)
    with pytest.raises(UsageError, match=words):
        take_device(Settings("model", Path("data"), device=device, **changes), Processes(0, 2, joined=True))


def test_a_mistake_that_the_main_process_finds_stops_all(options):
    Path("run").mkdir()
    Path("run/mine").touch()
    statuses, outputs = forks.as_torchrun(2, options)
    assert statuses == [2, 2]
    assert all("never overwrites" in output for output in outputs)


def test_shards_with_no_shared_disk_are_refused_at_the_start(options):
    statuses, outputs = forks.as_torchrun(2, [*options, "--parallel", "fsdp"], forks.work_on_a_disk_of_its_own)
    assert statuses == [2, 2]
    assert all("put --out on a shared disk" in output for output in outputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_over_nccl(command, options, parallel):
    options += ["--device", "cuda", "--parallel", parallel]
    command(*options, "--out", "alone")
    statuses, outputs = forks.as_torchrun(1, options, partial(forks.keep_each_replica, terminate_rank="0"))
    assert statuses == [143], outputs
    statuses, outputs = forks.as_torchrun(1, [*options, "--resume"])
    assert statuses == [0], outputs
    assert_follows("run", "alone")
