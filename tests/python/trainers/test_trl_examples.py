"""The examples of GRPO and of distillation train an adapter on a quantized model, and pass the MPS audit."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tinsmith.audit import mps_audit
from tinsmith.runs.adapters import quantization_scheme

from support.families import counting_ops
from support.tiny_model import save_tiny_model

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["grpo", "distillation"])
def test_an_example_trains_and_passes_the_audit(name, tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("What is bronze?\n\nWhat is brass?\nTin?\nLead?\n")
    options = [prompts, "--model", save_tiny_model(tmp_path / "model"), "--out", tmp_path / "run", "--cpu"]
    options += ["--teacher", save_tiny_model(tmp_path / "teacher", seed=1)] if name == "distillation" else []
    monkeypatch.setattr(sys, "argv", [name, *map(str, options), "--steps", "2", "--length", "16"])
    monkeypatch.syspath_prepend(EXAMPLES)
    with torch.random.fork_rng(), counting_ops() as calls, mps_audit() as audit:
        model = runpy.run_path(str(EXAMPLES / f"{name}_with_trl.py"), run_name="__main__")["model"]
    assert not audit.findings, audit
    assert calls.keys() >= {"attention", "rope", "rms_norm"}
    assert quantization_scheme(model) == "nf4"
    saved = load_file(tmp_path / "run/final/adapter_model.safetensors")
    assert all(each.isfinite().all() and each.any() for key, each in saved.items() if "lora_B" in key)
