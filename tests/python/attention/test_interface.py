"""Attention among the rest of torch, and a user's mistakes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.ops import attention, scaled_dot_product_attention

from support.attention import assert_near, heads, random, stored_scores, with_gradients


def test_opcheck(path):
    queries = 12
    q, k, v = (tensor.to(path.device).transpose(1, 2).requires_grad_() for tensor in heads(2, count=20))
    q = q[:, :, :queries].detach().requires_grad_()
    ids = torch.arange(20, dtype=torch.int32, device=path.device).expand(2, -1) // 8
    bias = random(1, 2, 1, 20).to(path.device).requires_grad_(path.backend == "torch")
    sinks = random(2).to(path.device).requires_grad_()
    arguments = (q, k, v, bias, sinks, ids < 2, ids, None, 0.3, 4.0, 20 - queries, 9, 0.0, path.backend)
    torch.library.opcheck(torch.ops.tinsmith.attention, arguments)
    with torch.no_grad():
        output, statistics = torch.ops.tinsmith.attention(*arguments)
    plain = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
    torch.library.opcheck(
        torch.ops.tinsmith.attention_backward, (output, output, statistics, bias.requires_grad, *plain)
    )


def test_compiling_breaks_no_graph(path):
    """The second length and head count compile again, with symbolic sizes."""

    def model(function, causal):
        def run(q, k, v, ids):
            return causal(q, k, v) + function(q, k, v, causal=True, window=7, key_padding_mask=ids > 0, segment_ids=ids)

        return run

    torch.compiler.reset()
    ours = model(attention, lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    oracle = model(stored_scores, lambda *qkv: stored_scores(*qkv, causal=True))
    for length, key_count in [(24, 2), (33, 4)]:
        tensors, ids = (
            heads(length, count=2 * key_count, key_count=key_count, dtype=torch.float16),
            torch.arange(length)[None] // 10,
        )
        got = with_gradients(compiled, tensors, path.device, ids=ids)
        assert_near(got, with_gradients(oracle, tensors, dtype=torch.float64, ids=ids), torch.float16)


def test_mixed_dtypes_are_promoted(path):
    q, k, v = heads(30)
    got = with_gradients(attention, [q, k, v.bfloat16()], path.device, causal=True)
    assert [result.dtype for result in got] == [torch.float32] * 3 + [torch.bfloat16]
    expected = with_gradients(stored_scores, [q, k, v.bfloat16()], dtype=torch.float64, causal=True)
    assert_near(got[:3], expected[:3], torch.float32)


def test_autocast_narrows_the_inputs_and_nothing_else(path):
    tensors, bias = heads(30), random(30, 30) + 100
    with torch.autocast(path.device.type, torch.bfloat16):
        got = with_gradients(attention, tensors, path.device, bias=bias)
    narrow = with_gradients(attention, [tensor.bfloat16() for tensor in tensors], path.device, bias=bias)
    assert [result.dtype for result in got] == [torch.bfloat16] + [torch.float32] * 3
    assert all(torch.equal(one.bfloat16(), other) for one, other in zip(got, narrow, strict=True))


def test_inputs_and_output_gradients_are_never_written(path):
    originals = [*heads(32), random(2, 2, 32, 16), random(2, 2, 32, 32)]
    q, k, v, upstream, bias = tensors = [tensor.to(path.device, copy=True) for tensor in originals]
    output = attention(q.requires_grad_(), k, v, bias=bias, causal=True)
    first, second = (torch.autograd.grad(output, q, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert all(torch.equal(tensor.cpu(), original) for tensor, original in zip(tensors, originals, strict=True))


def test_checkpointing_with_frozen_inputs(path):
    def frozen(function):
        return lambda v: function(q.to(v), k.to(v), v, causal=True, window=5)

    q, k, v = heads(30)
    got = with_gradients(lambda v: checkpoint(frozen(attention), v, use_reentrant=False), [v], path.device)
    assert_near(got, with_gradients(frozen(stored_scores), [v], dtype=torch.float64), torch.float32)


def test_the_output_has_the_layout_of_the_queries(path):
    q, k, v = (tensor.to(path.device).transpose(1, 2) for tensor in heads(2, count=30))
    assert attention(q, k, v, causal=True, window=4).transpose(1, 2).is_contiguous()


def test_meta_tensors_give_a_shape():
    assert attention(*(tensor.to("meta") for tensor in heads(5, 7, value_width=8)), causal=True).shape == (2, 2, 5, 8)


@pytest.mark.parametrize(
    ("options", "delegated"),
    [({}, True), ({"causal": True}, True), ({"causal": True, "window": 999}, True), ({"softcap": 9.0}, False)],
    ids=str,
)
def test_auto_takes_torch_s_fused_kernel_where_it_can(runner, monkeypatch, options, delegated):
    monkeypatch.setattr("tinsmith.devices.has_fast_bf16", lambda device: True)
    tensors = [tensor.to(runner.device).requires_grad_() for tensor in heads(320, key_count=1, dtype=torch.bfloat16)]
    with tinsmith.use_backend("auto"):
        name = type(attention(*tensors, **options).grad_fn).__name__
    assert name.startswith("ScaledDotProduct") == (delegated and runner.device.type != "mps")


def test_decoding_avoids_cudnn_which_plans_for_each_length(runner):
    tensors = [tensor.to(runner.device).requires_grad_() for tensor in heads(1, 99, width=64, dtype=torch.bfloat16)]
    with tinsmith.use_backend("auto"):
        assert "cudnn" not in type(attention(*tensors, causal=True).grad_fn).__name__.lower()


Q, K, V = heads(4, 6)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ((Q[0], K[0], V[0]), {}, r"\[batch, heads, length, width\]"),
        ((Q, K[:1], V[:1]), {}, "one batch size"),
        ((Q, K, V[:, :, :5]), {}, "same heads and length"),
        ((Q[..., :8], K, V), {}, "one width"),
        ((Q[:, :1], K, V), {}, "multiple"),
        ((Q.long(), K, V), {}, "float32"),
        ((Q.to("meta"), K, V), {}, "one device"),
        ((Q, K, V), {"window": 3}, "causal=True"),
        ((Q, K, V), {"window": 0, "causal": True}, "from 1"),
        ((Q, K, V), {"softcap": 0.0}, "positive"),
        ((Q, K, V), {"dropout_p": 1.5}, "between 0 and 1"),
        ((Q, K, V), {"key_padding_mask": torch.ones(2, 4, dtype=torch.bool)}, r"\[2, 6\]"),
        ((Q, K, V), {"key_padding_mask": torch.zeros(2, 6)}, "boolean or integer"),
        ((K, Q, Q), {"segment_ids": torch.zeros(2, 4, dtype=torch.long)}, "as many keys"),
        ((Q, K, V), {"sinks": torch.zeros(3)}, r"\[heads\] = \[2\]"),
        ((Q, K, V), {"sinks": torch.zeros(2, dtype=torch.long)}, "floating-point"),
        ((Q, K, V), {"sinks": torch.zeros(2, device="meta")}, "on cpu"),
        ((Q, K, V), {"sinks": [0.0, 0.0]}, "a tensor"),
        ((Q, K, V), {"bias": torch.zeros(6, 4)}, "broadcast"),
        ((Q, K, V), {"bias": torch.ones(4, 6, dtype=torch.bool)}, "key_padding_mask"),
    ],
)
def test_a_mistake_is_named(tensors, options, message):
    with pytest.raises(UsageError, match=message):
        attention(*tensors, **options)
