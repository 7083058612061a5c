import json
import math
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinsmith.cli import demo, main

from support.runners import CPU
from support.runs import after_step, metrics, saved_steps, weights, write_chats
from support.tiny_model import save_tiny_model, tiny_tokenizer


def held_out_losses(stdout):
    return [float(loss) for loss in re.findall(r"held-out loss \w+: +([\d.]+)", stdout)]


def test_a_whole_run_through_the_gpu_source_gives_the_cpus_losses(finetune, gpu_runner):
    options = ["--steps", 20, "--lr", 2e-3, "--batch-size", 1, "--dtype", "fp32", "--seq-len", 64]
    with gpu_runner.running("attention", "rope", "rms_norm", "glu", "cross_entropy", "adam"):
        assert finetune(*options, "--device", gpu_runner.device.type)[0] == 0
    with CPU.running("adam"):
        assert finetune(*options, "--out", "cpu")[0] == 0
    got, expected = ([step["loss"] for step in metrics(folder)] for folder in ("run", "cpu"))
    assert expected[-1] < expected[0] - 1
    assert got == pytest.approx(expected, rel=0.01)


def test_a_run_on_text(finetune, drawing):
    drawing()
    Path("my book.txt").write_text("Tin is soft, and bronze is hard.\n" * 40)
    Path("real").mkdir()
    Path("link").symlink_to("real")
    status, stdout, stderr = finetune(
        "--data", "my book.txt", "--out", "link/my run", "--steps", 12, "--lr", 5e-3, "--seq-len", 32, "--state-bits", 4
    )
    folder = Path("real/my run")
    before, after = held_out_losses(stdout)
    assert status == 0
    assert after < before - 1
    assert re.search(r"step 12/12 +loss [\d.]+ +[\d,]+ tokens/s +memory [\d.]+ GiB +0:00:00 left", stderr)
    assert [record["step"] for record in metrics(folder)] == list(range(1, 13))
    assert all(math.isfinite(record["loss"] + record["grad_norm"]) for record in metrics(folder))
    entries = {".written", "checkpoints", "final", "loss.png", "metrics.jsonl", "settings.toml", "summary.json"}
    assert {entry.name for entry in folder.iterdir()} == entries
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((folder / "summary.json").read_text())["held_out_loss_after"] == pytest.approx(after, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "dtype"), [("llama", {}, "bf16"), ("gpt2", {"chat_template": None}, "fp32")]
)
def test_plain_transformers_gives_the_learned_answer_and_stops(finetune, drawing, model_type, options, dtype):
    drawing()  # with enough steps to be smoothed
    save_tiny_model("base", model_type, tokenizer=tiny_tokenizer(**options))
    assert finetune("--model", "base", "--steps", 50, "--lr", 5e-3, "--dtype", dtype)[0] == 0
    model, report = AutoModelForCausalLM.from_pretrained("run/final", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == torch.float32  # the base's
    tokenizer = AutoTokenizer.from_pretrained("run/final")
    question = [{"role": "user", "content": "?????"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == (" tin</s>" if options else "tin<|end|>")


def test_a_run_starts_where_another_ended(finetune):
    _, first, _ = finetune("--lr", 1e-3)
    _, second, _ = finetune("--model", "run", "--out", "next", "--epochs", 2, "--batch-size", 9, "--seed", 5)
    assert held_out_losses(second)[0] == pytest.approx(held_out_losses(first)[1], abs=1e-3)
    assert [record["epoch"] for record in metrics("next")] == [1, 1, 2, 2]


def test_the_seed_alone_decides_the_result(finetune):
    save_tiny_model("base", "gpt2")  # has dropout
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        finetune("--model", "base", "--steps", 2, "--lr", 1e-3, "--dtype", "bf16", "--seed", seed, "--out", out)
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)
    assert any(not torch.equal(weight, weights("c")[name]) for name, weight in weights("a").items())


def test_checkpointing_activations_changes_no_weight(finetune):
    save_tiny_model("base", "gpt2")  # has dropout
    for choice in ("on", "auto"):
        _, _, stderr = finetune("--model", "base", "--steps", 2, "--activation-checkpointing", choice, "--out", choice)
        assert ("activation checkpointing is on" in stderr) == (choice == "on")
        assert "fused: attention (2), loss (1)" in stderr
    torch.testing.assert_close(weights("on"), weights("auto"), rtol=0, atol=0)
    assert "tinsmith" not in Path("on/final/config.json").read_text()


def test_a_run_that_does_harm_says_so(finetune, drawing):
    drawing()
    status, _, stderr = finetune("--steps", 2, "--lr", 1, "--max-grad-norm", 0)
    assert status == 0
    assert "warning: the held-out loss rose" in stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_with_its_model_saved(finetune, number):
    # A shell's background job inherits SIGINT as ignored.
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with after_step(2, lambda: signal.raise_signal(number)):
            status, stdout, _ = finetune("--steps", 100)
    finally:
        left_behind = signal.signal(number, previous)
    assert left_behind is signal.default_int_handler
    assert status == 128 + number
    assert "stopped after step 2 of 100" in stdout
    assert weights("run")
    assert saved_steps() == [2]


def test_the_demo_falls_back_and_shows_a_changed_answer(monkeypatch, capsys):
    monkeypatch.setattr(demo, "MODEL", "nobody/absent")
    monkeypatch.setattr(demo, "FALLBACK_MODEL", str(save_tiny_model("base", tokenizer=tiny_tokenizer())))
    Path("runs/demo-1").mkdir(parents=True)
    Path("runs/demo-1/metrics.jsonl").touch()
    assert main(["demo", "--device", "cpu"]) == 0
    stdout, stderr = capsys.readouterr()
    before, after = re.search(r"Before: +(.*)\nAfter: +(.*)", stdout).groups()
    assert before != after
    assert "trying base" in stderr
    assert weights("runs/demo-2")
    assert demo.QUESTION not in demo.SAMPLE.read_text()


def test_the_quality_benchmark_compares_like_with_like(monkeypatch, capsys):
    save_tiny_model("base", num_key_value_heads=4)  # so that every matrix is large enough to be packed
    script = str(Path(__file__).parents[3] / "benchmarks" / "quality.py")
    options = [
        "--model",
        "base",
        "--data",
        write_chats("chats.jsonl"),
        "--steps",
        "4",
        "--lr",
        "1e-3",
        "--device",
        "cpu",
    ]
    monkeypatch.setattr(sys, "argv", [script, *options])
    runpy.run_path(script, run_name="__main__")
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [each["variant"] for each in results] == ["torch-fp32", "torch-bf16", "tinsmith-8bit", "tinsmith-4bit"]
    assert [round(each["state_bytes_per_parameter"]) for each in results] == [8, 4, 2, 1]
    assert len({(each["trained_tokens"], each["held_out_targets"]) for each in results}) == 1
    assert all(each["held_out_after"] < each["held_out_before"] for each in results)


def test_a_cached_model_trains_without_waiting_for_an_absent_hub(finetune, model_folder, monkeypatch):
    entry, commit = Path("cache/models--smith--tiny").absolute(), "a" * 40
    shutil.copytree(model_folder, entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)
    requests = []

    def refuse(client, request, **options):
        requests.append(request)
        raise ConnectionError

    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(entry.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert finetune("--model", "smith/tiny", "--steps", 1)[0] == 0
    assert sum("smith/tiny" in str(request.url) for request in requests) == 1
