"""Multimodal models on text: their towers are read only to be copied."""

import json
from pathlib import Path

import peft
import pytest
import torch

import tinsmith
from tinsmith.cli import main
from tinsmith.models.files.stored_tensor import TensorFile
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import open_model
from tinsmith.models.wrappers import names_a_tower

from support.adapters import adapted, lora
from support.consumers import llama_cpp_logits, needs_llama_cpp, relative_error
from support.families import tokens_of
from support.published import MULTIMODAL, change_json, load_published, publish
from support.tiny_model import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CPU = torch.device("cpu")


@torch.no_grad()
def logits(model):
    return model.eval()(tokens_of()).logits.float()


def output(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--device", "cpu"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("family", MULTIMODAL)
def test_it_loads_plans_and_generates_without_its_towers(family, monkeypatch, capsys):
    whole = load_published(publish(family, "base"))
    stored, offsets, fill = StoredWeights(["base/model.safetensors"]), set(), TensorFile.fill
    towers = {stored.unread(key).offset for key in stored.shapes if "vis" in key or "audio" in key or "modal" in key}
    monkeypatch.setattr(TensorFile, "fill", lambda file, tensor, at: offsets.add(at) or fill(file, tensor, at))
    model = load_weights(open_model("base"), torch.float32, CPU)
    assert towers
    assert offsets
    assert not towers & offsets
    assert not names_a_tower(model.state_dict())
    assert relative_error(logits(model), logits(whole)) < 1e-6

    plan = json.loads(output(capsys, "plan", "--model", "base", "--json", "--dtype", "fp32", "--seq-len", "16"))
    assert plan["weights_bytes"] < sum(each.nbytes for each in whole.parameters())
    assert output(capsys, "generate", "--model", "base", "--prompt", "?", "--max-new-tokens", "2")


@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified", "mistral3", "qwen3_vl"])
def test_a_default_adapter_fits_the_whole_model_too(family, finetune, export):
    before = logits(load_published(publish(family, "base")))
    finetune("--method", "lora")
    assert not names_a_tower(StoredWeights(["run/final/adapter_model.safetensors"]).shapes)
    in_peft = peft.PeftModel.from_pretrained(load_published("base"), "run/final")
    assert not names_a_tower(name for name in in_peft.state_dict() if "lora_" in name)
    assert relative_error(before, expected := logits(in_peft)) > 0.05
    loaded = tinsmith.from_pretrained("run", device="cpu")
    assert names_a_tower(loaded.state_dict())
    export("run", "--out", "merged")
    for model in (loaded, load_published("merged")):
        assert relative_error(logits(model), expected) < 1e-4


@needs_llama_cpp
def test_a_mistral_3_that_does_not_mention_ties_keeps_its_head(export):
    whole = load_published(publish("mistral3", "base"))
    change_json("base/config.json", tie_word_embeddings=None)
    export("base", "--out", "model.gguf")
    expected = whole(**tiny_tokenizer()("tin", return_tensors="pt")).logits[0, -1].detach()
    assert relative_error(llama_cpp_logits("model.gguf", "tin"), expected) < 0.01


def test_an_adapter_that_changes_a_tower_keeps_it(export):
    model = adapted(load_published(publish("mistral3", "base")), lora(target_modules=["q_proj"]))
    model.save_pretrained("adapter", save_embedding_layers=False)
    export("adapter", "--out", "merged")
    torch.testing.assert_close(load_published("merged").state_dict(), model.merge_and_unload().state_dict())


def test_a_run_that_began_with_its_towers_in_memory_resumes_with_them(finetune, monkeypatch):
    publish("gemma3", "base")
    options = ("--method", "lora", "--keep-checkpoints", 1)
    with monkeypatch.context() as before:
        before.setattr("tinsmith.models.opening._adapts_towers", lambda adapter: True)
        finetune(*options)
    assert names_a_tower(StoredWeights(["run/final/adapter_model.safetensors"]).shapes)
    finetune(*options, "--out", "new")
    for out in ("run", "new"):
        said = finetune(*options, "--out", out, "--resume", "--steps", 3, "--allow-changes")
        assert "resuming after step 2" in said
        assert "is not what the run began with" not in said


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h"])
def test_a_config_with_an_infinity_plans(family, capsys):
    assert "Infinity" in Path(publish(family, "base"), "config.json").read_text()
    assert json.loads(output(capsys, "plan", "--model", "base", "--json", "--seq-len", "16"))["fits"]
