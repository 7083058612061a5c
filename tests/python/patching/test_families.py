"""A patched model has the loss and the gradients of the eager one."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tinsmith
from tinsmith.audit import mps_audit

from support.families import (
    FAMILIES,
    OPS,
    assert_same,
    counting_ops,
    eager_gemma_with_vision,
    eager_model,
    kernels_on,
    loss_and_gradients,
    packed_batch,
    padded_batch,
    patched_copy,
    tokens_of,
)

NORMS_IN_A_LAYER = {"qwen3": 4, "gemma2": 4, "gemma3_text": 6}


def batches(layout):
    """One for the patched model, and one for the eager model."""
    return packed_batch() if layout == "packed" else (padded_batch(layout),) * 2


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient(family, layout):
    eager = eager_model(family)
    ours, theirs = batches(layout)
    assert_same(loss_and_gradients(patched_copy(eager), ours), loss_and_gradients(eager, theirs))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_part_is_fused_and_runs(family):
    model = eager_model(family)
    report = tinsmith.patch(model)
    with counting_ops() as calls:
        output = model(**padded_batch())
    expected = {"attention": 2, "linear_cross_entropy": 1}
    if family != "gpt2":
        expected |= {"rope": 2, "glu": 2, "rms_norm": 1 + 2 * NORMS_IN_A_LAYER.get(family, 2)}
    assert calls == expected
    assert not torch.is_tensor(dict(output.items())["logits"])
    assert not report.left, report
    assert not report.notes
    assert len(report.fused) == calls.total()


@pytest.mark.parametrize(("family", "layout"), [("llama", "left"), ("gemma2", "packed"), ("phi3", "right")])
def test_on_each_back_end(runner, family, layout):
    eager = eager_model(family)
    ours, theirs = batches(layout)
    model = patched_copy(eager).to(runner.device)
    with runner.running(*kernels_on(runner)):
        found = loss_and_gradients(model, ours, runner.device)
    assert_same(found, loss_and_gradients(eager, theirs))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16 weights", "autocast"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_bf16_is_as_near_to_fp32_as_the_eager_model_is(real_device, family, autocast):
    eager = eager_model(family, dtype=torch.bfloat16)
    exact = loss_and_gradients(copy.deepcopy(eager).float(), padded_batch())
    eager.to(real_device)
    if autocast:
        eager.float()

    def error(model):
        with torch.autocast(real_device.type, torch.bfloat16, enabled=autocast):
            found = loss_and_gradients(model, padded_batch(), real_device)
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    assert error(patched_copy(eager)) <= 1.25 * error(eager)


@pytest.mark.parametrize("layout", ["packed", "left", "image"])
def test_gemma_3_with_its_vision_tower(layout):
    eager = eager_gemma_with_vision()
    ours, theirs = batches("right" if layout == "image" else layout)
    if layout == "image":
        ours["input_ids"][:, 2:6] = eager.config.image_token_id
        ours["pixel_values"] = torch.linspace(-9, 9, 2 * 3 * 8 * 8).sin().view(2, 3, 8, 8)
    for batch in (ours, theirs):
        batch["token_type_ids"] = (batch["input_ids"] == eager.config.image_token_id).long()
    model = copy.deepcopy(eager)
    report = tinsmith.patch(model)
    assert not report.left, report
    with counting_ops() as calls:
        assert_same(loss_and_gradients(model, ours), loss_and_gradients(eager, theirs))
    assert set(calls) == set(OPS)
    assert calls["attention"] == (3 if layout == "image" else 2)


@pytest.mark.parametrize("padding", [0, 3], ids=["no cache", "a padding mask"])
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_packed_samples_stay_apart_however_the_model_is_called(family, padding):
    eager, options = eager_model(family), {"use_cache": bool(padding)}
    ours, theirs = packed_batch()
    if padding:
        ours["attention_mask"] = torch.ones_like(ours["input_ids"])
        fillers = {"labels": -100, "input_ids": 0, "position_ids": 0, "attention_mask": 0}
        ours = {name: torch.nn.functional.pad(ours[name], (padding, padding), value=fillers[name]) for name in ours}
    assert_same(loss_and_gradients(patched_copy(eager), ours, **options), loss_and_gradients(eager, theirs))


@settings(max_examples=15)
@given(mask=st.lists(st.booleans(), min_size=2, max_size=12).filter(any), filler=st.integers(0, 1))
def test_padding_anywhere_starts_no_sample(mistrals, mask, filler):
    mask = torch.tensor([mask])
    positions = (mask.cumsum(1) - 1).where(mask, filler)  # as `generate` numbers them
    tokens = tokens_of(1, mask.shape[1])
    found, expected = (model(tokens, attention_mask=mask, position_ids=positions).logits[mask] for model in mistrals)
    torch.testing.assert_close(found, expected)


@pytest.fixture(scope="module")
def mistrals():
    eager = eager_model("mistral")
    return patched_copy(eager), eager


def test_a_mask_of_the_callers_own_is_obeyed(mistrals):
    seen = torch.rand(2, 1, 14, 14, generator=torch.Generator().manual_seed(0)) < 0.5
    seen |= torch.eye(14, dtype=torch.bool)
    additive = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    model, eager = mistrals
    for mask in (seen, additive):
        found = model(tokens_of(), attention_mask=mask).logits
        torch.testing.assert_close(found, eager(tokens_of(), attention_mask=additive).logits)


def test_what_padding_holds_reaches_no_other_token(mistrals):
    batch, model = padded_batch("left"), mistrals[0]
    real = batch["attention_mask"].bool()
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    clean, poisoned = (
        model(inputs_embeds=embeddings.where(real[..., None], filler), attention_mask=real).logits[real]
        for filler in (0.0, torch.nan)
    )
    torch.testing.assert_close(poisoned, clean)


def test_phases_are_exact_at_position_2047_in_bf16():
    narrow = eager_model(dtype=torch.bfloat16, max_position_embeddings=2048)
    exact = copy.deepcopy(narrow).float()
    model = patched_copy(narrow)

    def error(start):
        options = {"input_ids": tokens_of(), "position_ids": torch.arange(start, start + 14)[None]}
        return (model(**options).logits - exact(**options).logits).norm()

    assert error(2048 - 14) <= 1.25 * error(0)
    assert "rounded its RoPE frequencies" in str(tinsmith.patch(exact.bfloat16()))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "gpt2"])
def test_training_and_generating_are_valid_on_mps(family):
    model = patched_copy(eager_model(family, dtype=torch.bfloat16))
    model.lm_head.weight.requires_grad_(family != "phi3")
    with tinsmith.use_backend("torch"), mps_audit() as report:
        model.to("mps")
        for batch in (padded_batch("left"), packed_batch()[0]):
            assert loss_and_gradients(model, batch, "mps")["loss"].isfinite()
        model.eval().generate(tokens_of().to("mps"), max_new_tokens=2)
    assert not report.findings, report
