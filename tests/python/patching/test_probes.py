"""What a probe finds to be the same maths is fused. All else is left alone, and reported."""

import copy
import functools

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import AttentionInterface, AutoConfig, AutoModel, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.models.patching.packing import keeps_samples_apart

from support.families import (
    assert_same,
    counting_ops,
    eager_model,
    loss_and_gradients,
    padded_batch,
    patched_copy,
    stir,
    tokens_of,
)


def patch_and_compare(model):
    """The kinds that were left, with the reasons, and the ops that ran."""
    expected = loss_and_gradients(model, padded_batch("left"))
    report = tinsmith.patch(model)
    with counting_ops() as calls:
        assert_same(loss_and_gradients(model, padded_batch("left")), expected)
    assert all(part.reason in str(report) for part in report.left)
    return {part.kind: part.reason for part in report.left}, calls


@pytest.mark.parametrize(
    ("model_type", "changes", "norms", "mlps"),
    [
        ("cohere", {"logit_scale": 0.25}, 0, 2),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.5}, 5, 2),
        ("glm", {}, 5, 2),
        ("olmo2", {}, 9, 2),
        ("phi", {}, 0, 0),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}, 5, 0),
    ],
    ids=["scaled logits", "divided logits", "interleaved pairs", "another norm", "a bias on the head", "sinks"],
)
def test_the_same_maths_in_other_words_is_fused(model_type, changes, norms, mlps):
    left, calls = patch_and_compare(eager_model(model_type, **changes))
    assert not left
    assert (calls["attention"], calls["rope"], calls["linear_cross_entropy"], calls["rms_norm"]) == (2, 2, 1, norms)
    assert calls["glu"] >= 2 * mlps  # once more in backward


def test_the_exact_gelu_is_told_from_its_tanh_form():
    assert set(patch_and_compare(eager_model(hidden_act="gelu"))[0]) == {"glu"}


def test_attention_off_the_interface_is_left():
    left, calls = patch_and_compare(eager_model("bloom"))
    assert "replace_sdpa" in left["attention"]
    assert set(calls) == {"linear_cross_entropy"}


@pytest.mark.parametrize("model_type", ["bert", "t5", "pegasus_x"])
def test_encoders_cross_attention_and_position_biases(model_type):
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "d_ff": 32}
    if model_type == "pegasus_x":  # it supports no attention but the eager one
        sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2, "max_position_embeddings": 32, "block_size": 8}
    config = AutoConfig.for_model(model_type, **sizes)
    eager = stir(AutoModel.from_config(config, attn_implementation="eager")).eval()
    model, batch = copy.deepcopy(eager), padded_batch()
    del batch["labels"]
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = tokens_of(length=5)
    fused = sum(part.kind == "attention" for part in tinsmith.patch(model).fused)
    with counting_ops() as calls:
        torch.testing.assert_close(model(**batch)[0], eager(**batch)[0], rtol=1e-4, atol=1e-4)
    assert calls["attention"] == fused > 0


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def test_a_subclass_with_its_own_forward_is_left():
    class Tempered(LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss = output.loss + output.logits[1].square().mean()
            return output

    assert set(patch_and_compare(Tempered(eager_model().config))[0]) == {"loss"}


def test_classes_and_functions_that_another_library_changed_are_left(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", doubled(modeling_llama.LlamaRMSNorm.forward))
    monkeypatch.setattr(modeling_llama, "rotate_half", doubled(modeling_llama.rotate_half))
    assert set(patch_and_compare(eager_model())[0]) == {"rms_norm", "rope"}


def test_what_was_changed_on_the_instance_is_left():
    model = eager_model()
    first, second = model.model.layers
    first.mlp.forward = doubled(first.mlp.forward)
    second.mlp.act_fn.register_forward_hook(lambda module, inputs, output: output + 1)
    model.loss_function = doubled(model.loss_function)
    AttentionInterface.register(
        "halved", lambda *args, **kwargs: (sdpa_attention_forward(*args, **kwargs)[0] / 2, None)
    )
    model.set_attn_implementation("halved")
    left, calls = patch_and_compare(model)
    assert set(left) == {"attention", "glu", "loss"}
    assert set(calls) == {"rope", "rms_norm"}


def test_hooks_that_come_later_are_obeyed():
    eager = eager_model()
    model = copy.deepcopy(eager)
    tinsmith.patch(model)
    for each in (model, eager):
        for module in (each.lm_head, each.model.layers[0].mlp.act_fn, each.model.layers[1].mlp.down_proj):
            module.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert_same(loss_and_gradients(model, padded_batch()), loss_and_gradients(eager, padded_batch()))


def test_a_model_that_accelerate_spreads_over_devices_is_fused():
    model = eager_model()
    for module in (model, *model.model.layers[0].children()):
        add_hook_to_module(module, ModelHook())
    left, calls = patch_and_compare(model)
    assert not left
    assert (calls["rope"], calls["glu"], calls["rms_norm"], calls["linear_cross_entropy"]) == (2, 4, 5, 1)


def test_something_else_than_a_transformers_model():
    assert not tinsmith.patch(torch.nn.Linear(2, 2)).fused
    with pytest.raises(UsageError, match="takes a model, not a str"):
        tinsmith.patch("gpt2")


def test_a_model_that_looks_both_ways_is_not_packed():
    assert keeps_samples_apart(patched_copy(eager_model()))
    assert not keeps_samples_apart(patched_copy(eager_model(is_causal=False)))
