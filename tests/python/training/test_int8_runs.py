"""Full runs with Adafactor, and on int8 weights: through checkpoints, resuming, export and the plan."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.models.patching import patch
from tinsmith.sizes import GIB

from support import forks
from support.mixtures import save
from support.runners import DEVICES
from support.runs import assert_refused, assert_same_run, checkpoints, killed_after_step, losses, weights
from support.tiny_model import save_tiny_model

FORMAT_2 = Path(__file__).with_name("fixtures") / "run_format_2"
INT8 = ("--quantize", "int8", "--optimizer", "adafactor", "--lr", 3e-3)


def saved_weights(run="run"):
    (file,) = checkpoints(run)[-1].glob("*.safetensors")
    return {name.removeprefix("weight/"): each for name, each in load_file(file).items() if name.startswith("weight/")}


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("device", DEVICES)
def test_it_learns_in_backward_resumes_bit_for_bit_and_exports_any_step(finetune, device, capsys):
    options = (*INT8, "--steps", 6, "--save-every", 3, "--dtype", "bf16", "--device", device)
    _, _, stderr = finetune(*options, "--out", "whole")
    assert "step-in-backward is on" in stderr
    assert "train as int8" in stderr
    with killed_after_step(4):
        finetune(*options)
    assert finetune("--resume", "--device", device)[0] == 0
    assert_same_run("run", "whole")
    assert losses()[-1] < losses()[0] - 1

    final, stored = weights(), saved_weights()
    assert {name for name, each in stored.items() if each.dtype == torch.uint8} == {n for n in final if "proj" in n}
    assert all(stored[name].nbytes < 1.16 * final[name].numel() for name in final if "proj" in name)
    assert main(["export", str(checkpoints()[-1]), "--out", "exported"]) == 0, capsys.readouterr()
    torch.testing.assert_close(load_file("exported/model.safetensors"), final, rtol=0, atol=0)


@pytest.mark.usefixtures("no_dry_run")
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe", "gpt_oss"])
def test_final_is_the_model_that_trained_and_has_its_gradients_in_transformers(finetune, family, monkeypatch):
    base = save(family) if family in ("qwen3_moe", "gpt_oss") else save_tiny_model("base", family)
    models = []
    monkeypatch.setattr("tinsmith.language.task.patch", lambda model: models.append(model) or patch(model))
    assert finetune(*INT8, "--model", base, "--steps", 2, "--dtype", "fp32")[0] == 0
    trained, final = models[-1].eval(), AutoModelForCausalLM.from_pretrained("run/final")
    tokens = torch.arange(4, 44)[None]
    for model in (trained, final):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    ours, theirs = ({name: each.grad for name, each in model.named_parameters()} for model in (trained, final))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    matrices = [name for name in ours if name.endswith(("proj", "proj.weight", "c_fc.weight", "c_attn.weight"))]
    assert {name for name, each in saved_weights().items() if each.dtype == torch.uint8} == set(matrices)


@pytest.mark.usefixtures("no_dry_run")
def test_two_processes_follow_one(command, model_folder, chat_file):
    options = ["--model", model_folder, "--data", chat_file, "--device", "cpu", "--dtype", "fp32", "--steps", 3, *INT8]
    assert command(*options, "--out", "alone")[0] == 0
    statuses, outputs = forks.as_torchrun(2, [*map(str, options), "--out", "run"])
    assert statuses == [0, 0], outputs
    assert losses() == pytest.approx(losses("alone"), rel=1e-3)


@pytest.mark.usefixtures("no_dry_run")
def test_it_passes_the_mps_audit(finetune):
    with mps_audit() as report:
        assert finetune(*INT8, "--steps", 2, "--dtype", "bf16")[0] == 0
    assert not report.findings


def test_run_format_2_still_resumes(command):
    """It was killed after step 5, and `losses.json` is of the unbroken run. Never write it anew."""
    shutil.copytree(FORMAT_2.with_name("run_format_1"), Path(), dirs_exist_ok=True)
    shutil.copytree(FORMAT_2, Path(), dirs_exist_ok=True)
    status, _, stderr = command("--resume", "--out", "int8")
    assert status == 0
    assert "resuming after step 4" in stderr
    assert losses("int8") == pytest.approx(json.loads(Path("losses.json").read_text())["int8"], rel=1e-3)


@pytest.mark.usefixtures("no_dry_run")
def test_what_cannot_train_so_is_refused(finetune):
    assert_refused(finetune("--quantize", "nf4"), "or --quantize int8")
    assert_refused(finetune("--momentum", 0.9), "--momentum has no meaning with --optimizer adamw")
    finetune("--method", "lora", "--steps", 1, "--out", "adapter")
    assert_refused(finetune(*INT8, "--model", "adapter"), "`tinsmith export` it")


@pytest.mark.parametrize(("mac", "options", "bytes_each"), [(24, (), 2), (16, ("--quantize", "int8"), 1.175)])
def test_mistral_plans_within_a_small_mac(mac, options, bytes_each, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 32000}
    Path("config.json").write_text(json.dumps({"model_type": "mistral", "num_hidden_layers": 32, **sizes}))
    usual = f"--model config.json --optimizer adafactor --batch-size 1 --seq-len 2048 --mac {mac}GB"
    assert main(["plan", "--json", *usual.split(), *options]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"]
    assert plan["step_in_backward"]
    assert 0 < plan["activations_bytes"] < 2 * GIB
    assert plan["weights_bytes"] + plan["state_bytes"] == pytest.approx(bytes_each * 7_241_732_096, rel=0.01)
