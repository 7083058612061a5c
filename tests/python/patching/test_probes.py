"""What a probe finds to be the same maths is fused. All else is left alone, and reported."""

import copy
import functools
import inspect

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AutoConfig, AutoModel, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.models.adapters.injection import AdapterOptions, add_adapter
from tinsmith.models.patching import probing
from tinsmith.models.patching.packing import keeps_samples_apart
from tinsmith.models.scoring import Scorer

from support import sweep
from support.every_model import eager_twin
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
from support.rows import random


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
        ("nanochat", {}, 10, 0),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}, 5, 0),
    ],
    ids=[
        "scaled logits",
        "divided logits",
        "interleaved pairs",
        "another norm",
        "a bias on the head",
        "the other way",
        "sinks",
    ],
)
def test_the_same_maths_in_other_words_is_fused(model_type, changes, norms, mlps):
    left, calls = patch_and_compare(eager_model(model_type, **changes))
    assert not left
    assert (calls["attention"], calls["rope"], calls["linear_cross_entropy"], calls["rms_norm"]) == (2, 2, 1, norms)
    assert calls["glu"] >= 2 * mlps  # once more in backward


@pytest.mark.parametrize("model_type", ["gptj", "llama4_text"], ids=["sines first", "complex"])
def test_other_forms_of_the_angles(model_type):
    left, calls = patch_and_compare(eager_twin(model_type))
    assert "rope" not in left
    assert calls["rope"]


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


def test_a_model_that_looks_both_ways_is_neither_packed_nor_trained():
    assert keeps_samples_apart(patched_copy(eager_model()))
    scorer = Scorer(patched_copy(eager_model(is_causal=False)))
    assert not scorer.packs
    with pytest.raises(UsageError, match="sees the later ones"):
        scorer.cross_entropy(sweep.scored_batch(packed=False))


def changed(function, change):
    """As the next version of transformers might have it: no decorator, in the same file, under the same name."""

    def later(*args, **kwargs):
        return change(function, *args, **kwargs)

    later.__module__, later.__name__, later.__signature__ = (
        function.__module__,
        function.__name__,
        inspect.signature(function),
    )
    return later


def clamped_scores(function, module, query, key, *args, **kwargs):
    largest = (query.square().sum(-1, keepdim=True) * kwargs["scaling"] / 100).clamp(min=1)
    return function(module, query / largest, key, *args, **kwargs)


def with_z_loss(function, *args, **kwargs):
    output = function(*args, **kwargs)
    if output.loss is not None:
        output.loss = output.loss + 1e-4 * output.logits[:, -1].logsumexp(-1).square().mean()
    return output


def with_late_angles_apart(function, module, x, position_ids):
    cos, sin = function(module, x, position_ids)
    is_changed = (position_ids[..., None] > 4096) & (torch.arange(cos.shape[-1]) >= cos.shape[-1] // 2)
    return cos, torch.where(is_changed, -sin, sin)


def with_half_the_gradient(function, module, x):
    return function(module, (x + x.detach()) / 2)


@pytest.mark.parametrize(
    ("kind", "owner", "name", "change"),
    [
        ("rms_norm", modeling_llama.LlamaRMSNorm, "forward", lambda own, module, x: own(module, x.clamp(-500, 500))),
        ("rms_norm", modeling_llama.LlamaRMSNorm, "forward", with_half_the_gradient),
        ("glu", modeling_llama.LlamaMLP, "forward", lambda own, module, x: own(module, x).clamp(-1e4, 1e4)),
        ("rope", modeling_llama, "rotate_half", lambda own, x: own(x).clamp(-500, 500)),
        ("rope", modeling_llama.LlamaRotaryEmbedding, "forward", with_late_angles_apart),
        ("attention", modeling_llama, "eager_attention_forward", clamped_scores),
        ("loss", LlamaForCausalLM, "forward", with_z_loss),
    ],
    ids=[
        "a clamp",
        "a gradient",
        "a clamp in the MLP",
        "a clamp in RoPE",
        "late positions",
        "large scores",
        "a z-loss",
    ],
)
def test_if_transformers_changes_its_llama_the_module_is_left(monkeypatch, kind, owner, name, change):
    assert not tinsmith.patch(eager_model()).left  # so its verdicts are remembered
    monkeypatch.setattr(owner, name, changed(getattr(owner, name), change))
    assert set(patch_and_compare(eager_model())[0]) == {kind}


def test_a_keyword_that_only_a_subclass_knows_reaches_it():
    class Weighted(LlamaForCausalLM):
        def forward(self, **inputs):
            weight = inputs.pop("weight", 1)
            output = super().forward(**inputs)
            output.loss = None if output.loss is None else weight * output.loss
            return output

    model = Weighted(eager_model().config)
    expected = loss_and_gradients(model, padded_batch(), weight=3)
    tinsmith.patch(model)
    assert_same(loss_and_gradients(model, padded_batch(), weight=3), expected)


def test_a_cap_that_is_changed_later_is_obeyed():
    eager = eager_model("gemma2")
    model = patched_copy(eager)
    for cap in (0.5, None):
        eager.config.final_logit_softcapping = model.config.final_logit_softcapping = cap
        assert_same(loss_and_gradients(model, padded_batch()), loss_and_gradients(eager, padded_batch()))


@given(st.integers(1, 40), st.sampled_from([None, 1e-6, 0.3]), st.booleans())
def test_torchs_own_norm_is_fused(width, eps, has_weight):
    eager = stir(torch.nn.RMSNorm(width + 1, eps, elementwise_affine=has_weight))
    norm, x = patched_copy(eager), random(3, width + 1, deviation=1e-3)
    with counting_ops() as calls:
        torch.testing.assert_close(norm(x), eager(x))
    assert calls == {"rms_norm": 1}


def test_a_leak_through_weights_that_are_zero_is_found(monkeypatch):
    def with_token_before(function, module, x):
        before = torch.nn.functional.pad(x, (0, 0, 1, -1))
        return function(module, x) + 0.01 * getattr(module, "mixing", 0) * before

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", changed(modeling_llama.LlamaMLP.forward, with_token_before))
    model = eager_model(num_hidden_layers=5)
    assert keeps_samples_apart(patched_copy(model))
    model.model.layers[-1].mlp.mixing = torch.nn.Parameter(torch.zeros(64))
    assert not keeps_samples_apart(patched_copy(model))


def test_rows_are_packed_without_the_fused_loss_too():
    eager = eager_model()
    eager.loss_function = doubled(eager.loss_function)
    model = patched_copy(eager)
    assert Scorer(model).packs
    assert_same(sweep.as_finetune(model), sweep.one_by_one(eager))


def test_a_hook_that_no_probe_has_run_stops_packing():
    model = patched_copy(eager_model())
    model.enable_input_require_grads()
    assert keeps_samples_apart(model)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert not keeps_samples_apart(model)


def test_probes_read_no_weights_and_leave_torchs_state_as_it_was(monkeypatch):
    monkeypatch.setattr(probing, "_verdicts", {})
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = AutoConfig.for_model("llama", num_hidden_layers=80, vocab_size=128256, **sizes)
    with torch.device("meta"):
        model, state = LlamaForCausalLM(config), torch.get_rng_state()
        with torch.inference_mode(), torch.autocast("cpu"):
            report = tinsmith.patch(model)
            assert Scorer(model).packs
            assert torch.is_inference_mode_enabled()
            assert torch.is_autocast_enabled("cpu")
        assert torch.empty(1).is_meta
    assert str(report) == "fused: attention (80), rope (80), rms_norm (161), glu (80), loss (1)"
    assert torch.equal(torch.get_rng_state(), state)
    assert len(probing._verdicts) < 12  # and not one for each layer


def test_a_quantized_model_with_an_adapter_is_fused_and_packs(monkeypatch):
    monkeypatch.setattr(probing, "_verdicts", {})
    add_adapter(model := tinsmith.quantize(eager_model(), "nf4"), AdapterOptions("lora"), 0)
    report = tinsmith.patch(model)
    assert not report.left
    assert {part.kind for part in report.fused} == {"attention", "rope", "rms_norm", "glu", "loss", "adapter"}
    assert Scorer(model).packs
