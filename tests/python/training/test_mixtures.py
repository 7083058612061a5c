"""Runs on mixtures of experts: what they need of memory, and resuming them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

import tinsmith
from tinsmith.cli import main
from tinsmith.models.layer_names import quantized_layers
from tinsmith.models.published import published_config
from tinsmith.sizes import GIB

from support import forks
from support.mixtures import is_stack, mixture, save
from support.published import publish, read_json
from support.runners import CPU
from support.runs import assert_refused, assert_same_run, killed_after_step, losses, weights
from support.tiny_model import tiny_tokenizer

OLDER_RUN = Path(__file__).with_name("fixtures") / "run_before_quantized_experts"


@pytest.mark.parametrize(("name", "target"), [("Qwen3-30B-A3B", 17.5), ("gpt-oss-20b", 13.5)])
def test_the_planned_peak_of_qlora(name, target, capsys):
    published_config(name).save_pretrained("base")
    options = "--model base --method lora --quantize nf4 --batch-size 1 --seq-len 2048 --dtype bf16 --mac 1TB"
    assert main(["plan", "--json", *options.split(), "--activation-checkpointing", "on"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["activations_bytes"] > 0  # so the dry run has run
    assert plan["peak_bytes"] <= target * GIB


@pytest.mark.usefixtures("no_dry_run")
@pytest.mark.parametrize("start", ["--model base", "--model base/config.json --from-scratch"])
def test_lora_on_quantized_experts_resumes_bit_for_bit(start, finetune):
    save("qwen3_moe")
    options = f"{start} --method lora --quantize nf4 --target-layers experts --steps 4 --save-every 2".split()
    assert finetune(*options, "--out", "whole")[0] == 0
    with killed_after_step(3):
        finetune(*options)
    assert finetune(*options, "--resume")[0] == 0
    assert_same_run("whole", "run")
    assert sum(map(is_stack, quantized_layers(tinsmith.from_pretrained("run", device="cpu")))) == 4


@pytest.mark.usefixtures("no_dry_run")
@pytest.mark.parametrize(
    "way",
    [
        "--method lora --target-layers experts --quantize nf4",
        "--method lora --target-layers experts --parallel fsdp",
        "--parallel fsdp",
    ],
)
def test_two_processes_follow_one(way, command, chat_file):
    save("mixtral")
    options = f"--model base --data {chat_file} --device cpu --dtype fp32 --steps 3 --lr 1e-2 {way}".split()
    assert command(*options, "--parallel", "ddp", "--out", "alone")[0] == 0
    statuses, outputs = forks.as_torchrun(2, [*options, "--out", "run"])
    assert statuses == [0, 0], outputs
    assert losses() == pytest.approx(losses("alone"), rel=1e-3)


@pytest.mark.usefixtures("no_dry_run")
def test_generate_runs_experts_and_their_adapters_on_the_kernels(finetune, capsys, monkeypatch):
    finetune("--model", save("gpt_oss"), "--method", "lora", "--target-layers", "experts", "--steps", 2, "--lr", 1e-2)
    tokenizer, model = tiny_tokenizer(), peft.PeftModel.from_pretrained(mixture("gpt_oss"), "run/final")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=4)[0, -4:]
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # by which peft merges a copy
    with CPU.running("expert_matmul", "expert_glu"):
        assert main(["generate", "--model", "run", "--device", "cpu", "--max-new-tokens", "4", "--prompt", "?"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"


@pytest.mark.usefixtures("no_dry_run")
def test_a_run_from_before_experts_were_quantized_goes_on_without(command):
    """It was killed after step 3, and `losses.json` is of the unbroken run. Never write them anew."""
    shutil.copytree(OLDER_RUN, Path(), dirs_exist_ok=True)
    with killed_after_step(5):  # so that it also resumes from a checkpoint of its own
        command("--resume", "--out", "run")
    status, _, stderr = command("--resume", "--out", "run")
    assert status == 0
    assert "resuming after step 4" in stderr
    assert losses() == pytest.approx(read_json("losses.json"), rel=1e-4)
    quantized = read_json("run/final/tinsmith_adapter.json")["quantized"]
    assert len(quantized) == 4
    assert not any(map(is_stack, quantized))


@pytest.mark.usefixtures("no_dry_run")
def test_a_resumed_run_keeps_the_default_targets_that_it_began_with(finetune, monkeypatch):
    options = ["--model", publish("granitemoehybrid", "base"), "--method", "lora", "--steps", 2, "--save-every", 1]
    with monkeypatch.context() as earlier:
        earlier.setattr("tinsmith.models.adapters.targets._MIXER_INPUT", "absent")
        finetune(*options, "--out", "whole")
        with killed_after_step(2):
            finetune(*options)
    assert finetune(*options, "--resume")[0] == 0
    assert_same_run("whole", "run")
    assert all(".self_attn." in key for key in weights())


@pytest.mark.usefixtures("no_dry_run")
@pytest.mark.parametrize(
    ("name", "targets", "others"),
    [
        ("qwen3_moe", "gate_proj,up_proj", "down_proj"),
        ("deepseek_v3", "gate_proj,up_proj,down_proj", "experts"),
        ("nemotron_h", "all-linear,experts", "all-linear"),
    ],
)
def test_an_adapter_goes_on_under_the_names_that_made_it(name, targets, others, finetune):
    options = ["--method", "lora", "--rank", 2, "--steps", 1, "--keep-checkpoints", 0, "--target-layers"]
    assert finetune("--model", save(name), *options, targets)[0] == 0
    assert any(".experts." in key for key in weights())
    assert finetune("--model", "run", "--out", "further", *options, targets)[0] == 0
    assert weights("further").keys() == weights().keys()
    assert_refused(finetune("--model", "run", "--out", "other", *options, others), "with another --target-layers")


def test_a_model_that_was_saved_quantized_is_planned_so(capsys):
    tinsmith.from_pretrained(save("qwen3_moe"), quantize="nf4", device="cpu").save_pretrained("saved")

    def planned(options):
        assert main(["plan", "--json", "--method", "lora", "--seq-len", "16", "--device", "cpu", *options.split()]) == 0
        return json.loads(capsys.readouterr().out)["weights_bytes"]

    saved = {dtype: planned(f"--model saved --dtype {dtype}") for dtype in ("fp32", "bf16")}
    assert saved == {dtype: planned(f"--model base --quantize nf4 --dtype {dtype}") for dtype in saved}
    assert saved["fp32"] < planned("--model base --dtype fp32") / 2
