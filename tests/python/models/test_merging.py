"""`tinsmith.merge`, and peft's own merging on quantized layers."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import tinsmith
from tinsmith.errors import UsageError

from support.adapters import adapted, dequantized_twin, lokr, lora
from support.families import eager_model, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")


@torch.no_grad()
def logits(model):
    return model.eval()(tokens_of()).logits


def assert_close(found, expected):
    assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora()),
        ("llama", lora(use_dora=True, target_modules=["q_proj"], lora_bias=False)),
        ("llama", lora(lora_bias=True, modules_to_save=["norm"])),
        ("llama", lokr()),
        ("gpt2", lora(use_dora=True)),  # attn.c_proj is square, and the others oblong
    ],
    ids=["lora", "dora on some layers", "biases and a saved module", "lokr", "gpt2"],
)
def test_the_merged_model_is_the_adapter_on_the_dequantized_weights(family, config, tmp_path):
    plain = eager_model(family)
    expected = logits(adapted(dequantized_twin(plain, "nf4"), config))
    model = adapted(tinsmith.quantize(plain, "nf4"), config)
    merged = tinsmith.merge(model)
    assert not [each for each in merged.modules() if type(each).__module__.startswith(("tinsmith", "peft"))]
    merged.save_pretrained(tmp_path)
    for each in (merged, AutoModelForCausalLM.from_pretrained(tmp_path), model):
        assert_close(logits(each), expected)
    assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_into_one_of_two_tied_weights_leaves_the_other(target, tmp_path):
    plain = tinsmith.quantize(eager_model("qwen3"), "int8")
    before = plain.lm_head.weight.detach().clone()
    model = adapted(plain, lora(target_modules=[target]))
    tinsmith.merge(model).save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    other = reloaded.get_input_embeddings() if target == "lm_head" else reloaded.lm_head
    assert torch.equal(other.weight, before)
    assert_close(logits(reloaded), logits(model))


@settings(max_examples=12)
@given(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.sampled_from(["int8", "nf4"]))
def test_a_small_delta_survives_at_any_width(inputs, outputs, transposed, scheme):
    torch.manual_seed(0)
    layer = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)
    model = tinsmith.quantize(nn.Sequential(layer), scheme)
    base = model[0].dequantized(torch.float64)
    model = adapted(model, peft.LoraConfig(r=2, lora_alpha=0.002, target_modules=["0"]))
    first, last = (each.double() for each in model.parameters() if each.requires_grad)
    merged = tinsmith.merge(model, in_place=True)[0]
    assert type(merged) is (Conv1D if transposed else nn.Linear)
    weight = merged.weight.t() if transposed else merged.weight
    torch.testing.assert_close(weight.double(), base + 0.001 * last @ first, rtol=2**-22, atol=1e-10)


def test_a_change_far_below_bf16_s_spacing_survives_on_average():
    layer = nn.Linear(512, 512, dtype=torch.bfloat16)
    nn.init.ones_(layer.weight)
    model = peft.get_peft_model(nn.Sequential(layer), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.constant_(parameter, 2**-5)
    weight = tinsmith.merge(model)[0].weight
    assert set(weight.unique().tolist()) == {1, 1 + 2**-7}
    assert (weight.double() - 1).mean().item() == pytest.approx(2**-10, rel=0.03)  # six standard errors
    assert torch.equal(tinsmith.merge(model)[0].weight, weight)


def test_a_convolution_and_the_dtype_of_the_result():
    model = adapted(nn.Sequential(nn.Conv2d(4, 8, 3)), peft.LoKrConfig(r=2, target_modules=["0"]))
    x = torch.randn(1, 4, 5, 5)
    merged = tinsmith.merge(model)
    assert_close(merged(x), model(x))
    assert torch.equal(tinsmith.merge(model, dtype=torch.bfloat16)[0].weight, merged[0].weight.bfloat16())


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("targets", [["attn.c_proj"], "all-linear"], ids=["square", "oblong"])
def test_conv1d_that_is_quantized_under_its_adapter(targets, dora):
    config = lora(target_modules=targets, use_dora=dora)
    model = tinsmith.quantize(adapted(eager_model("gpt2"), config), "int8")
    twin = adapted(dequantized_twin(eager_model("gpt2"), "int8"), config)
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model))
    expected = logits(twin)
    assert_close(logits(model), expected)
    assert_close(logits(tinsmith.merge(model)), expected)
    assert_close(logits(model.merge_and_unload()), expected)


def test_a_model_that_peft_has_prepared_for_training():
    model = peft.prepare_model_for_kbit_training(tinsmith.quantize(eager_model("mistral").bfloat16(), "nf4"))
    model = adapted(model, lora(target_modules=["q_proj"]))
    assert_close(logits(tinsmith.merge(model)), logits(model))


@pytest.mark.parametrize("kind", [peft.LoraConfig, peft.VeraConfig])
def test_peft_s_wrapper_inside_a_module_with_no_weights_but_quantized_ones(kind):
    inner = tinsmith.quantize(nn.Sequential(nn.Linear(70, 9, bias=False)), "nf4")
    model, x = nn.Sequential(adapted(inner, kind(r=2, target_modules=["0"]))), torch.randn(5, 70)
    merged, expected = tinsmith.merge(model), model(x)
    assert [name for name, _ in merged.named_parameters()] == ["0.0.weight"]
    assert_close(merged(x), expected)
    assert_close(model[0].merge_and_unload()(x), expected)


def test_refusals():
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for model in (eager_model(), peft.get_peft_model(tinsmith.quantize(eager_model(), "int8"), prefix), "a path"):
        with pytest.raises(UsageError):
            tinsmith.merge(model)
