"""Each mistake exits 2 with one message that names it, and leaves nothing behind to get in the way of the next try."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tinsmith.cli import main
from tinsmith.language.task import LanguageTask

from support.runs import assert_refused
from support.tiny_model import save_tiny_model, tiny_model


@pytest.fixture
def base(model_folder):
    return Path(shutil.copytree(model_folder, "base"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--steps 3 --epochs 1", "give only one"),
        ("--batch-size -1", "--batch-size must be"),
        ("--lr nan", "--lr must be"),
        ("--lr 2e5", "--lr must be"),
        ("--max-grad-norm -1", "--max-grad-norm must be"),
        ("--seed -1", "--seed must be"),
        ("--device gpu", "this machine has"),
        ("--seq-len 129", "more than the 128 positions"),
        ("--seq-len 8", "raise --seq-len"),
        ("--data absent.txt", "absent.txt does not exist"),
        ("--data https://huggingface.co/datasets/smith/metals", "give its name on the Hub, smith/metals"),
        ("--data https://example.invalid/metals.csv", "download it first"),
        ("--model https://huggingface.co/smith/tiny/tree/main", "give its name on the Hub, smith/tiny"),
        ("--model ./absent", "does not exist"),
        ("--model ~nobody-at-all/model", "check the path"),
        ("--model .", "not a folder with a config.json"),
        ("--model nobody/absent", "check the name and the network"),
        ("--model no:such:name", "cannot load the model"),
    ],
)
def test_bad_options(finetune, options, words):
    assert_refused(finetune("--out", "deep/run", *options.split()), words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", "{", "cannot load the model"),
        ("tokenizer.json", "{}", "cannot load the model"),
        ("model.safetensors", "cut short", "cannot load the model"),
        ("config.json", {"model_type": "bert"}, "not a causal language model"),
        ("config.json", {"model_type": "t5"}, "not a causal language model"),
        ("config.json", {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "never runs"),
        ("config.json", {"model_type": "newest"}, "upgrade transformers"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ("config.json", {"num_hidden_layers": 3}, "would start at random"),
        ("config.json", {"intermediate_size": 96}, "do not have the shapes"),
        ("config.json", {"vocab_size": 50}, "only 50 embeddings"),
    ],
)
def test_damaged_or_unsuitable_models(finetune, base, name, content, words):
    path = base / name
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    assert_refused(finetune("--model", base), words)
    assert not Path("run").exists()


def test_a_mistyped_run_is_not_blamed_on_the_network_alone(finetune):
    Path("runs/first").mkdir(parents=True)
    assert_refused(finetune("--model", "runs/frist"), "the folder runs has no frist")


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_model_without_its_tokenizer(finetune, model_type):
    tiny_model(model_type).save_pretrained("base")
    assert_refused(finetune("--model", "base"), "tokenizer")


def test_pickled_weights_are_not_loaded(finetune, base):
    torch.save(tiny_model().state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert_refused(finetune("--model", base), "never loads pickles")


def test_weights_that_are_not_finite_stop_the_run(finetune, base, drawing):
    drawing()
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * math.nan}, base / "broken")
    (base / "broken").replace(base / "model.safetensors")
    assert_refused(finetune("--model", base, "--steps", 50), "last 10 steps")
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [(record["loss"], record["skipped"]) for record in records] == [(None, True)] * 10
    assert_refused(finetune("--model", "run", "--out", "next"), "has saved no final/")


@pytest.mark.parametrize(("out", "words"), [("run", "never overwrites"), ("run/mine/below", "cannot write")])
def test_a_run_never_overwrites(finetune, out, words):
    Path("run").mkdir()
    Path("run/mine").write_text("precious")
    assert_refused(finetune("--out", out), words)
    assert [(entry.name, entry.read_text()) for entry in Path("run").iterdir()] == [("mine", "precious")]


def test_a_full_disk_is_found_before_training(finetune, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert_refused(finetune(), "make room")
    assert not Path("run").exists()


def test_a_save_that_fails_leaves_no_final_folder(finetune, monkeypatch):
    def fill_the_disk(task, folder):
        save_tiny_model(folder)
        raise OSError("No space left on device")

    monkeypatch.setattr(LanguageTask, "save", fill_the_disk)
    assert_refused(finetune("--steps", 1), "No space left")
    assert not Path("run/final").exists()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_running_out_of_memory_names_the_options_that_help(finetune, monkeypatch, dtype):
    monkeypatch.setattr(LanguageTask, "batch", lambda *rows, **part: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(finetune("--dtype", dtype), "--batch-size 2 --grad-accum 2")


def test_a_mistake_in_the_data_is_reported_before_torch_is_imported(model_folder):
    Path("chat.jsonl").write_text("\n{broken")
    command = ["-X", "importtime", "-m", "tinsmith", "finetune", "--model", model_folder, "--data", "chat.jsonl"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert_refused((done.returncode, done.stdout, done.stderr), "chat.jsonl, line 2")
    assert "Traceback" not in done.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_disk_that_fills_under_the_tokenizer(finetune, monkeypatch):
    monkeypatch.setattr(
        "tinsmith.language.task.LanguageTask.save",
        lambda task, folder: task.encoder.tokenizer.backend_tokenizer.save("/dev/full"),
    )
    assert_refused(finetune("--steps", 1), "No space left on device")
    assert not list(Path("run").glob("final*"))


def test_paths_that_name_no_run(command, capsys):
    Path("other/files").mkdir(parents=True)
    assert_refused(command("--resume"), "does not say which run")
    assert_refused(command("--resume", "--out", "other"), "other is not a run's folder")
    assert_refused(command("--out", "caf\udce9"), "is not UTF-8")
    Path("empty.toml").write_text('data = ""')
    assert_refused(command("--config", "empty.toml"), "data must be a path")
    with pytest.raises(SystemExit, match="2"):
        command("--data", "")
    assert "--data: the path is empty" in capsys.readouterr().err


def test_a_second_data_flag_brings_a_warning(finetune, chat_file):
    status, _, stderr = finetune("--data", chat_file, "--steps", 1)
    assert (status, stderr.count("only the last --data counts")) == (0, 1)


def test_resuming_a_run_that_is_named_as_the_model_brings_a_warning(finetune, command):
    finetune("--steps", 1)
    assert "name it with --out" in command("--resume", "--model", "run", "--steps", 1, "--device", "cpu")[2]


def test_the_demo_says_whose_options_it_advises(capsys, monkeypatch):
    monkeypatch.setattr("tinsmith.cli.demo.MODEL", "nobody/first")
    monkeypatch.setattr("tinsmith.cli.demo.FALLBACK_MODEL", "nobody/second")
    assert main(["demo", "--device", "cpu"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "cannot load the model nobody/first" in message
    assert "`tinsmith finetune` has those options" in message


@pytest.mark.parametrize("words", ["data photos", "eval --data photos"])
def test_images_for_a_language_model_are_called_so(model_folder, capsys, words):
    Path("photos").mkdir()
    Image.new("RGB", (8, 8)).save("photos/a.png")
    assert main([*words.split(), "--model", str(model_folder)]) == 2
    assert "is a folder of images" in capsys.readouterr().err
