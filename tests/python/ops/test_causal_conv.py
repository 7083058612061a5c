"""The causal convolution, against torch's conv1d on each sample in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.ops import causal_conv

from support.rows import BF16, F32, assert_rounded_once, each_dtype, in_float64, random, with_gradients
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of


def oracle(x, weight, bias=None, activation=None, segment_ids=None):
    rows = []
    for row, ids in zip(x, torch.zeros(x.shape[:2]) if segment_ids is None else segment_ids, strict=True):
        samples = row.t().split([len(list(run)) for _, run in itertools.groupby(ids.tolist())], 1)
        padded = [F.pad(each, (weight.shape[1] - 1, 0)) for each in samples]
        rows.append(torch.cat([F.conv1d(each, weight[:, None], bias, groups=len(weight)) for each in padded], 1).t())
    return F.silu(torch.stack(rows)) if activation else torch.stack(rows)


def assert_matches(runner, tensors, activation=None, segment_ids=None):
    upstream = random(*tensors[0].shape, dtype=tensors[0].dtype, seed=5)
    options = {"activation": activation, "segment_ids": None if segment_ids is None else segment_ids.to(runner.device)}
    with runner.running("causal_conv", "causal_conv_backward"):
        got = with_gradients(lambda *each: causal_conv(*each, **options), tensors, upstream, runner.device)
    exact = in_float64(lambda *each: oracle(*each, activation=activation, segment_ids=segment_ids), tensors, upstream)
    for result, expected, like in zip(got, exact, [tensors[0], *tensors], strict=True):
        assert_rounded_once(result, expected, like.dtype, size=float(expected.abs().max()) + 3)


@each_dtype
def test_it_matches_float64(every_runner, dtype):
    x, weight, bias = random(2, 131, 50, dtype=dtype)[..., 5:], random(45, 4, dtype=dtype), random(45, dtype=dtype)
    assert_matches(every_runner, [x, weight, bias], "silu", torch.arange(131) // torch.tensor([[64], [3]]) % 2)
    assert_matches(every_runner, [random(1, 45, 66, dtype=dtype).mT, random(45, 3)])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 2), st.integers(1, 140), st.integers(1, 40), st.integers(1, 4), st.integers(0, 99))
def test_any_shape_and_samples(batch, length, channels, taps, seed):
    segment_ids = (random(batch, length, seed=seed) > seed / 40).cumsum(1) % 2
    tensors = [random(batch, length, channels, seed=seed), random(channels, taps), random(channels)][: 2 + seed % 2]
    for runner in (CPU, PORTABLE, *REAL_GPUS):
        assert_matches(runner, tensors, "silu" if seed % 3 else None, segment_ids)


def test_nothing_crosses_between_samples(runner):
    x = random(1, 9, 4).index_fill(1, torch.tensor(3), torch.nan).to(runner.device)
    output = causal_conv(x, x.new_ones(4, 4), segment_ids=torch.arange(9, device=x.device)[None] // 4)
    assert output.isnan().any(2).tolist() == [[token == 3 for token in range(9)]]


@pytest.mark.parametrize("kept", [3, 4])
def test_decoding_moves_the_state_on(runner, kept):
    x, weight = random(2, 80, 35, dtype=BF16), random(35, 4, dtype=BF16)
    state = torch.zeros(2, 35, kept, dtype=BF16, device=runner.device)
    with runner.running("causal_conv"):
        parts = x.to(runner.device).split([2, 1, 70, 1, 1, 5], 1)
        outputs = [causal_conv(each, weight.to(runner.device), activation="silu", state=state) for each in parts]
    assert_rounded_once(torch.cat(outputs, 1).cpu(), oracle(x.double(), weight.double(), activation="silu"), BF16)
    assert state.cpu().equal(x[:, -kept:].mT)


def test_more_taps_take_the_portable_path():
    x, weight = random(2, 20, 5), random(5, 7)
    assert_rounded_once(causal_conv(x, weight), oracle(x.double(), weight.double()), F32)


def test_no_tokens_give_gradients_of_zero(runner):
    x = random(2, 0, 5)
    *_, grad_weight, grad_bias = with_gradients(causal_conv, [x, random(5, 4), random(5)], x, runner.device)
    assert not grad_weight.any()
    assert not grad_bias.any()


@pytest.mark.parametrize("runner", [CPU, PORTABLE], ids=name_of, indirect=True)
def test_it_is_a_proper_torch_op_and_passes_the_mps_audit(runner):
    leaves = [each.requires_grad_() for each in (random(2, 6, 5), random(5, 4), random(5))]
    segments = torch.arange(12, dtype=torch.int32).view(2, 6) // 4
    checks = torch.library.opcheck(torch.ops.tinsmith.causal_conv, (*leaves, segments, True, runner.backend))
    assert set(checks.values()) == {"SUCCESS"}
    with mps_audit():
        causal_conv(*leaves, activation="silu", segment_ids=segments.long()).sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(5, 1, 4)}, r"weight \[channels, taps\]"),
        ({"bias": torch.ones(4)}, "one for each channel"),
        ({"activation": "gelu"}, "'silu' or None"),
        ({"segment_ids": torch.ones(6, dtype=torch.int32)}, "segment_ids must be"),
        ({"state": torch.ones(1, 5, 2)}, "3 or more"),
        ({"state": torch.ones(1, 5, 3), "bias": torch.ones(5, requires_grad=True)}, "for decoding"),
    ],
)
def test_misfits_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        causal_conv(**{"x": torch.ones(1, 6, 5), "weight": torch.ones(5, 4)} | change)
