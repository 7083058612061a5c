import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.errors import UsageError
from tinsmith.ops import rms_norm

from support.rows import (
    BF16,
    F16,
    F32,
    assert_rounded_once,
    each_dtype,
    in_float64,
    random,
    rms_norm_oracle,
    with_gradients,
)


def check(runner, x, weight, upstream=None, **options):
    upstream = random(*x.shape, dtype=x.dtype, seed=9) if upstream is None else upstream
    got = with_gradients(functools.partial(rms_norm, **options), [x, weight], upstream, runner.device)
    exact = in_float64(functools.partial(rms_norm_oracle, **options), [x, weight], upstream)
    for result, expected, dtype in zip(got, exact, (x.dtype, x.dtype, weight.dtype), strict=True):
        assert_rounded_once(result, expected, dtype)


@each_dtype
def test_it_matches_float64(every_runner, dtype):
    with every_runner.running("rms_norm", "rms_norm_backward"):
        for width, weight_dtype in ((3, dtype), (64, F32), (131, dtype), (1024, dtype), (2056, F32)):
            x = random(2, 5, width, dtype=dtype, deviation=3)
            check(every_runner, x, random(width, dtype=weight_dtype, seed=1), eps=0.25, offset=1.0)


@pytest.mark.parametrize("width", [32, 33, 1025, 4096, 8191, 8192, 8193, 16392])
def test_widths_either_side_of_each_thread_count_and_tile(runner, width):
    check(runner, random(5, width, dtype=BF16), random(width, dtype=BF16, seed=1))


@given(st.integers(1, 40), st.integers(3, 150), st.integers(0, 8), st.booleans())
def test_any_shape_and_layout(runner, rows, width, gap, transposed):
    x = random(width, rows).t() if transposed else random(rows, width + gap)[:, gap:]
    check(runner, x, random(width, 2, seed=1)[:, 1], random(rows, width + 8, seed=2)[:, :width])


def test_the_weights_gradient_is_summed_in_fp32(runner):
    x = random(1, 16, dtype=BF16).expand(3001, 16)
    check(runner, x, random(16, dtype=BF16, seed=1), torch.ones((), dtype=BF16).expand(3001, 16))


def test_a_small_weight_survives_the_offset(runner):
    check(runner, random(4, 64, dtype=BF16), random(64, dtype=BF16, seed=1, deviation=1e-2), offset=1.0)


def test_squares_beyond_fp16_and_rows_of_zeros(runner):
    check(runner, random(4, 64, dtype=F16, deviation=1e4), random(64, dtype=F16, seed=1))
    check(runner, torch.zeros(4, 64), random(64))


def test_a_nan_stays_in_its_row(runner):
    x = random(9, 40)
    x[4, 39] = torch.nan
    output, gradient, _ = with_gradients(rms_norm, [x, random(40)], random(9, 40), runner.device)
    for result in (output, gradient):
        assert torch.equal(result.isnan(), (torch.arange(9) == 4)[:, None].expand(9, 40))


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F32, BF16), (BF16, F32), (BF16, F16)], ids=str)
def test_mixed_dtypes_under_autocast(runner, dtype, weight_dtype):
    with torch.autocast(runner.device.type, BF16):
        check(runner, random(3, 48, dtype=dtype), random(48, dtype=weight_dtype, seed=1))


def test_a_frozen_weight_leaves_the_other_gradient_as_it_is(runner):
    x, weight, upstream = random(11, 1032, dtype=BF16), random(1032, dtype=BF16), random(11, 1032, dtype=BF16, seed=1)
    frozen = with_gradients(functools.partial(rms_norm, weight=weight.to(runner.device)), [x], upstream, runner.device)
    assert torch.equal(frozen[1], with_gradients(rms_norm, [x, weight], upstream, runner.device)[1])


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0), (8,)])
def test_empty_tensors_and_a_lone_row(runner, shape):
    check(runner, random(*shape), random(shape[-1]))


@pytest.mark.parametrize(
    ("x", "weight", "eps", "message"),
    [
        (torch.ones(2, 8), torch.ones(4), 1e-6, "as long as the last axis"),
        (torch.ones(2, 8), torch.ones(2, 8), 1e-6, "a vector"),
        (torch.ones(2, 8), None, 1e-6, "got NoneType"),
        (torch.ones(2, 8, dtype=torch.int64), torch.ones(8), 1e-6, "int64"),
        (torch.ones(2, 8), torch.ones(8, device="meta"), 1e-6, "move it to cpu"),
        (torch.ones(2, 8), torch.ones(8), -1.0, "eps"),
    ],
)
def test_mistakes_are_explained(x, weight, eps, message):
    with pytest.raises(UsageError, match=message):
        rms_norm(x, weight, eps)
