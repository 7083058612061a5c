"""What a caller tells attention beside the mask, held against the eager model under a mask that says the same."""

import pytest
import torch
from torch.testing import assert_close

import tinsmith
from tinsmith.audit import mps_audit

from support.families import LENGTH, eager_model, padded_batch, patched_copy, tokens_of

PLACES = torch.arange(LENGTH)
EARLIER = PLACES[:, None] >= PLACES


def logits_seeing(eager, seen):
    mask = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    return eager(tokens_of(), attention_mask=mask.expand(2, LENGTH, LENGTH)[:, None]).logits


def looking_both_ways(model):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    return model


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("family", "window"), [("llama", LENGTH), ("mistral", 4)])
def test_a_module_that_is_not_causal_looks_both_ways(family, window, padded):
    eager = eager_model(family)
    real = padded_batch()["attention_mask"].bool() | (not padded)
    expected = logits_seeing(eager, ((PLACES[:, None] - PLACES).abs() < window) & real[:, None])
    found = looking_both_ways(patched_copy(eager))(tokens_of(), attention_mask=real).logits
    assert_close(found[real], expected[real])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("bounds", [(0, 6, 7, 14, 23, 28), (0, 6, 7, 9, 18, 23)], ids=["whole rows", "less padding"])
def test_cu_seq_lens_keep_samples_apart(bounds, causal):
    eager, bounds = eager_model(), torch.tensor(bounds, dtype=torch.int32)
    real = padded_batch()["attention_mask"].bool() | (bounds[-1] == 2 * LENGTH)
    sample = torch.full((2, LENGTH), -1).masked_scatter(real, torch.arange(5).repeat_interleave(bounds.diff()))
    expected = logits_seeing(eager, (sample[:, :, None] == sample[:, None]) & (EARLIER | (not causal)))
    options = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "attention_mask": real, "is_causal": causal}
    assert_close(patched_copy(eager)(tokens_of(), **options).logits[real], expected[real])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_recurrence_over_left_padding_gives_what_it_gave(attention):
    model = eager_model("recurrent_gemma", num_hidden_layers=4, lru_width=64)
    model.set_attn_implementation(attention)
    batch = padded_batch("left")
    real = batch["attention_mask"].bool()
    expected = model(**batch).logits
    fused = {part.kind for part in tinsmith.patch(model).fused}
    assert_close(model(**batch).logits[real], expected[real])
    assert ("attention" in fused) == (attention == "sdpa")


def test_they_are_valid_on_mps():
    model = looking_both_ways(patched_copy(eager_model("mistral")))
    with tinsmith.use_backend("torch"), mps_audit() as report:
        batch = {name: each.to("mps") for name, each in padded_batch().items()}
        bounds = torch.tensor([0, 6, 14, 28], dtype=torch.int32, device="mps")
        output = model.to("mps")(**batch, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
        (output.loss + output.logits.mean()).backward()
    assert not report.findings, report
