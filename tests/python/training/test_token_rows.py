"""An adapter on a base that never learned its chat tokens trains their rows too, so that answers stop."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.models.adapters.injection import AdapterOptions, add_adapter
from tinsmith.models.adapters.token_rows import row_layers, train_rows, untrained_tokens
from tinsmith.models.patching.loss import fused_head
from tinsmith.models.scoring import Scorer, Tokens

from support.runners import DEVICES
from support.runs import assert_same_run, killed_after_step, write_chats
from support.tiny_model import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_dry_run")
CHAT_TOKENS, TWINS = [2, 3], [2, 3, *range(200, 230)]
TOKENS = torch.tensor([[0, 2, 90, 91, 3, 17, 2, 95, 96, 3]])


def base_model(model_type="llama", **options):
    """As in real ones, the chat tokens are among many that are all but equal."""
    model = tiny_model(model_type, **options)
    with torch.no_grad():
        for weight in {model.get_input_embeddings().weight, model.lm_head.weight}:
            weight[TWINS] = weight[2] + weight[TWINS] / 100
    return model


def save_base(**options):
    base_model(**options).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")


def test_a_row_is_untrained_if_it_has_a_twin_or_is_zero():
    model = base_model()
    model.get_input_embeddings().weight.data[1] = 0
    assert untrained_tokens(model, [0, 1, 2, 3]) == [1, 2, 3]
    assert untrained_tokens(tiny_model(), [0, 1, 2, 3]) == []


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("llama", True), ("gemma2", True)])
def test_the_fused_loss_and_its_gradients_are_pefts_in_float64(model_type, tied):
    model = base_model(model_type, tie_word_embeddings=tied, initializer_range=0.3, attn_logit_softcapping=None)
    add_adapter(model, AdapterOptions("lora"), 0)
    train_rows(model, CHAT_TOKENS)
    for layer in row_layers(model).values():
        layer.trainable_tokens_delta["default"].data.mul_(torch.linspace(-2, 2, 64))
    reference, targets = copy.deepcopy(model).double(), TOKENS[0].roll(-1).where(torch.arange(10) > 1, -100)
    expected = functional.cross_entropy(reference(TOKENS).logits[0], targets, reduction="sum")
    tinsmith.patch(model)
    assert fused_head(model)
    for layer in row_layers(model).values():
        layer.get_merged_weights = None  # which would copy the matrix
    with mps_audit() as audit:
        loss = Scorer(model).cross_entropy(Tokens(TOKENS, None, torch.arange(10), targets))
        loss.backward()
    expected.backward()
    assert not audit.findings
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    own, right = (
        {n: p.grad.float() for n, p in each.named_parameters() if p.requires_grad} for each in (model, reference)
    )
    assert sum("token" in name and "lora" not in name for name in own) == (1 if tied else 2)
    for name in right:
        assert (own[name] - right[name]).norm() <= 1e-4 * right[name].norm(), name


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", ["lora", "lokr"])
def test_peft_loads_the_rows_and_export_merges_them(finetune, method, tied):
    save_base(tie_word_embeddings=tied)
    options = ("--model", "base", "--method", method, "--lr", 1e-2, "--steps", 3, "--dtype", "fp32")
    status, _, stderr = finetune(*options)
    assert status == 0
    assert "so their rows train too: <|end|>, <|start|>" in stderr
    assert finetune(*options, "--model", "run", "--out", "more", "--steps", 1, "--lr", 1e-9)[0] == 0
    assert main(["export", "run", "--out", "merged", "--device", "cpu"]) == 0
    load = AutoModelForCausalLM.from_pretrained
    merged, base = load("merged"), load("base")
    changed = (merged.lm_head.weight != base.lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == CHAT_TOKENS
    expected = merged(TOKENS).logits
    for model in (
        PeftModel.from_pretrained(load("base"), "run/final"),
        tinsmith.from_pretrained("more/final", device="cpu"),
    ):
        torch.testing.assert_close(model(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_answers_stop(finetune, capsys, device):
    save_base(tie_word_embeddings=True)
    assert (
        finetune(
            "--model", "base", "--method", "lora", "--lr", 1e-2, "--steps", 150, "--eval-every", 0, "--device", device
        )[0]
        == 0
    )
    assert main(["generate", "--model", "run", "--prompt", "???", "--json", "--max-new-tokens", "9"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["text"], answer["ending"]) == ("tin", "stop_token")


def test_such_a_run_resumes(finetune):
    save_base()
    options = (
        "--model",
        "base",
        "--data",
        write_chats("chats.jsonl"),
        "--method",
        "lora",
        "--steps",
        4,
        "--save-every",
        2,
    )
    finetune(*options, "--out", "whole")
    with killed_after_step(3):
        finetune(*options)
    assert finetune(*options, "--resume")[0] == 0
    assert_same_run("run", "whole")


def test_a_run_that_began_without_the_rows_goes_on_without_them(finetune, monkeypatch):
    save_base()
    options = ("--model", "base", "--method", "lora", "--steps", 4, "--save-every", 2)
    with monkeypatch.context() as patched, killed_after_step(3):
        patched.setattr("tinsmith.language.task.untrained_tokens", lambda *given: [])
        finetune(*options)
    assert finetune(*options, "--resume")[0] == 0
    assert not any("token" in name for name in load_file(Path("run/final/adapter_model.safetensors")))
