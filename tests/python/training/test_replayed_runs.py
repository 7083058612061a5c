"""`finetune` replays by default, and ends bit for bit where `--replay off` does."""

import json
from pathlib import Path

import pytest
import torch

from tinsmith.cli import main
from tinsmith.language.task import plan_language
from tinsmith.planning.planner import Budget, Planner
from tinsmith.runs.settings import Settings
from tinsmith.sizes import GIB

from support import forks
from support.every_model import eager_twin
from support.replay import Twins, batch_of, count_replays
from support.runs import assert_same_run, killed_after_step, write_chats
from support.tiny_model import save_tiny_model, tiny_model, tiny_tokenizer


@pytest.fixture
def options(model_folder):
    data = write_chats("chats.jsonl")
    return ["--model", model_folder, "--data", data, "--device", "cpu", "--dtype", "fp32", "--steps", 5, "--lr", 2e-3]


def replays():
    return Path("replays-0.txt").stat().st_size


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", "--activation-checkpointing on"),
        ("llama", "--step-in-backward on"),
        ("llama", "--method lora --quantize nf4 --lora-dropout 0.2 --grad-accum 2"),
        ("qwen3_5_moe_text", "--method lora --activation-checkpointing on"),
    ],
)
def test_a_resumed_and_replayed_run_is_the_eager_one(command, options, monkeypatch, family, more):
    (tiny_model if family == "llama" else eager_twin)(family).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    options += ["--model", "base", "--save-every", 2, *more.split()]
    count_replays(monkeypatch.setattr)
    assert command(*options, "--replay", "off", "--out", "eager")[0] == 0
    assert replays() == 0
    with killed_after_step(3):
        command(*options, "--out", "run")
    status, _, stderr = command("--resume", "--out", "run")
    assert (status, "not replayed" in stderr, "and replayed" in stderr) == (0, False, True)
    assert replays() >= 20
    assert_same_run("run", "eager")


@pytest.mark.parametrize("more", ["--parallel ddp", "--parallel fsdp --activation-checkpointing on"])
def test_several_processes_replay_bit_for_bit(options, more):
    for out, switch in (("eager", "off"), ("run", "auto")):
        statuses, outputs = forks.as_torchrun(
            2, [*options, *more.split(), "--replay", switch, "--out", out], count_replays
        )
        assert statuses == [0, 0], outputs
        assert (replays() >= 20) == (switch == "auto")
    assert "not replayed" not in outputs[0]
    assert_same_run("run", "eager")


def choice_for(device, size=80 * GIB, **options):
    settings = Settings(**{"model": "config.json", "data": Path(), "batch_size": 2, "dtype": "bf16"} | options)
    budget = Budget(size, "of a card", is_a_card=device == "cuda")
    return plan_language(settings, None, lambda workload: Planner(workload, budget, torch.device(device))).choice


def test_the_plan_counts_the_tapes_and_gives_up_graphs_before_it_would_not_fit(monkeypatch):
    monkeypatch.setattr("tinsmith.devices.has_fast_bf16", lambda _: True)
    Path("config.json").write_text('{"model_type": "mistral", "num_hidden_layers": 2}')
    lora = {"method": "lora", "seq_len": 256, "activation_checkpointing": "on"}
    off, roomy, mac = choice_for("cuda", **lora, replay="off"), choice_for("cuda", **lora), choice_for("mps", **lora)
    assert [(each.replays, each.graphs) for each in (off, roomy, mac)] == [(False, False), (True, True), (True, False)]
    assert 0 == off.needs.tapes < mac.needs.tapes < roomy.needs.tapes == roomy.needs.total - off.needs.total
    tight = choice_for("cuda", off.needs.total - off.needs.process + mac.needs.tapes, **lora)
    assert (tight.replays, tight.graphs, tight.needs.tapes) == (True, False, mac.needs.tapes)
    assert not choice_for("cuda", **lora | {"seq_len": 4096}).replays
    assert not choice_for("cuda", seq_len=256).replays  # a layer's gradients take 416 MiB


@pytest.mark.parametrize("checkpointing", ["on", "off"])
def test_the_planned_arena_is_near_what_a_tape_needs(monkeypatch, checkpointing):
    sizes = {"hidden_size": 128, "intermediate_size": 512}
    options = {"model": str(save_tiny_model("base", **sizes)), "seq_len": 128, "dtype": "fp32"}
    layer = choice_for("cpu", **options, activation_checkpointing=checkpointing).layer
    twins = Twins(tiny_model(**sizes).train(), checkpointed=checkpointing == "on")
    twins.step(batch_of(0, length=128))
    assert 1 <= (layer.passing + layer.gradients) / max(tape.arena_bytes for tape in twins.layers.tapes) <= 1.5


def test_plan_shows_the_tapes(capsys, model_folder):
    assert main(["plan", "--json", "--model", str(model_folder), "--mac", "16GB"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["replay"] is True
    assert planned["tapes_bytes"] > 0
