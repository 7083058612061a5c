import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.errors import UsageError
from tinsmith.ops import rope

from support.rows import (
    BF16,
    F16,
    F32,
    assert_rounded_once,
    each_dtype,
    in_float64,
    random,
    rope_oracle,
    with_gradients,
)


def check(runner, x, angles, interleaved=False, table_dtype=F32, upstream=None):
    cos, sin = angles.cos().to(table_dtype), angles.sin().to(table_dtype)
    upstream = random(*x.shape, dtype=x.dtype, seed=9) if upstream is None else upstream
    ours = functools.partial(rope, cos=cos.to(runner.device), sin=sin.to(runner.device), interleaved=interleaved)
    got = with_gradients(ours, [x], upstream, runner.device)
    exact = in_float64(functools.partial(rope_oracle, cos=cos, sin=sin, interleaved=interleaved), [x], upstream)
    for result, expected in zip(got, exact, strict=True):
        assert_rounded_once(result, expected, x.dtype)
    return got[0]


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_it_matches_float64(every_runner, dtype, interleaved):
    with every_runner.running("rope"):
        for width, pairs, table_dtype in ((64, 32, F32), (128, 64, dtype), (80, 16, dtype), (43, 19, F32), (2, 1, F32)):
            x = random(2, 7, 5, width, dtype=dtype).transpose(1, 2)
            check(every_runner, x, random(2, 7, pairs, deviation=3), interleaved, table_dtype)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(2, 70)),
    st.permutations(range(4)),
    st.integers(0, 8),
    st.data(),
)
def test_any_shape_and_layout(runner, shape, order, gap, data):
    stored = random(*(shape[axis] + gap * (axis == 3) for axis in order), dtype=BF16)
    x = stored.permute([order.index(axis) for axis in range(4)])[..., gap:]
    batches = data.draw(st.sampled_from([(), (1,), shape[:1]]))
    angles = random(*batches, shape[2], data.draw(st.integers(1, shape[3] // 2)))
    check(runner, x, angles, data.draw(st.booleans()))


@pytest.mark.parametrize("key_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_keys_together_match_float64(runner, key_dtype, interleaved):
    inputs = [random(2, 7, 6, 48, dtype=BF16).transpose(1, 2), random(2, 2, 7, 35, dtype=key_dtype, seed=1)]
    upstream = [random(*x.shape, dtype=x.dtype, seed=2) for x in inputs]
    angles = random(7, 16, deviation=3)
    tables = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}
    leaves = tuple(x.detach().to(runner.device).requires_grad_() for x in inputs)
    with runner.running("rope"):
        outputs = rope(leaves, angles.cos().to(runner.device), angles.sin().to(runner.device), interleaved=interleaved)
        gradients = torch.autograd.grad(outputs, leaves, [each.to(runner.device) for each in upstream])
    for x, grad_output, *got in zip(inputs, upstream, outputs, gradients, strict=True):
        exact = in_float64(functools.partial(rope_oracle, **tables), [x], grad_output)
        for result, expected in zip(got, exact, strict=True):
            assert_rounded_once(result.detach().cpu(), expected, x.dtype)


def test_queries_and_keys_together_pass_opcheck_and_compile():
    queries, keys = (random(1, heads, 5, 16).requires_grad_() for heads in (4, 2))
    cos, sin = random(5, 8), random(5, 8, seed=1)
    results = torch.library.opcheck(torch.ops.tinsmith.rope_both, (queries, keys, cos, sin, False, False, "native"))
    assert set(results.values()) == {"SUCCESS"}
    compiled = torch.compile(rope, backend="aot_eager", fullgraph=True)((queries, keys), cos, sin)
    assert all(map(torch.equal, compiled, (rope(queries, cos, sin), rope(keys, cos, sin))))


def test_the_output_keeps_the_order_of_heads_and_positions(runner):
    fused = random(2, 6, 3 * 4 * 16, dtype=BF16)
    x = fused[..., :64].view(2, 6, 4, 16).transpose(1, 2)
    assert check(runner, x, random(6, 8)).transpose(1, 2).is_contiguous()
    assert check(runner, x.contiguous(), random(6, 8)).is_contiguous()


def test_tables_may_be_views_of_any_kind(runner):
    x, angles = random(2, 3, 6, 16).to(runner.device), random(1, 6, 8).to(runner.device)
    expected = rope(x, angles.cos(), angles.sin())
    doubled = torch.cat([angles, angles], -1)
    phases = torch.stack([angles.cos(), angles.sin()], -1)
    assert torch.equal(rope(x, doubled.cos()[..., :8], doubled.sin()[..., :8]), expected)
    assert torch.equal(rope(x, doubled.cos()[..., :8], angles.sin().expand(1, 6, 8)), expected)
    assert torch.equal(rope(x, *phases.expand(2, 6, 8, 2).unbind(-1)), expected)


def test_late_positions_keep_their_fp32_phases_in_a_bf16_model(runner):
    angles = torch.arange(2040, 2048).outer(10000 ** -(torch.arange(32) / 32))
    check(runner, random(1, 2, 8, 64, dtype=BF16), angles)


def test_mixed_dtypes_and_a_broadcast_gradient(runner):
    check(runner, random(1, 2, 3, 16), random(3, 8), table_dtype=BF16, upstream=torch.ones(()).expand(1, 2, 3, 16))
    check(runner, random(1, 2, 3, 16, dtype=BF16), random(3, 8), table_dtype=F16)


@pytest.mark.parametrize(
    ("shape", "pairs"), [((0, 2, 3, 8), 4), ((2, 0, 3, 8), 4), ((2, 2, 0, 8), 4), ((2, 2, 3, 8), 0)]
)
def test_nothing_to_turn(runner, shape, pairs):
    check(runner, random(*shape), random(shape[2], pairs))


def test_learned_angles_get_their_gradient(runner):
    inputs, upstream = [random(2, 3, 4, 10), random(4, 3, seed=1), random(4, 3, seed=2)], random(2, 3, 4, 10, seed=3)
    got = with_gradients(rope, inputs, upstream, runner.device)
    for result, expected in zip(got, in_float64(rope_oracle, inputs, upstream), strict=True):
        assert_rounded_once(result, expected, F32)


@pytest.mark.parametrize(
    ("x", "cos", "sin", "message"),
    [
        ((2, 4, 8), (4, 4), (4, 4), "batch, heads, length, width"),
        ((2, 3, 4, 8), (4, 8), (4, 8), "the first half"),
        ((2, 3, 4, 8), (5, 4), (5, 4), r"\[4, r/2\]"),
        ((2, 3, 4, 8), (3, 4, 4), (3, 4, 4), r"\[2, 4, r/2\]"),
        ((2, 3, 4, 8), (4, 4), (4, 2), "both"),
    ],
)
def test_wrong_shapes_are_explained(x, cos, sin, message):
    with pytest.raises(UsageError, match=message):
        rope(torch.ones(x), torch.ones(cos), torch.ones(sin))
