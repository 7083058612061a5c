"""`--stream-weights` through the commands."""

import json
from pathlib import Path

import pytest

from tinsmith.cli import main

from support.published import lively
from support.runners import DEVICES
from support.runs import assert_refused, assert_same_run, assert_same_weights, checkpoints, killed_after_step
from support.tiny_model import tiny_model, tiny_tokenizer

ADAPTER = ("--method", "lora", "--lr", 0.02, "--steps", 4, "--eval-every", 1, "--save-every", 2)
STREAMS = "6 of the 6 frozen layers stream from disk"


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    lively(
        tiny_model(num_hidden_layers=6, intermediate_size=512, attention_bias=True, max_position_embeddings=1024)
    ).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(capsys):
    def printed(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr()

    return printed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.usefixtures("no_dry_run")
def test_a_run_its_resumption_and_its_use_are_the_same(quantize, device, finetune, command, run, chat_file):
    options = (*ADAPTER, "--quantize", quantize, "--device", device)
    assert STREAMS not in finetune(*options, "--out", "held")[2]
    assert STREAMS in finetune(*options, "--stream-weights", "on")[2]
    assert_same_run("run", "held")
    with killed_after_step(3):
        finetune(*options, "--out", "resumed")
    assert STREAMS in command("--resume", "--out", "resumed", "--stream-weights", "on")[2]
    assert_same_run("resumed", "held")

    asked = ("--prompt", "tin?", "--max-new-tokens", 6, "--json")
    for words in (("generate", *asked), ("generate", *asked, "--prompt", "?"), ("eval", "--data", chat_file, "--json")):
        on, off = (
            run(*words, "--model", "run", "--device", device, "--stream-weights", each) for each in ("on", "auto")
        )
        assert on.out == off.out
        assert ("stream from disk" in on.err, "stream from disk" in off.err) == (True, False)


@pytest.mark.usefixtures("no_dry_run")
def test_eval_quantizes_the_base_as_the_run_did_and_from_the_same_cache(finetune, run, chat_file, monkeypatch):
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(cache := Path("own").absolute()))
    options = ("--stream-weights", "on", "--device", "cpu")
    assert finetune(*ADAPTER, *options, "--quantize", "nf4", "--dtype", "bf16", "--lr", 1e-30)[0] == 0
    scores = json.loads(run("eval", "--model", "run", "--data", chat_file, "--json", *options).out)
    assert scores["loss"] == pytest.approx(scores["base"]["loss"], abs=1e-6)
    assert [each.name.partition("-")[2] for each in cache.glob("weights/*-nf4-*")] == ["nf4-bfloat16"]


@pytest.mark.usefixtures("no_dry_run")
def test_the_best_step_and_a_checkpoint_are_the_same(finetune, run, monkeypatch):
    for mode in ("on", "off"):
        scores = iter([3.0, 2.0, 1.0, 2.0, 2.5])
        monkeypatch.setattr("tinsmith.training.run.held_out_scores", lambda *_, scores=scores: {"loss": next(scores)})
        assert finetune(*ADAPTER, "--quantize", "int8", "--dora", "--stream-weights", mode, "--out", mode)[0] == 0
        run("export", checkpoints(mode)[0], "--format", "peft", "--out", f"{mode}-step")
    assert_same_weights("on/best", "off/best")
    assert_same_weights("on-step", "off-step")


@pytest.mark.usefixtures("no_dry_run")
def test_preference_training_is_the_same(finetune):
    pairs = ({"prompt": f"{n}?", "chosen": "tin", "rejected": "lead"} for n in range(8))
    Path("pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs))
    for mode in ("on", "off"):
        status, _, stderr = finetune(*ADAPTER, "--data", "pairs.jsonl", "--stream-weights", mode, "--out", mode)
        assert (status, STREAMS in stderr) == (0, mode == "on")
    assert_same_run("on", "off")


@pytest.mark.parametrize(("dtype", "itemsize"), [("fp32", 4), ("bf16", 2)])
@pytest.mark.usefixtures("only_tensors")
def test_auto_streams_only_what_does_not_fit(dtype, itemsize, finetune, run, model_folder, chat_file):
    def plan(*options):
        usual = ("--model", model_folder, "--data", chat_file, "--device", "cpu", "--method", "lora", "--rank", 1)
        return json.loads(run("plan", "--json", *usual, *lean, *options).out)

    lean = ("--batch-size", 1, "--activation-checkpointing", "on", "--replay", "off", "--dtype", dtype)
    whole, least = plan(), plan("--stream-weights", "on")
    assert (whole["streamed_layers"], whole["read_bytes_per_step"], least["streamed_layers"]) == (0, 0, 6)
    layer = itemsize * 64 * (3 * 512 + 2 * 64 + 2 * 32)
    assert (whole["weights_bytes"] - least["weights_bytes"], least["read_bytes_per_step"]) == (5 * layer, 10 * layer)

    limit = ("--memory-limit", f"{(whole['total_bytes'] - layer // 2) / 2**20:.3f}MB")
    some = plan(*limit)
    assert some["fits"]
    assert 0 < some["streamed_layers"] < 6
    assert not plan(*limit, "--stream-weights", "off")["fits"]
    status, _, stderr = finetune("--method", "lora", "--rank", 1, "--steps", 1, *lean, *limit)
    assert status == 0
    assert f"{some['streamed_layers']} of the 6 frozen layers stream from disk: each step reads" in stderr


@pytest.mark.usefixtures("only_tensors")
def test_streaming_comes_before_cutting_a_row_unless_the_run_began_so(finetune, command, run, model_folder):
    pairs = ({"prompt": f"{n}?", "completion": "a" * length} for n, length in enumerate([700] + [490] * 50))
    Path("pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs))
    options = ("--method", "lora", "--rank", 1, "--batch-size", 1)
    lean = ("--stream-weights", "on", "--activation-checkpointing", "on", "--device", "cpu", "--seq-len", 768)
    size = json.loads(run("plan", "--json", "--model", model_folder, *options, *lean).out)["total_bytes"]
    options += (
        "--data",
        "pairs.jsonl",
        "--held-out",
        0,
        "--memory-limit",
        f"{size / 2**20 + 0.01:.2f}MB",
        "--steps",
        1,
    )
    assert "truncated" not in finetune(*options, "--out", "streamed")[2]
    assert "truncated 1" in finetune(*options, "--stream-weights", "off")[2]
    status, _, stderr = command("--resume", "--out", "run", "--steps", 2, "--stream-weights", "auto")
    assert (status, "truncated 1" in stderr) == (0, True), stderr


@pytest.mark.usefixtures("only_tensors")
def test_generate_streams_unasked_where_the_weights_do_not_fit(run, model_folder, monkeypatch):
    words = ("generate", "--model", model_folder, "--device", "cpu", "--prompt", "tin?", "--max-new-tokens", 3)
    expected = run(*words).out
    monkeypatch.setattr("tinsmith.devices.usable_memory", lambda _: 2_700_000)
    found = run(*words)
    assert found.out == expected
    assert "4 of the 6 layers stream from disk" in found.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "--method full trains them all"),
        (("--method", "lora", "--parallel", "fsdp"), "--parallel fsdp shards them"),
        (("--method", "lora", "--from-scratch"), "no file has them"),
    ],
)
def test_what_has_no_frozen_files_is_refused(options, words, finetune):
    assert_refused(finetune("--stream-weights", "on", *options), words)
