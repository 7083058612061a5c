"""A mixture's balancing loss is the eager model's, in a call with labels and in `finetune`."""

import copy
import functools

import pytest
import torch
from torch.nn import functional

import tinsmith
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.scoring import Scorer

from support import sweep
from support.every_model import eager_twin
from support.families import assert_same, counting_ops, loss_and_gradients, padded_batch, patched_copy

COEFFICIENT = 0.7


@functools.cache
def _mixture(model_type):
    return eager_twin(model_type, output_router_logits=True, router_aux_loss_coef=COEFFICIENT)


def mixture(model_type="qwen3_moe"):
    return copy.deepcopy(_mixture(model_type))


def eager_sum(eager, coefficient=COEFFICIENT):
    """The cross-entropy of the samples, and for each target the term that the model gives for them under a mask."""
    tokens = sweep.scored_batch(packed=False)
    mask = torch.zeros(tokens.input_ids.numel(), dtype=torch.long).index_fill(0, tokens.indices, 1)
    output = eager(tokens.input_ids, attention_mask=mask.view_as(tokens.input_ids))
    loss = functional.cross_entropy(output.logits.flatten(0, 1)[tokens.indices], tokens.labels, reduction="sum")
    return sweep.results_of(eager, loss + coefficient * len(tokens.labels) * output.aux_loss)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "granitemoe"])
def test_a_call_with_labels_adds_it(model_type):
    eager, batch = mixture(model_type), padded_batch()
    model = patched_copy(eager)
    with counting_ops() as calls:
        assert_same(loss_and_gradients(model, batch), loss_and_gradients(eager, batch))
    assert calls["linear_cross_entropy"] == 1
    found, expected = model(**batch), eager(**batch)
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)
    assert "aux_loss" not in model(**batch, output_router_logits=False)


def test_a_coefficient_that_is_changed_later_is_obeyed():
    eager = mixture()
    model = patched_copy(eager)
    for each in (model, eager):
        each.router_aux_loss_coef = 3.0
    assert_same(loss_and_gradients(model, padded_batch()), loss_and_gradients(eager, padded_batch()))


@pytest.mark.parametrize("way", ["padded", "packed under checkpoints", "without the fused loss"])
def test_finetune_adds_it_for_each_target_and_counts_no_padding(way):
    model = mixture()
    if way == "without the fused loss":
        model.loss_function = lambda *_, **__: None
    tinsmith.patch(model)
    if packed := way.startswith("packed"):
        checkpoint_activations(model)
    assert Scorer(model).packs == (way != "without the fused loss")
    found = sweep.results_of(model, Scorer(model).cross_entropy(sweep.scored_batch(packed=packed)))
    assert_same(found, eager_sum(mixture()))


def test_the_held_out_loss_is_the_cross_entropy():
    found = Scorer(patched_copy(mixture()).eval()).cross_entropy(sweep.scored_batch(packed=True))
    torch.testing.assert_close(found, eager_sum(mixture(), 0.0)["loss"])


def test_a_model_whose_own_loss_has_no_such_term_gets_none():
    eager = eager_twin("deepseek_v3")
    eager.config.output_router_logits, eager.config.router_aux_loss_coef = True, COEFFICIENT
    assert_same(sweep.as_finetune(patched_copy(eager)), sweep.one_by_one(eager))
