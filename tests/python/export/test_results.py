"""A result is its base with only the trained tensors changed."""

import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tinsmith

from support.adapters import adapted, lora
from support.consumers import relative_error
from support.families import tokens_of
from support.published import MULTIMODAL, TINY_MODELS, change_json, load_published, publish, read_json
from support.runs import after_step
from support.tiny_model import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
# Sampling settings without do_sample, which transformers loads and refuses to save.
GENERATION = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05, "pad_token_id": 1}
TOWERS = ("visual.", "vision_tower.", "multi_modal_projector.", "embed_vision.", "vision_embedder.", "embed_audio.")
OUTPUTS = {"gpt2": "h.1.attn.c_attn", "lfm2": "layers.1.self_attn.out_proj", "nemotron_h": "layers.2.mixer.o_proj"}
ATTENTION = ("q_proj", "o_proj")


def tensors_of(folder):
    return {key: each for path in Path(folder).glob("model*.safetensors") for key, each in load_file(path).items()}


def small_files(folder):
    paths = [path for path in Path(folder).iterdir() if "safetensors" not in path.name]
    files = {path.name: read_json(path) if path.suffix == ".json" else path.read_bytes() for path in paths}
    del files["generation_config.json"]["transformers_version"]
    return files


def changed_keys(result, base="base"):
    """All else about the two folders must be the same."""
    assert small_files(result) == small_files(base)
    new, old = tensors_of(result), tensors_of(base)
    assert {key: (each.dtype, each.shape) for key, each in new.items()} == {
        key: (each.dtype, each.shape) for key, each in old.items()
    }
    return {key for key in old if not torch.equal(new[key], old[key])}


@torch.no_grad()
def logits(model):
    return model.eval()(tokens_of()).logits.float()


def with_older_config(folder):
    """As transformers 4 wrote it, with a key that transformers does not know."""
    rope = dict(read_json(folder / "config.json").get("rope_parameters") or {})
    if "rope_theta" in rope and "partial_rotary_factor" not in rope:
        theta, scaling = rope.pop("rope_theta"), rope if rope["rope_type"] != "default" else None
        change_json(folder / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    change_json(folder / "config.json", dtype=None, torch_dtype=read_json(folder / "config.json")["dtype"], kettle=[1])
    change_json(folder / "generation_config.json", **GENERATION)
    (folder / "LICENSE").write_text("Free to use.")


@pytest.mark.parametrize("family", [name for name in TINY_MODELS if name not in ("llama", "mistral", "ministral")])
def test_a_result_is_its_base_with_only_the_trained_tensors_changed(family, finetune, export):
    with_older_config(publish(family, "base", dtype=torch.bfloat16))
    before = logits(load_published("base", dtype=torch.float32))
    finetune("--steps", 1)
    keys = tensors_of("base").keys()
    changed = changed_keys("run/final")
    assert not any(tower in key for key in changed for tower in TOWERS)
    assert changed >= {key for key in keys if key.endswith(("o_proj.weight", "c_proj.weight")) and "vision" not in key}
    assert any(tower in key for key in keys for tower in TOWERS) == (family in MULTIMODAL)
    export("run", "--out", "full")
    assert changed_keys("full", "run/final") == set()
    assert relative_error(logits(load_published("full", dtype=torch.float32)), before) > 0.05

    layer = OUTPUTS.get(family, "layers.1.self_attn.o_proj")
    finetune("--method", "lora", "--quantize", "nf4", "--target-layers", layer, "--lr", 0.2, "--out", "qlora")
    export("qlora", "--out", "merged")
    assert changed_keys("merged") == {key for key in keys if key.endswith(f"{layer}.weight")} != set()
    expected = peft.PeftModel.from_pretrained(load_published("base", dtype=torch.float32), "qlora/final")
    gain = relative_error(before, logits(expected))
    assert relative_error(logits(load_published("merged", dtype=torch.float32)), logits(expected)) < gain / 4


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_moe", "gemma3"])
def test_a_full_run_s_files_hold_the_weights_that_were_trained(family, finetune):
    """Its last checkpoint has them under the names that they have in memory."""
    publish(family, "base")
    finetune("--keep-checkpoints", 1)
    (path,) = Path("run/checkpoints").glob("*/*.safetensors")
    saved = dict(AutoModelForCausalLM.from_pretrained("run/final").named_parameters())
    trained = {key.removeprefix("weight/"): each for key, each in load_file(path).items() if key.startswith("weight/")}
    saved = {name: each for name, each in saved.items() if not any(tower in name for tower in TOWERS)}
    assert saved.keys() == trained.keys()
    assert [name for name in saved if not torch.equal(saved[name], trained[name])] == []


def test_narrowing_to_the_base_s_dtype_keeps_small_updates(finetune):
    """Two steps of 1e-5 are far below the spacing of bf16, so rounding to nearest would keep nearly none."""
    publish("llama", "base", dtype=torch.bfloat16)
    finetune("--lr", 1e-5, "--keep-checkpoints", 1)
    (path,) = Path("run/checkpoints").glob("*/*.safetensors")
    base, final, exact = tensors_of("base"), tensors_of("run/final"), load_file(path)
    wanted = torch.cat([(exact[f"weight/{key}"] - base[key]).flatten() for key in base])
    found = torch.cat([(final[key].float() - base[key]).flatten() for key in base])
    assert float(found @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.2)


def test_a_tower_is_untouched_by_a_narrower_dtype_and_by_quantization(finetune, export):
    change_json(publish("gemma3", "base") / "generation_config.json", pad_token_id=1)
    finetune("--method", "lora", "--dora", "--quantize", "nf4", "--dtype", "bf16", "--out", "qlora")
    export("qlora", "--out", "as_trained", "--quantize", "nf4")
    finetune("--model", "qlora", "--dtype", "bf16", "--out", "full")
    finetune("--dtype", "bf16")
    for result in ("as_trained", "run/final", "full/final"):
        changed = changed_keys(result)
        assert changed
        assert not any(tower in key for key in changed for tower in TOWERS), result


def test_quantize_chooses_the_weights_under_the_adapter(finetune, export):
    publish("llama", "base")
    finetune("--method", "lora", "--quantize", "nf4", "--target-layers", "q_proj")
    original = logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/final"))
    trained = logits(tinsmith.from_pretrained("run", device="cpu"))
    assert relative_error(original, trained) > 0.05
    for scheme, expected in (("none", original), ("nf4", trained)):
        export("run", "--out", scheme, "--quantize", scheme)
        assert relative_error(logits(load_published(scheme)), expected) < 1e-5
    assert "is a whole model" in export("base", "--out", "small", "--quantize", "nf4", status=2)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_what_transformers_keeps_in_fp32_stays_so(stored, export):
    path, key = publish("glm4_moe", "base", dtype=stored) / "model.safetensors", "e_score_correction_bias"
    biases = torch.tensor([9.0, 9.01, 9.02, 9.03])
    save_file({name: biases if key in name else each for name, each in load_file(path).items()}, path)
    export("base", "--out", "narrow", "--dtype", "bf16")
    model = load_published("narrow")
    assert model.lm_head.weight.dtype == tensors_of("narrow")["lm_head.weight"].dtype == torch.bfloat16
    assert torch.equal(getattr(model.model.layers[1].mlp.gate, key), biases)


def test_code_that_is_not_there_is_not_named(finetune, export):
    base, code = publish("gemma3", "base"), {"AutoModelForCausalLM": "kettle.Kettle"}
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        change_json(base / name, auto_map=code)
    finetune()
    export("base", "--out", "exported")
    for result in ("run/final", "exported"):
        assert not any("kettle" in path.read_text() for path in Path(result).glob("*.json"))


def test_an_adapter_s_run_keeps_the_generation_settings(finetune):
    change_json(publish("llama", "base") / "generation_config.json", **GENERATION)
    finetune("--method", "lora")
    assert GenerationConfig.from_pretrained("run/final").to_dict().items() >= GENERATION.items()


def test_a_changed_tokenizer_and_new_stop_tokens_are_the_result_s(finetune, export):
    save_tiny_model("base")
    finetune("--method", "lora")
    tokenizer = tiny_tokenizer(chat_template="{{ messages[0].content }}")
    tokenizer.save_pretrained("run/final")
    export("run", "--out", "merged")
    assert AutoTokenizer.from_pretrained("merged").chat_template == tokenizer.chat_template
    assert 3 in read_json("merged/generation_config.json")["eos_token_id"]


def test_a_run_ends_although_its_base_has_gone(finetune):
    publish("qwen3_5", "base")
    tower = {key: each for key, each in tensors_of("base").items() if "visual" in key}
    with after_step(1, lambda: shutil.rmtree("base")):
        finetune()
    assert all(torch.equal(tensors_of("run/final")[key], each) for key, each in tower.items())
    assert AutoTokenizer.from_pretrained("run/final").chat_template == tiny_tokenizer().chat_template
    assert Path("run/final/preprocessor_config.json").is_file()


def test_weights_have_the_umask_s_mode(finetune, export):
    publish("llama", "base")
    before = os.umask(0o027)
    try:
        finetune()
        export("run", "--out", "merged")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(Path(each, "model.safetensors").stat().st_mode) for each in ("run/final", "merged")} == {0o640}


@pytest.mark.parametrize("method", ["lora", "lokr"])
def test_an_adapter_works_in_the_class_that_config_json_names(method, finetune, export):
    publish("qwen3_5", "base")
    finetune("--method", method)
    expected = logits(tinsmith.from_pretrained("run", device="cpu"))
    assert relative_error(logits(load_published("base")), expected) > 0.05
    export("run", "--out", "published", "--format", "peft")
    for load, adapter in itertools.product(
        (load_published, AutoModelForCausalLM.from_pretrained), ("run/final", "published")
    ):
        assert relative_error(logits(peft.PeftModel.from_pretrained(load("base"), adapter)), expected) < 1e-5


@pytest.mark.parametrize("trained_in", [load_published, AutoModelForCausalLM.from_pretrained])
def test_an_adapter_of_either_class_loads_and_exports(trained_in, export):
    model = adapted(trained_in(str(publish("qwen3_5", "base"))), lora(target_modules=list(ATTENTION)))
    model.save_pretrained("adapter")
    export("adapter", "--out", "merged")
    for found in (tinsmith.from_pretrained("adapter", device="cpu"), load_published("merged")):
        assert relative_error(logits(found), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("qwen3", {"trainable_token_indices": [260, 261]}),
    ],
)
def test_an_adapter_with_added_tokens(family, options, export, finetune):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(publish(family, "base")), tiny_tokenizer()
    tokenizer.add_tokens(["<tin>", "<zinc>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = adapted(model, lora(**options)).eval()
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    tokens = tokenizer("a<tin>b<zinc>", return_tensors="pt").input_ids
    export("adapter", "--out", "merged")
    merged = load_published("merged")
    for found in (tinsmith.from_pretrained("adapter", device="cpu"), merged):
        assert relative_error(found(tokens).logits.detach(), model(tokens).logits.detach()) < 1e-5
    assert merged.config.tie_word_embeddings == (family == "qwen3")
    assert AutoTokenizer.from_pretrained("merged")("a<tin>b<zinc>").input_ids == tokens[0].tolist()
    for method in ("full", "lora"):
        finetune("--model", "adapter", "--method", method, "--out", method)
        assert tinsmith.from_pretrained(method, device="cpu")(tokens).logits.shape[-1] == len(tokenizer)


def test_lora_on_an_embedding_that_is_scaled(export):
    model = adapted(load_published(str(publish("gemma4", "base"))), lora(target_modules=["embed_tokens"]))
    model.save_pretrained("adapter", save_embedding_layers=False)
    export("adapter", "--out", "merged")
    assert relative_error(logits(load_published("base")), logits(model)) > 0.05
    assert relative_error(logits(load_published("merged")), logits(model)) < 1e-5


def test_an_adapter_that_lacks_a_resized_weight_is_refused(export):
    model = AutoModelForCausalLM.from_pretrained(publish("llama", "base"))
    model.resize_token_embeddings(262, mean_resizing=False)
    adapted(model, lora(modules_to_save=["embed_tokens"])).save_pretrained("adapter", save_embedding_layers=False)
    assert "does not hold the resized lm_head.weight" in export("adapter", "--out", "merged", status=2)


def test_a_model_from_scratch_has_the_rope_keys_that_other_programs_read(finetune):
    Path("tiny.json").write_text(json.dumps({"num_hidden_layers": 1, "rope_theta": 500.0}))
    Path("text.txt").write_text("tin " * 20)
    finetune("--from-scratch", "--model", "tiny.json", "--data", "text.txt", "--seq-len", 16)
    assert read_json("run/final/config.json")["rope_theta"] == 500
    assert load_published("run/final").config.rope_parameters["rope_theta"] == 500


@pytest.mark.parametrize("out", ["merged", "tin.gguf"])
def test_a_model_without_sight_is_exported_whatever_became_of_its_runs_settings(out, finetune, export):
    publish("llama", "base")
    finetune()
    Path("run/settings.toml").write_text("lr = = 1")
    export("run", "--out", out)
    assert Path(out).exists()
