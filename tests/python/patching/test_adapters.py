"""Models that peft wraps, and activation checkpointing."""

import copy
import functools

import peft
import pytest
import torch

import tinsmith
from tinsmith.backends import current_backend
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.patching import loss
from tinsmith.nn import recomputation

from support.families import (
    FAMILIES,
    OPS,
    assert_same,
    counting_ops,
    eager_model,
    loss_and_gradients,
    packed_batch,
    padded_batch,
    patched_copy,
    stir,
    tokens_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")
lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", r=4, lora_alpha=12, target_modules="all-linear")


def wrapped(model, config):
    torch.manual_seed(0)
    return stir(peft.get_peft_model(model, copy.deepcopy(config)), only="default").train()


def seeded(model, batch, device="cpu"):
    torch.manual_seed(0)
    return loss_and_gradients(model, batch, device)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_each_family(family):
    eager = wrapped(eager_model(family), lora())
    ours, theirs = packed_batch()
    with counting_ops() as calls:
        assert_same(loss_and_gradients(patched_copy(eager), ours), loss_and_gradients(eager, theirs))
    assert len(calls) == (2 if family == "gpt2" else len(OPS))


@pytest.mark.parametrize(
    "config",
    [
        lora(lora_dropout=0.3),
        lora(use_dora=True, lora_dropout=0.3),
        lora(bias="all"),
        lora(target_modules=["down_proj", "lm_head"]),
        lora(modules_to_save=["lm_head"]),
        peft.LoKrConfig(task_type="CAUSAL_LM", r=2, target_modules=["down_proj", "lm_head"]),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["dropout", "dora", "biases", "on the head", "a saved head", "lokr", "prefix"],
)
def test_adapters_added_after_the_patch(config, monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 260 * 5)
    eager = eager_model()
    model, eager = wrapped(patched_copy(eager), config), wrapped(eager, config)
    found = seeded(model, padded_batch())
    assert_same(found, seeded(eager, padded_batch()))
    assert all(gradient.any() for name, gradient in found.items() if "k_proj" not in name)
    assert not torch.is_tensor(dict(model(**padded_batch()).items())["logits"])


@pytest.mark.parametrize("dora", [False, True])
def test_the_backward_pass_sees_the_adapters_that_the_forward_pass_saw(dora):
    eager = wrapped(eager_model(), lora(target_modules=["down_proj", "lm_head"], use_dora=dora))

    def gradients(model):
        others = {
            name: (2 * each).detach().requires_grad_() for name, each in model.named_parameters() if "lora" in name
        }
        value = torch.func.functional_call(model, others, kwargs=padded_batch()).loss
        model.eval()
        return dict(zip(others, torch.autograd.grad(value, list(others.values())), strict=True))

    assert_same(gradients(patched_copy(eager)), gradients(eager))


def test_adapters_can_be_switched_off_and_merged():
    plain = eager_model()
    eager = wrapped(copy.deepcopy(plain), lora(modules_to_save=["lm_head"]))
    model, batch = patched_copy(eager), padded_batch()
    with model.disable_adapter():
        torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    options = {"input_ids": tokens_of(), "max_new_tokens": 3}
    assert torch.equal(model.generate(**options), eager.generate(**options))
    torch.testing.assert_close(model.merge_and_unload()(**batch).loss, eager(**batch).loss)


def test_256_chunks_through_an_adapted_head_add_up_in_fp32(monkeypatch):
    config = lora(target_modules=["lm_head"])
    model = wrapped(patched_copy(eager_model(num_hidden_layers=1)), config).bfloat16()
    hidden, targets = torch.ones(256, 64).bfloat16(), torch.full((256,), 7)

    def gradient(count):
        model.zero_grad()
        inner = model.get_base_model()
        loss.head_loss(inner, loss.fused_head(inner), hidden[:count], targets[:count]).backward()
        return model.lm_head.lora_B["default"].weight.grad

    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 1)
    assert torch.equal(gradient(256), 256 * gradient(1))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
def test_checkpointing_with_frozen_inputs(family, reentrant):
    eager = wrapped(eager_model(family), lora())
    model = patched_copy(eager)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours, theirs = packed_batch()
    with counting_ops() as calls:
        assert_same(loss_and_gradients(model, ours), loss_and_gradients(eager, theirs))
    assert calls["attention"] == 4


def test_dropout_under_checkpointing(real_device):
    model = wrapped(patched_copy(eager_model("phi3", attention_dropout=0.3, resid_pdrop=0.3)), lora(lora_dropout=0.3))
    expected = seeded(model.to(real_device), padded_batch(), real_device)
    checkpoint_activations(model)
    assert_same(seeded(model, padded_batch(), real_device), expected)


@pytest.mark.parametrize("patch_first", [False, True])
def test_dropout_is_recomputed_alike_on_mps_where_torch_restores_no_generator(patch_first, monkeypatch):
    """The CPU's generator stands in for that of MPS, and torch is told to leave it alone, as it does the real one."""
    monkeypatch.setattr(recomputation, "_any_on_mps", lambda _: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", torch.set_rng_state)
    model, options = eager_model("phi3", resid_pdrop=0.3), {"use_reentrant": False, "preserve_rng_state": False}
    expected, state = seeded(model, padded_batch()), torch.get_rng_state()
    steps = [tinsmith.patch, lambda each: each.gradient_checkpointing_enable(options)]
    for step in steps if patch_first else reversed(steps):
        step(model)
    assert_same(seeded(model, padded_batch()), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_recomputation_uses_the_back_end_of_the_forward_pass():
    model, seen = patched_copy(eager_model()), []
    checkpoint_activations(model)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(current_backend()))
    with tinsmith.use_backend("torch"):
        total = model(**padded_batch()).loss
    with tinsmith.use_backend("auto"):
        total.backward()
    assert seen == ["torch", "torch"]
