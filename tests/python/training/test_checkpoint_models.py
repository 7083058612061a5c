"""Any checkpoint serves as a model: without the data, and without a change to its run."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tinsmith.checkpoint_models import as_model, rebuild
from tinsmith.checkpoint_models.rebuild import tensor_reader
from tinsmith.cli import main
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.runs.checkpoint import Checkpoint, Manifest
from tinsmith.runs.locating import locate_model, start_of_run

from support.adapters import adapted, lora
from support.published import load_published, publish
from support.runs import assert_refused, assert_same_weights, contents, killed_after_step, weights, write_chats
from support.tiny_model import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_dry_run")
FORMAT_1 = Path(__file__).with_name("fixtures") / "run_format_1"
STEP_2 = "run/checkpoints/step-00000002"


@pytest.fixture
def train(finetune):
    """On a model with no template, so that the data decides how it is prompted."""
    save_tiny_model("base", tokenizer=tiny_tokenizer(chat_template=None), tie_word_embeddings=True)
    steady = ("--schedule", "constant", "--warmup-steps", 0, "--lr", 1e-2, "--eval-every", 0)
    return partial(finetune, "--model", "base", "--data", write_chats("chats.jsonl"), *steady)


def kill(train, *options):
    with killed_after_step(3):
        train("--steps", 9, "--save-every", 2, *options)


@pytest.mark.parametrize("options", ["--dtype bf16", "--method lora --quantize nf4", "--method lora --from-scratch"])
def test_a_checkpoint_is_the_final_of_a_run_that_ends_there(train, capsys, options):
    train("--steps", 2, "--out", "short", *options.split())
    kill(train, *options.split())
    Path("chats.jsonl").unlink()
    before = contents("run")
    for model, out in ((STEP_2, "got"), ("short", "expected")):
        assert main(["export", model, "--out", out, "--device", "cpu"]) == 0
    assert_same_weights("got", "expected")
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        assert Path("got", name).read_text() == Path("expected", name).read_text()
    answers = []
    for model in (STEP_2, "short"):
        capsys.readouterr()
        assert main(["generate", "--model", model, "--prompt", "7?", "--max-new-tokens", "4", "--device", "cpu"]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]
    assert contents("run") == before


def assert_rebuilt_as_final():
    got, expected = (
        {path.name: path.read_bytes() for path in Path(folder).iterdir()} for folder in (as_model(STEP_2), "run/final")
    )
    assert got.keys() == expected.keys()
    assert [name for name in expected if got[name] != expected[name]] == []


@pytest.fixture
def never_whole(monkeypatch):
    """Building a model for a checkpoint anywhere but on the meta device fails."""
    build = rebuild.build_model

    def on_meta(settings, files, dtype, device):
        assert device.type == "meta"
        return build(settings, files, dtype, device)

    monkeypatch.setattr(rebuild, "build_model", on_meta)


@pytest.mark.usefixtures("never_whole")
@pytest.mark.parametrize(
    ("family", "stored", "options"),
    [
        ("llama-3", torch.float32, "--dtype bf16"),  # tied
        ("llama-3", torch.float32, "--from-scratch"),
        ("gpt2", torch.float16, "--dtype fp32"),
        ("mixtral", torch.bfloat16, "--dtype fp32"),  # its experts are joined as they load
        ("mixtral", torch.float32, "--from-scratch --dtype bf16"),
        ("glm4_moe", torch.bfloat16, "--dtype bf16"),  # a buffer, which no checkpoint holds
        ("gemma3", torch.float32, "--dtype bf16"),  # a tower that loads, under other keys
        ("qwen3_5", torch.bfloat16, "--dtype bf16"),  # and one that does not
    ],
)
def test_a_full_runs_checkpoint_streams_to_the_bytes_of_its_final(train, monkeypatch, family, stored, options):
    monkeypatch.setattr("tinsmith.models.files.tensor_files._LEAST_SHARD_BYTES", 1)
    assert train("--model", publish(family, family, dtype=stored), "--steps", 2, *options.split())[0] == 0
    assert_rebuilt_as_final()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("never_whole")
def test_so_does_that_of_a_run_from_an_adapter_that_unties_the_head(train):
    adapted(load_published(publish("gemma3", "gemma3")), lora(target_modules=["lm_head"])).save_pretrained("adapter")
    assert train("--model", "adapter", "--method", "full", "--steps", 2)[0] == 0
    assert_rebuilt_as_final()


def test_a_model_with_buffers_that_no_file_holds_is_built_whole(train):
    assert train("--model", publish("glm4_moe", "glm4_moe"), "--from-scratch", "--steps", 2)[0] == 0
    assert_rebuilt_as_final()


@pytest.mark.usefixtures("never_whole")
def test_streaming_holds_one_tensor_and_its_original(train, monkeypatch):
    assert train("--steps", 2, "--dtype", "bf16", "--seed", 5)[0] == 0
    read, alive, held = StoredWeights.read, weakref.WeakSet(), []

    def watched(self, key):
        alive.add((tensor := read(self, key)).untyped_storage())
        held.append(sum(each.nbytes() for each in alive))
        return tensor

    monkeypatch.setattr(StoredWeights, "read", watched)
    assert_rebuilt_as_final()
    assert max(held) == 1.5 * max(each.nbytes for each in weights().values())  # in bf16, and in the base's fp32


def test_rows_that_several_processes_saved_are_joined_and_must_fit():
    weight, files = torch.randn(5, 3), ["first", "second", "empty"]
    for file, rows in zip(files, weight.split([3, 2, 0]), strict=True):
        save_tensors({"weight/weight": rows}, Path(file))
    checkpoint = Checkpoint(Path(), Manifest(2, 0, None, {}, {}, {"weight/weight": files}, {}))
    fitting, other = (torch.nn.Linear(3, rows, bias=False, device="meta") for rows in (5, 6))
    assert torch.equal(tensor_reader(checkpoint, fitting, None)("weight"), weight)
    assert tensor_reader(checkpoint, other, None) is None


def test_an_adapters_checkpoint_loads_in_peft_and_is_pruned_whole(train):
    kill(train, "--method", "lora")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), STEP_2).get_base_model()
    saved = {
        name: each for name, each in load_file(f"{STEP_2}/rank-0-0000.safetensors").items() if "weight/" in name[:7]
    }
    torch.testing.assert_close({name: model.get_parameter(name[7:]).to(each) for name, each in saved.items()}, saved)
    train("--resume", "--steps", 3, "--keep-checkpoints", 1)
    assert not Path(STEP_2).exists()


def test_the_advice_for_a_killed_run_names_its_checkpoint(train, capsys):
    kill(train)
    assert_refused(train("--model", "run", "--out", "next"), f"give --model {STEP_2}")
    assert_refused(train("--model", "run/checkpoints/step-2", "--out", "next"), f"give --model {STEP_2}")
    assert start_of_run(Path(as_model(STEP_2))) == str(Path("base").absolute())
    train("--resume", "--steps", 2)
    with killed_after_step(5):
        train("--resume", "--steps", 9)
    capsys.readouterr()
    assert locate_model("run") == "run/final"
    assert "of step 2, and the run has gone on since, to run/checkpoints/step-00000004" in capsys.readouterr().err


def test_a_run_that_starts_from_a_checkpoint_outlasts_it(train):
    train("--steps", 2)
    expected = weights()
    options = ("--model", STEP_2, "--method", "lora", "--out", "next")
    assert train(*options, "--steps", 1)[0] == 0
    shutil.rmtree("run")
    assert train(*options, "--steps", 2, "--resume")[0] == 0
    base = json.loads(Path("next/final/adapter_config.json").read_text())["base_model_name_or_path"]
    torch.testing.assert_close(load_file(Path(base, "model.safetensors")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("run", ["full", "qlora"])
def test_checkpoints_of_format_1_serve_too(run):
    shutil.copytree(FORMAT_1, Path(), dirs_exist_ok=True)
    Path("chat.jsonl").unlink()
    checkpoint = Path(run, "checkpoints/step-00000004")
    saved = load_file(checkpoint / "rank-0-0000.safetensors")
    (file,) = Path(as_model(str(checkpoint))).glob("*.safetensors")
    got = {f"weight/{name.removeprefix('base_model.model.')}": each for name, each in load_file(file).items()}
    expected = {name.replace(".default", ""): each for name, each in saved.items() if name.startswith("weight/")}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_damaged_checkpoint_or_another_base_is_refused(command, monkeypatch):
    monkeypatch.setattr("tinsmith.checkpoint_models._rebuilt", {})
    shutil.copytree(FORMAT_1, Path(), dirs_exist_ok=True)
    for file in ("base/model.safetensors", "full/checkpoints/step-00000004/rank-0-0000.safetensors"):
        Path(file).write_bytes(Path(file).read_bytes()[:-4] + bytes(4))
    assert_refused(command("--model", "full/checkpoints/step-00000004", "--out", "next"), "is damaged")
    assert_refused(command("--model", "qlora/checkpoints/step-00000004", "--out", "next"), "has changed since")
    assert not Path("next").exists()


def test_a_kill_leaves_no_copy_of_a_checkpoints_model_behind(tmp_path):
    shutil.copytree(FORMAT_1, Path(), dirs_exist_ok=True)
    (scratch := tmp_path / "scratch").mkdir()
    script = """if True:
        import signal, sys
        from tinsmith import checkpoint_models, cli
        def rebuild(checkpoint, folder):
            print(folder)
            (folder / "model.safetensors").touch()
            signal.raise_signal(signal.SIGTERM)
        checkpoint_models._rebuild = rebuild
        cli.main(["export", "full/checkpoints/step-00000004", "--out", "model"])
    """
    environment = os.environ | {"TMPDIR": str(scratch)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith(str(scratch)), list(scratch.iterdir())) == (143, True, [])
