"""Sinks: one more logit in each softmax."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from tinsmith.ops import attention

from support.attention import assert_near, check, heads, random, stored_scores, with_gradients

SINKS = torch.tensor([-2.0, 0.5, 4.0, 9.0], requires_grad=True)  # from far below a row's peak to far above it


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_with_every_option_and_split_keys(path, queries):
    positions = torch.arange(300)
    options = {"causal": True, "window": 280, "softcap": 4.0, "bias": random(4, queries, 300), "sinks": SINKS}
    options |= {"key_padding_mask": torch.stack([positions > 150, positions % 5 > 0])}
    check(path.device, heads(queries, 300, count=4, key_count=2), segment_ids=positions[None] // 260, **options)
    check(path.device, heads(queries, 300, batch=1, count=4, key_count=1), sinks=SINKS)


def test_they_are_those_of_gpt_oss(path):
    def eager(q, k, v, sinks):
        module = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
        seen = torch.ones(50, 50, dtype=torch.bool).tril().triu(-7)
        mask = torch.zeros(1, 1, 50, 50, dtype=q.dtype).masked_fill(~seen, -math.inf)
        return eager_attention_forward(module, q, k, v, mask, scaling=0.25)[0].transpose(1, 2)

    tensors, sinks = heads(50, count=4, key_count=2, dtype=torch.bfloat16), SINKS.bfloat16()
    got = with_gradients(attention, tensors, path.device, causal=True, window=8, sinks=sinks)
    assert got[4].dtype == torch.bfloat16
    assert_near(got, with_gradients(eager, tensors, dtype=torch.float64, sinks=sinks), torch.bfloat16)


@pytest.mark.parametrize("queries", [1, 20])
def test_extreme_sinks_and_queries_that_see_no_key(path, queries):
    sinks = torch.tensor([-math.inf, -1e30, 1e4, 1e35], requires_grad=True)
    present = torch.tensor([[True], [False]]).expand(2, 20)
    output, *_ = check(path.device, heads(queries, 20, count=4), key_padding_mask=present, sinks=sinks)
    assert output[0, :2].all()
    assert not output[1].any()


def test_a_nan_stays_in_its_head(path):
    sinks = torch.tensor([math.nan, 0.0], device=path.device)
    output = attention(*(tensor.to(path.device) for tensor in heads(20)), sinks=sinks)
    assert output[:, 0].isnan().all()
    assert output[:, 1].isfinite().all()


def test_sinks_that_are_a_view_can_train_alone(path):
    def alone(function):
        return lambda sinks: function(*(each.to(sinks) for each in heads(20, count=4)), sinks=sinks[::2])

    got = with_gradients(alone(attention), [random(8)], path.device)
    assert_near(got, with_gradients(alone(stored_scores), [random(8)], dtype=torch.float64), torch.float32)


def test_gradients_with_dropout_and_a_bias_that_trains():
    def dropped(q, k, v, bias, sinks):
        torch.manual_seed(0)
        return attention(q, k, v, causal=True, bias=bias, sinks=sinks, dropout_p=0.3)

    tensors = [*heads(5, batch=1, count=4, key_count=2, width=3), random(5, 5), SINKS.detach() / 4]
    with torch.random.fork_rng(devices=[]):
        assert torch.autograd.gradcheck(dropped, [each.double().requires_grad_() for each in tensors], fast_mode=True)
