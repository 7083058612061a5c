"""Mixtures of experts in files: quantized as they load, trained by the command, resumed, and exported."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import tinsmith
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.layer_names import quantized_layers

from support.adapters import adapted, lora
from support.consumers import llama_cpp_logits, needs_llama_cpp, needs_mlx, relative_error
from support.mixtures import (
    MAMBA,
    MIXTURES,
    TOKENS,
    assert_near,
    experts_of,
    is_stack,
    logits_of,
    mixture,
    rounded_to,
    save,
)
from support.published import MULTIMODAL, lively, load_published, publish, read_json
from support.tiny_model import tiny_model, tiny_tokenizer

RECORD = "run/final/tinsmith_adapter.json"


def load(folder, **options):
    return tinsmith.from_pretrained(folder, device="cpu", **options)


def assert_same_logits(first, second):
    assert_near({"logits": logits_of(first)}, {"logits": logits_of(second)})


@pytest.mark.parametrize(("name", "stacked"), [*((name, False) for name in MIXTURES), ("qwen3_moe", True)])
def test_experts_are_quantized_as_they_are_read_one_at_a_time(name, stacked):
    save(name, stacked=stacked)
    expected, sizes = tinsmith.quantize(mixture(name), "nf4").state_dict(), []
    experts = experts_of(mixture(name))[0]
    one_expert = max(each[0].numel() for each in experts.parameters())

    def watched(method):
        def read(stored, key, *rows):
            tensor = method(stored, key, *rows)
            sizes.extend([tensor.numel()] if tensor.dim() == 3 and "conv" not in key else [])
            return tensor

        return mock.patch.object(StoredWeights, method.__name__, read)

    def unread(stored, key, real=StoredWeights.unread):
        """transformers, which would put all of a layer's experts together, must not read any."""
        is_experts = is_stack(key) or (key.split(".")[-3:-2] in (["0"], ["1"]) and ".experts." in key)
        return None if is_experts else real(stored, key)

    with (
        watched(StoredWeights.read),
        watched(StoredWeights.read_rows),
        mock.patch.object(StoredWeights, "unread", unread),
    ):
        model = load("base", quantize="nf4")
    assert max(sizes, default=0) <= one_expert
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_quantized_mixture_is_saved_loaded_and_exported(name, export):
    model = load(save(name), quantize="int8")
    model.save_pretrained("saved")
    tiny_tokenizer().save_pretrained("saved")
    assert Path("saved/model.safetensors").stat().st_size < 0.5 * Path("base/model.safetensors").stat().st_size
    assert logits_of(load("saved")).equal(logits_of(model))
    export("saved", "--out", "exported", "--dtype", "f32")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("exported"), model)
    tinsmith.merge(model).save_pretrained("merged")
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()


@pytest.mark.parametrize("name", ["gemma4_moe", "nemotron_h", "deepseek_v3"])
def test_default_lora_trains_and_leaves_the_experts_and_routers_alone(name, finetune):
    save(name)
    finetune("--method", "lora", "--quantize", "nf4")
    tensors = load_file("run/final/adapter_model.safetensors")
    assert all(each.any() for each in tensors.values())
    assert not [key for key in tensors if ".experts." in key or "router" in key or ".gate." in key]
    quantized = read_json(RECORD)["quantized"]
    assert sum(map(is_stack, quantized)) == 2 * len(experts_of(mixture(name)))
    in_peft = peft.PeftModel.from_pretrained(rounded_to("nf4", mixture(name), quantized), "run/final")
    assert_same_logits(load("run"), in_peft)


def test_default_lora_on_a_multimodal_mixture_leaves_the_tower_alone(finetune):
    text = mixture("gemma4_moe").config.to_dict()
    config = AutoConfig.for_model("gemma4", text_config=text, **MULTIMODAL["gemma4"])
    lively(AutoModelForImageTextToText.from_config(config)).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    finetune("--method", "lora", "--quantize", "nf4")
    assert all(
        "language_model" in key and "self_attn" in key for key in load_file("run/final/adapter_model.safetensors")
    )
    base = rounded_to("nf4", load_published("base"), read_json(RECORD)["quantized"])
    assert_same_logits(load("run"), peft.PeftModel.from_pretrained(base, "run/final"))


def test_default_lora_trains_a_mamba_hybrid_without_experts(finetune):
    tiny_model("nemotron_h", **MAMBA, num_hidden_layers=2, layers_block_type=["mamba", "mlp"]).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    finetune("--method", "lora")
    tensors = load_file("run/final/adapter_model.safetensors")
    assert {key.split(".")[-3] for key, each in tensors.items() if each.any()} == {"in_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("name", "targets", "scheme"),
    [
        ("qwen3_moe", "q_proj,gate_proj,up_proj,down_proj", "nf4"),
        ("qwen3_5_moe", "experts", "none"),
        ("gpt_oss", "experts,v_proj", "int8"),
        ("mixtral", "down_proj", "none"),
        ("gemma4_moe", "experts.down_proj", "nf4"),
        ("nemotron_h", "experts", "nf4"),
        ("gpt_oss", "router,experts,q_proj", "nf4"),
    ],
)
def test_lora_on_experts_loads_in_peft_and_is_exported(name, targets, scheme, finetune, export):
    save(name)
    finetune("--method", "lora", "--rank", 2, "--quantize", scheme, "--target-layers", targets)
    tensors = load_file("run/final/adapter_model.safetensors")
    assert all(each.any() for each in tensors.values())
    assert {".experts." in key for key in tensors} == {True, "q_proj" not in targets and "v_proj" not in targets}
    trained, base = load("run"), rounded_to(scheme, mixture(name), read_json(RECORD)["quantized"])
    assert relative_error(logits_of(trained), logits_of(base)) > 0.01
    export("run", "--out", "adapter", "--format", "peft")
    assert read_json("adapter/tinsmith_adapter.json")["quantized"] == read_json(RECORD)["quantized"]
    assert_same_logits(peft.PeftModel.from_pretrained(base, "adapter"), trained)
    export("run", "--out", "merged", "--quantize", scheme)
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), trained)


@needs_mlx
def test_mlx_lm_runs_the_exported_experts(finetune, export):
    import mlx.core
    import mlx_lm

    publish("qwen3_5_moe", "base")  # multimodal, with its experts stacked
    finetune("--method", "lora", "--rank", 2, "--target-layers", "experts")
    export("run", "--out", "exported", "--format", "mlx")
    logits = mlx_lm.load("exported")[0](mlx.core.array(TOKENS.numpy()))
    assert relative_error(torch.from_numpy(np.array(logits)), logits_of(load("run"))) < 1e-4


@needs_llama_cpp
def test_llama_cpp_runs_the_exported_experts(finetune, export):
    publish("qwen3_moe", "base")
    finetune("--method", "lora", "--rank", 2, "--quantize", "nf4", "--target-layers", "experts")
    export("run", "--out", "model.gguf", "--format", "gguf", "--quantize", "nf4")
    expected = load("run")(**tiny_tokenizer()("tin kettles", return_tensors="pt")).logits[0, -1].detach()
    assert relative_error(llama_cpp_logits("model.gguf", "tin kettles"), expected) < 0.01


@pytest.mark.parametrize("options", ["--dora", "--lora-dropout 0.1", "--method lokr"])
def test_other_adapters_on_experts_are_refused(options, finetune):
    save("mixtral")
    errors = finetune("--method", "lora", "--target-layers", "experts", *options.split(), status=2)
    assert "only plain LoRA for experts" in errors


def test_a_block_of_layers_is_refused_with_the_names_that_would_do(finetune):
    save("mixtral")
    errors = finetune("--method", "lora", "--target-layers", "mlp", status=2)
    assert "'mlp' is a MixtralSparseMoeBlock, which takes no adapter; --target-layers takes experts," in errors


@pytest.mark.parametrize(
    ("name", "targets"),
    [("mixtral", ["w1", "w2", "w3", "gate"]), ("deepseek_v3", ["gate_proj", "up_proj", "down_proj"])],
)
def test_an_adapter_with_layers_for_each_expert_loads_and_is_exported(name, targets, export):
    """As peft wrote them under transformers 4."""
    weights, factors, generator = load_file(f"{save(name)}/model.safetensors"), {}, torch.Generator().manual_seed(0)
    for key in [key for key in weights if key.split(".")[-2] in targets]:
        lora_b, lora_a = (0.1 * torch.randn(size, 2, generator=generator) for size in weights[key].shape)
        layer = f"base_model.model.{key.removesuffix('.weight')}"
        factors |= {f"{layer}.lora_A.weight": lora_a.t().contiguous(), f"{layer}.lora_B.weight": lora_b}
        weights[key] = weights[key] + 3 * lora_b @ lora_a.t()
    lora(r=2, lora_alpha=6, target_modules=targets, base_model_name_or_path="base").save_pretrained("adapter")
    save_file(factors, "adapter/adapter_model.safetensors")
    save_file(weights, f"{shutil.copytree('base', 'expected')}/model.safetensors", {"format": "pt"})
    assert_same_logits(load("adapter"), load_published("expected"))
    export("adapter", "--out", "merged")
    assert_near(load_file("merged/model.safetensors"), weights)


@pytest.mark.parametrize("record", [{"format": 1}, {"format": 2, "quantized": None}])
def test_an_older_record_means_every_linear_layer_and_no_expert(record, finetune, export):
    save("gemma4_moe")
    finetune("--method", "lora", "--target-layers", "q_proj")
    Path(RECORD).write_text(json.dumps(record | {"quantize": "nf4", "dtype": "float32"}))
    layers = mixture("gemma4_moe").model.named_modules(prefix="model")
    linear = [f"{name}.weight" for name, layer in layers if isinstance(layer, torch.nn.Linear)]
    assert list(quantized_layers(load("run"))) == linear
    assert any("router" in name for name in linear)
    export("run", "--out", "merged", "--quantize", "nf4")
    expected = peft.PeftModel.from_pretrained(rounded_to("nf4", mixture("gemma4_moe"), linear), "run/final")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), expected)


@needs_mlx
@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3_moe", "stacked"), ("qwen3_moe", "nf4"), ("nemotron_h", "nf4"), ("qwen3_5_moe", "apart")],
)
def test_mlx_lm_gets_the_experts_in_the_form_that_it_reads(family, form, export):
    import mlx.core
    import mlx_lm

    original = publish(family, "original")
    if form == "nf4":
        load(original, quantize=form).save_pretrained("base")
    else:
        base = load_published(original)
        base._weight_conversions = None  # or it would be saved as it was loaded
        base.save_pretrained("base", save_original_format=form == "apart")
    assert load_file("base/model.safetensors").keys() != load_file(original / "model.safetensors").keys()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(original / name, "base")
    model = adapted(load("base"), lora(target_modules=["o_proj"])).eval()
    model.save_pretrained("adapter")
    export("adapter", "--out", "exported", "--format", "mlx")
    logits = mlx_lm.load("exported")[0](mlx.core.array(TOKENS.numpy()))
    assert relative_error(torch.from_numpy(np.array(logits)), logits_of(model)) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_s_all_linear_is_merged_into_the_routers_too(export):
    model = adapted(AutoModelForCausalLM.from_pretrained(save("qwen3_moe")), lora(target_modules="all-linear"))
    model.save_pretrained("adapter")
    assert any(".gate.lora_B" in key for key in load_file("adapter/adapter_model.safetensors"))
    export("adapter", "--out", "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), model)
