"""What every objective must do, and the log-probabilities that they are built on."""

import copy
import json
from pathlib import Path

import pytest
import torch

import tinsmith
from tinsmith import objectives
from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.models.adapters.injection import AdapterOptions, add_adapter
from tinsmith.models.adapters.token_rows import train_rows
from tinsmith.models.scoring import Scorer, Tokens

from support.preferences import write_for
from support.runs import assert_same_run, killed_after_step, weights
from support.tiny_model import tiny_model

each_objective = pytest.mark.parametrize("name", objectives.NAMES)
INPUT_IDS = torch.arange(24).view(2, 12)
TOKENS = Tokens(INPUT_IDS, None, torch.tensor([3, 4, 20, 23, 0]), torch.tensor([7, 2, 200, 3, -100]))


def with_adapter(*, rows=False, **options):
    add_adapter(model := tiny_model(), AdapterOptions("lora", **options), 0)
    if rows:
        train_rows(model, [2, 3])
    return model


MODELS = {
    "fused": tiny_model,
    "tied and capped": lambda: tiny_model("gemma2", final_logit_softcapping=0.5, attn_logit_softcapping=None),
    "scaled": lambda: tiny_model("cohere"),
    "not fused": lambda: tiny_model("modernbert-decoder", pad_token_id=2),
    "adapted head": lambda: with_adapter(target_layers=("lm_head",)),
    "trained rows": lambda: with_adapter(rows=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_log_probabilities_and_their_gradients_are_the_eager_models_in_float64(kind):
    model, scales = MODELS[kind](), torch.tensor([1.0, -2.0, 0.5, 3.0, 9.0])
    reference = copy.deepcopy(model).double()
    everywhere = reference(INPUT_IDS).logits.flatten(0, 1).log_softmax(-1)
    expected = everywhere[TOKENS.indices, TOKENS.labels.clamp(min=0)] * (TOKENS.labels >= 0)
    tinsmith.patch(model)
    found = Scorer(model).log_probs(TOKENS)
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-5)
    for each in (found, expected):
        (each * scales).sum().backward()
    for own, right in zip(model.parameters(), reference.parameters(), strict=True):
        if right.grad is not None:
            assert (own.grad - right.grad).norm() <= 1e-4 * right.grad.norm()


@each_objective
def test_an_objective_learns_passes_the_audit_and_resumes_exactly(finetune, name):
    options = ("--objective", name, "--steps", 4, "--lr", 1e-3, "--save-every", 2, "--eval-every", 0)
    options += ("--data", write_for(name), "--held-out", 3) if name in objectives.PREFERENCE_RATES else ()
    with mps_audit() as audit:
        assert finetune(*options, "--out", "unbroken")[0] == 0
    assert not audit.findings
    summary = json.loads(Path("unbroken/summary.json").read_text())
    assert summary["held_out_loss_after"] < summary["held_out_loss_before"]
    with killed_after_step(3):
        finetune(*options)
    assert finetune(*options, "--resume")[0] == 0
    assert_same_run("run", "unbroken")


@each_objective
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_the_plan_runs_the_objective(name, model_type, monkeypatch, capsys):
    kind, devices = type(objectives.load(name)), []
    real = kind.summed_loss
    monkeypatch.setattr(kind, "summed_loss", lambda *given: devices.append(given[2].labels.device.type) or real(*given))
    tiny_model(model_type, is_decoder=True).config.save_pretrained("model")
    assert main(["plan", "--model", "model", "--objective", name, "--device", "cpu", "--json"]) == 0
    assert set(devices) == {"meta"}
    assert json.loads(capsys.readouterr().out)["activations_bytes"] > 0


def test_auto_is_sft_and_a_run_may_be_resumed_under_either_name(finetune):
    finetune("--steps", 2, "--objective", "sft", "--out", "named")
    with killed_after_step(2):
        finetune("--steps", 2, "--save-every", 1)
    assert finetune("--resume", "--objective", "sft")[0] == 0
    torch.testing.assert_close(weights(), weights("named"), rtol=0, atol=0)
