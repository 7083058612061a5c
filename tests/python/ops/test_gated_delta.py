"""The gated delta rule, against a walk through the tokens in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.ops import causal_conv, gated_delta, gated_rms_norm
from tinsmith.ops.gated_delta import kernel

from support.rows import BF16, F32, assert_rounded_once, each_dtype, moved, random
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of

KERNELS = ("gated_delta", "gated_delta_backward")


def oracle(q, k, v, g, beta, state=None, *, segment_ids=None, scale=1.0, norm_eps=None):
    if norm_eps is not None:
        q, k = (x / (x.square().sum(-1, keepdim=True) + norm_eps).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state
    outputs = []
    for t in range(v.shape[1]):
        if segment_ids is not None and t:
            state = state * (segment_ids[:, t] == segment_ids[:, t - 1])[:, None, None, None]
        state = g[:, t, :, None, None].exp() * state
        update = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outputs.append(scale * torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, 1), state


def ours(q, k, v, g, beta, state=None, *, segment_ids=None, **options):
    segment_ids = None if segment_ids is None else segment_ids.to(v.device)
    return gated_delta(q, k, v, g, beta, state=state, segment_ids=segment_ids, return_state=True, **options)


def inputs(batch, length, key_heads, heads, key_width, value_width, dtype=F32, seed=0, decay=0.1):
    """q, k and v are parts of one tensor, as in a model."""
    widths = [key_heads * key_width, key_heads * key_width, heads * value_width]
    parts = random(batch, length, sum(widths), dtype=dtype, seed=seed, deviation=0.7 * key_width**-0.5).split(widths, 2)
    g, beta = random(2, batch, length, heads, seed=seed + 1)
    q, k, v = (x.unflatten(2, (count, -1)) for x, count in zip(parts, (key_heads, key_heads, heads), strict=True))
    return [q, k, v, -decay * g.exp(), beta.sigmoid()]


def results(function, tensors, device, dtype=None, **options):
    leaves = [moved(each.to(dtype or each.dtype), device).requires_grad_() for each in tensors]
    outputs = function(*leaves, **options)
    upstream = [random(*each.shape, dtype=BF16, seed=9).to(each) for each in outputs]
    return [each.detach().cpu() for each in (*outputs, *torch.autograd.grad(outputs, leaves, upstream))]


def assert_matches(runner, tensors, **options):
    with runner.running(*KERNELS):
        got = results(ours, tensors, runner.device, **options)
    exact = results(oracle, tensors, "cpu", torch.float64, **options)
    dtypes = [tensors[2].dtype, F32, *(each.dtype for each in tensors)]
    for result, expected, dtype in zip(got, exact, dtypes, strict=True):
        # A result is a chain of several sums, each with fp32's error, and its terms may cancel.
        assert_rounded_once(result, expected, dtype, size=5 * float(expected.abs().max()) + 0.1)


@each_dtype
def test_it_matches_float64(every_runner, dtype, monkeypatch):
    monkeypatch.setattr(kernel, "SPAN", 70 if every_runner is PORTABLE else 12)
    tensors = inputs(2, 150 if every_runner is PORTABLE else 29, 2, 4, 19, 24, dtype)
    segment_ids = torch.arange(tensors[0].shape[1]) // torch.tensor([[12], [7]]) % 2
    assert_matches(every_runner, tensors)
    assert_matches(every_runner, [*tensors, random(2, 4, 19, 24)], segment_ids=segment_ids, scale=0.3, norm_eps=1e-6)


@pytest.mark.parametrize("widths", [(128, 128), (96, 192), (64, 40), (256, 256), (1, 1)], ids=str)
def test_heads_of_any_width(runner, widths):
    assert_matches(runner, [*inputs(1, 11, 1, 2, *widths), random(1, 2, *widths)], norm_eps=0.01)


def test_chunks_match_float64(gpu_runner, monkeypatch):
    monkeypatch.setattr(kernel, "SPAN", 35)
    monkeypatch.setattr(kernel, "_goes_in_chunks", lambda v: True)
    batch, key_heads = (1, 1) if gpu_runner.slow else (2, 3)
    tensors = inputs(batch, 39, key_heads, 2 * key_heads, 128, 128, BF16)
    segment_ids = torch.arange(39) // torch.tensor([[21], [16]])[:batch]
    state = random(batch, 2 * key_heads, 128, 128)
    assert_matches(gpu_runner, [*tensors, state], segment_ids=segment_ids, scale=0.3, norm_eps=0.0)
    before = gpu_runner.launches("gated_delta")
    assert_matches(gpu_runner, inputs(1, 17, 1, 1, 128, 128, BF16))
    assert gpu_runner.launches("gated_delta") == before + 2  # token by token, it takes three


@pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of, indirect=True)
def test_a_long_row_keeps_its_precision_at_any_decay(runner):
    q, k, v, g, beta = inputs(1, 1100, 1, 4, 16, 16, decay=1.0)
    tensors = [q, k, v, g.clamp(-2, -0.5) * torch.tensor([1e-4, 0.01, 1.0, 12.0]), beta]
    with runner.running(*KERNELS):
        got = results(lambda *each: ours(*each, norm_eps=1e-6)[:1], tensors, runner.device)
    exact = results(lambda *each: oracle(*each, norm_eps=1e-6)[:1], tensors, "cpu", torch.float64)
    for index in (0, 3, 4, 5):  # for each head by itself: the last one's gradient of g is a thousandth of the others'
        error = (got[index] - exact[index]).transpose(0, 2).flatten(1).norm(dim=1)
        assert (error <= 2e-5 * exact[index].transpose(0, 2).flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("runner", [CPU, *REAL_GPUS], ids=name_of, indirect=True)
def test_a_long_row_of_bf16_keeps_the_precision_of_fp32(runner):
    q, k, v, g, beta = inputs(1, 40 if runner is CPU else 1100, 2, 4, 128, 128, BF16, decay=1.0)
    tensors = [q, k, v, g.clamp(-2, -0.5) * torch.tensor([1e-4, 0.01, 1.0, 12.0]), beta]
    with runner.running(*KERNELS):
        got = results(lambda *each: ours(*each, norm_eps=1e-6)[:1], tensors, runner.device)
    exact = results(lambda *each: oracle(*each, norm_eps=1e-6)[:1], tensors, "cpu", torch.float64)
    for result, expected in zip(got[:4], exact[:4], strict=True):
        assert (result == expected.to(BF16)).float().mean() > 0.99
    for result, expected in zip(got[4:], exact[4:], strict=True):
        assert ((result - expected).norm(dim=1) <= 2e-5 * expected.norm(dim=1)).all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 2), st.integers(1, 40), st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.data())
def test_any_shape_and_samples(batch, length, served, key_width, value_width, data):
    tensors = inputs(batch, length, 2, 2 * served, key_width, value_width, seed=length)
    ids = data.draw(st.lists(st.sampled_from([0, 0, 0, 1, 2**40]), min_size=batch * length, max_size=batch * length))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "SPAN", data.draw(st.integers(1, 50)))
        for runner in (CPU, PORTABLE, *REAL_GPUS):
            assert_matches(runner, tensors, segment_ids=torch.tensor(ids).view(batch, length), norm_eps=0.1)


def test_no_gradient_crosses_between_samples(runner):
    leaves = [each.to(runner.device).requires_grad_() for each in inputs(1, 20, 1, 2, 8, 8)]
    segment_ids = (torch.arange(20, device=runner.device)[None] >= 9).int()
    output = gated_delta(*leaves, segment_ids=segment_ids)
    for grad in torch.autograd.grad(output[:, 9:].square().sum(), leaves):
        assert not grad[:, :9].any()
        assert grad[:, 10:].all()


def test_decoding_goes_on_from_the_state(runner):
    tensors = inputs(2, 9, 1, 2, 16, 8, BF16)
    with runner.running("gated_delta"), torch.no_grad():
        output, state = ours(*(each[:, :6].to(runner.device) for each in tensors))
        for token in range(6, 9):
            step, state = ours(*(each[:, token : token + 1].to(runner.device) for each in tensors), state)
            output = torch.cat([output, step], 1)
    exact = oracle(*(each.double() for each in tensors))
    assert_rounded_once(output.cpu(), exact[0], BF16)
    assert_rounded_once(state.cpu(), exact[1], F32)


def test_a_decay_of_zero_clears_the_state(runner):
    tensors = inputs(1, 10, 1, 1, 8, 8)
    tensors[3][0, 4] = -torch.inf
    assert_matches(runner, tensors)


def test_no_tokens_leave_the_state_as_it_is(runner):
    state = random(2, 2, 4, 3).to(runner.device).requires_grad_()
    output, after = ours(*(each[:, :0].to(runner.device) for each in inputs(2, 1, 1, 2, 4, 3)), state)
    assert output.shape == (2, 0, 2, 3)
    assert after.equal(state)
    assert torch.autograd.grad(after.sum(), state)[0].eq(1).all()


def test_float64_and_wider_heads_take_the_portable_path():
    for tensors in (inputs(1, 5, 1, 1, 4, 4), inputs(1, 5, 1, 1, 4, 300)):
        got, exact = (results(function, tensors, "cpu", torch.float64) for function in (ours, oracle))
        torch.testing.assert_close(got, exact)
    torch.testing.assert_close(results(ours, tensors, "cpu"), [each.float() for each in exact], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of, indirect=True)
def test_it_is_a_proper_torch_op(runner):
    leaves = [each.to(runner.device).requires_grad_() for each in (*inputs(1, 5, 1, 2, 4, 4), random(1, 2, 4, 4))]
    checks = torch.library.opcheck(torch.ops.tinsmith.gated_delta, (*leaves, None, 0.5, 1e-6, runner.backend))
    assert set(checks.values()) == {"SUCCESS"}


def test_the_layers_ops_compile_without_a_break_at_any_length():
    def layer(x, taps, gates):
        q, k, v = causal_conv(x, taps, activation="silu", segment_ids=(gates[..., 0] > 1).cumsum(1)).chunk(3, 2)
        read = gated_delta(q[:, :, None], k[:, :, None], v[:, :, None], -gates.exp(), gates.sigmoid(), norm_eps=1e-6)
        return gated_rms_norm(read[:, :, 0], v, taps[:8, 0]).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in (3, 20, 1100):
        leaves = [each.requires_grad_() for each in (random(1, length, 24), random(24, 4), random(1, length, 1))]
        with CPU.running(*KERNELS, "causal_conv_backward", "gated_rms_norm_backward"):
            got = torch.autograd.grad(compiled(*leaves), leaves)
        torch.testing.assert_close(got, torch.autograd.grad(layer(*leaves), leaves))


@pytest.mark.parametrize("runner", [CPU, PORTABLE], ids=name_of, indirect=True)
def test_it_passes_the_mps_audit_and_ignores_autocast(runner):
    tensors, segment_ids = inputs(1, 70, 1, 2, 8, 8), torch.arange(70)[None] // 9
    with mps_audit(), torch.autocast("cpu", BF16):
        got = results(ours, tensors, "cpu", segment_ids=segment_ids, norm_eps=1e-6)
    assert all(map(torch.equal, got, results(ours, tensors, "cpu", segment_ids=segment_ids, norm_eps=1e-6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(1, 3, 2, 5)}, "q like k"),
        ({"v": torch.ones(1, 3, 3, 4)}, "multiple of their heads"),
        ({"v": torch.ones(1, 3, 2, 4, dtype=BF16)}, "one dtype"),
        ({"g": torch.ones(1, 3)}, "g and beta must be"),
        ({"state": torch.ones(1, 2, 4, 5)}, "state must be"),
        ({"segment_ids": torch.ones(1, 3)}, "segment_ids must be integers"),
        ({"norm_eps": -1.0}, "not negative"),
    ],
)
def test_misfits_are_refused(change, message):
    arguments = dict(zip(["q", "k", "v", "g", "beta"], inputs(1, 3, 2, 2, 4, 4), strict=True))
    with pytest.raises(UsageError, match=message):
        gated_delta(**arguments | change)
