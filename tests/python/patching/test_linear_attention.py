"""Gated delta layers and short convolutions in real models, against the eager ones."""

import copy
import inspect
import sys

import pytest
import torch
from transformers import DynamicCache

import tinsmith
from tinsmith.audit import mps_audit

from support.published import traits
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of
from support.tiny_model import VOCABULARY_SIZE, tiny_model

DELTA = ("gated_delta", "causal_conv", "gated_rms_norm")
MODELS = {
    "qwen3_5_text": (traits("qwen3_5_text")[1], DELTA),
    "qwen3_next": (traits("qwen3_next")[1], DELTA),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "conv_bias": True}, ("causal_conv",)),
}
each_model = pytest.mark.parametrize("kind", MODELS)
each_runner = pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of, indirect=True)


def pair(kind, device="cpu"):
    """The eager model and a patched copy, with weights so large that every path shows."""
    eager = tiny_model(kind, **MODELS[kind][0]).train()
    for seed, (name, parameter) in enumerate(eager.named_parameters()):
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
        parameter.data = noise - 2 if name.endswith("A_log") else parameter.data + 0.1 * noise
    patched = copy.deepcopy(eager).to(device)
    report = tinsmith.patch(patched)
    assert not [part for part in report.left if part.kind in ("linear_attention", "gated_norm")]
    return eager, patched


def tokens(*shape):
    return torch.randint(4, VOCABULARY_SIZE, shape, generator=torch.Generator().manual_seed(0))


def assert_same_gradients(patched, eager):
    for (name, got), expected in zip(patched.named_parameters(), eager.parameters(), strict=True):
        error = (got.grad.cpu() - expected.grad).abs().max()
        assert error <= 1e-4 * expected.grad.abs().max(), name


@each_runner
@each_model
def test_loss_and_gradients_are_the_eager_ones(runner, kind):
    (eager, patched), ids = pair(kind, runner.device), tokens(2, 70)
    mask = (torch.arange(70) >= torch.tensor([[0], [5]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.roll(1, 1) == 0, -100)}
    (expected := eager(**batch).loss).backward()
    kernels = MODELS[kind][1]
    with runner.running(*kernels, *(f"{each}_backward" for each in kernels)):
        (loss := patched(**{name: each.to(runner.device) for name, each in batch.items()}).loss).backward()
    torch.testing.assert_close(loss.cpu(), expected)
    assert_same_gradients(patched, eager)


@each_runner
@each_model
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_samples_are_as_if_alone(runner, kind, use_cache):
    (eager, patched), samples = pair(kind, runner.device), tokens(1, 23).split([9, 2, 12], 1)
    (expected := torch.cat([eager(each).logits for each in samples], 1)).square().mean().backward()
    positions = torch.cat([torch.arange(each.shape[1]) for each in samples])[None].to(runner.device)
    with runner.running(*MODELS[kind][1]):
        logits = patched(torch.cat(samples, 1).to(runner.device), position_ids=positions, use_cache=use_cache).logits
    logits.square().mean().backward()
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(patched, eager)


@each_runner
@each_model
@pytest.mark.parametrize("records_gradients", [False, True])
def test_decoding_from_the_cache_gives_the_whole_rows_logits(runner, kind, records_gradients):
    (eager, patched), ids, logits = pair(kind, runner.device), tokens(2, 12), []
    keyword = "cache" if "cache" in inspect.signature(patched.forward).parameters else "past_key_values"
    cache = DynamicCache(config=patched.config)
    with runner.running(*MODELS[kind][1]), torch.set_grad_enabled(records_gradients):
        for part in ids.to(runner.device).split([2, 1, 1, 6, 1, 1], 1):
            logits.append(patched.eval()(part, use_cache=True, **{keyword: cache}).logits.cpu())
    torch.testing.assert_close(torch.cat(logits, 1), eager.eval()(ids).logits, rtol=1e-4, atol=1e-4)


@each_model
def test_it_passes_the_mps_audit(kind):
    (_, patched), ids = pair(kind), tokens(1, 9)
    with mps_audit():
        patched(ids, labels=ids, position_ids=torch.arange(9)[None] % 5).loss.backward()
        patched.eval().generate(ids, max_new_tokens=3, do_sample=False)


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "causal_conv1d_fn"])
def test_a_layer_whose_function_has_other_maths_is_left(name, monkeypatch):
    model = tiny_model("qwen3_5_text", **MODELS["qwen3_5_text"][0])
    source = sys.modules[type(model).__module__]
    own = getattr(source, name)
    monkeypatch.setattr(source, name, lambda first, *others, **options: own(first.clamp(max=100), *others, **options))
    (part,) = (part for part in tinsmith.patch(model).left if part.kind == "linear_attention")
    assert name in part.reason


def test_a_layer_with_mambas_scan_is_left_whole():
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "num_local_experts": 2}
    model = tiny_model("granitemoehybrid", layer_types=["mamba", "attention"], **sizes)
    (part,) = (part for part in tinsmith.patch(model).left if part.kind == "linear_attention")
    assert "for which Tinsmith has no kernel" in part.reason
