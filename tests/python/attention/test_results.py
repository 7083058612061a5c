"""Outputs and gradients against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.ops import attention

from support.attention import assert_near, check, heads, random, stored_scores, with_gradients

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LENGTH = 290  # past a tile of every path
POSITIONS = torch.arange(LENGTH)

MASKS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 37},
    "cap": {"causal": True, "softcap": 1.5, "scale": 0.7},
    "negative scale": {"causal": True, "scale": -0.3},
    "padding": {"key_padding_mask": torch.stack([POSITIONS < 101, POSITIONS >= 260])},
    "left padding": {"causal": True, "key_padding_mask": torch.stack([POSITIONS >= 3, POSITIONS >= 260]).long()},
    "holes": {"causal": True, "key_padding_mask": random(2, LENGTH) > 0},
    "packed": {"causal": True, "segment_ids": torch.stack([POSITIONS // 130, -(POSITIONS // 7)])},
    "interleaved": {"segment_ids": (POSITIONS % 3)[None]},
    "bias": {"bias": random(2, 2, LENGTH, LENGTH)},
    "bias by head and key": {"causal": True, "bias": random(2, 1, LENGTH, dtype=torch.bfloat16)},
    "transposed bias that hides": {"bias": random(LENGTH, LENGTH).masked_fill(POSITIONS % 5 == 0, -math.inf).t()},
}


@pytest.mark.parametrize("mask", MASKS)
def test_each_mask(path, mask):
    check(path.device, heads(LENGTH, key_count=1), **MASKS[mask])


def test_gradients_may_lie_differently_from_call_to_call(quick_path):
    """As in Flux, some of whose blocks join the output to an MLP's."""
    tensors = [
        each.transpose(1, 2).contiguous().transpose(1, 2) for each in heads(384, width=128, dtype=torch.bfloat16)
    ]
    expected = with_gradients(stored_scores, tensors, dtype=torch.float64)
    for others in (3, 0, 1):

        def joined(*inputs, others=others):
            output = attention(*inputs).transpose(1, 2)
            wide = torch.cat([output, *[torch.zeros_like(output)] * others], 2).flatten(2)
            return wide[..., :256].unflatten(2, (2, 128)).transpose(1, 2)

        assert_near(with_gradients(joined, tensors, quick_path.device), expected, torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (dtype, width)
        for dtype, widths in zip(DTYPES, [(8, 128, 136, 504), (64, 72, 256, 512), (40, 96, 248, 264)], strict=True)
        for width in widths
    ],
    ids=str,
)
def test_each_dtype_and_width(path, dtype, width):
    check(path.device, heads(70, batch=1, key_count=1, width=width, dtype=dtype), causal=True)
    check(path.device, heads(1, 150, batch=1, width=width, dtype=dtype), bias=random(150, dtype=dtype))


@pytest.mark.parametrize(("width", "value_width"), [(24, 40), (192, 128), (16, 200), (512, 24), (72, 392)])
def test_values_of_another_width(path, width, value_width):
    check(path.device, heads(33, 50, batch=1, width=width, value_width=value_width, dtype=torch.bfloat16))


@pytest.mark.parametrize("edge", [8, 16, 32, 64, 128, 256])
def test_lengths_and_windows_around_each_tile(path, edge):
    for length in (edge - 1, edge, edge + 1):
        check(path.device, heads(length, batch=1, count=1, dtype=torch.float16), causal=True)
        check(path.device, heads(40, 300, batch=1, count=1, dtype=torch.float16), causal=True, window=length)


@st.composite
def calls(draw):
    keys = draw(st.integers(1, 200))
    queries = draw(st.sampled_from([1, 3, keys]) | st.integers(1, 150))
    batch, key_count, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 7]))
    noise = random(3, batch, keys, seed=draw(st.integers(0, 99)))
    options = {"causal": draw(st.booleans()), "softcap": draw(st.none() | st.floats(0.5, 50))}
    if options["causal"]:
        options["window"] = draw(st.none() | st.integers(1, keys + 1))
    if draw(st.booleans()):
        options["key_padding_mask"] = noise[0].cumsum(1) > -1
    if queries <= keys and draw(st.booleans()):
        options["segment_ids"] = (noise[1] > 1.8).cumsum(1)
    if draw(st.booleans()):
        options["bias"] = random(
            *(draw(st.sampled_from([1, size])) for size in (batch, key_count * group, queries, keys))
        )
    if draw(st.booleans()):
        options["sinks"] = (3 * random(key_count * group, seed=5)).requires_grad_()
    dtype = draw(st.sampled_from(DTYPES))
    return heads(queries, keys, batch=batch, count=key_count * group, key_count=key_count, dtype=dtype), options


@given(calls())
def test_any_combination(path, call):
    check(path.device, call[0], **call[1])


def test_more_heads_than_one_bundle_or_chunk(path):
    check(path.device, heads(130, batch=3, count=7, width=8, dtype=torch.bfloat16), causal=True)
    check(path.device, heads(1, 40, batch=1, count=40, key_count=2))


@pytest.mark.parametrize(
    "view",
    [
        lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: torch.cat([tensor, tensor], 3)[..., 3:19],
        lambda tensor: torch.cat([tensor, tensor[..., :1]], 3)[..., :16],
        lambda tensor: tensor[:1].expand(2, -1, -1, -1),
        lambda tensor: tensor.repeat_interleave(2, 2)[:, :, ::2],
    ],
    ids=["tokens outside heads", "columns", "misaligned", "odd pitch", "expanded", "every other token"],
)
def test_strided_inputs_and_output_gradients(path, view):
    def viewed(function):
        return lambda *tensors: view(function(*map(view, tensors), causal=True))

    tensors = heads(45, dtype=torch.float16)
    expected = with_gradients(viewed(stored_scores), tensors, dtype=torch.float64)
    assert_near(with_gradients(viewed(attention), tensors, path.device), expected, torch.float16)


@pytest.mark.parametrize("options", [{}, {"window": 130}, {"window": 3, "softcap": 2.0}], ids=str)
def test_cached_decoding_equals_the_full_pass(path, options):
    tensors = heads(400, batch=1, count=4, key_count=2)
    full = stored_scores(*(tensor.double() for tensor in tensors), causal=True, **options)
    q, k, v = (tensor.to(path.device) for tensor in tensors)
    for count, stop in [(1, 1), (1, 5), (1, 127), (1, 128), (1, 129), (1, 256), (1, 257), (4, 400), (9, 400)]:
        got = attention(q[:, :, stop - count : stop], k[:, :, :stop], v[:, :, :stop], causal=True, **options)
        assert_near([got.cpu()], [full[:, :, stop - count : stop]], torch.float32)


def test_packed_samples_equal_the_samples_apart(path):
    def apart(*tensors):
        pieces = zip(*(tensor.split([50, 1, 149], 2) for tensor in tensors), strict=True)
        return torch.cat([stored_scores(*piece, causal=True) for piece in pieces], 2)

    tensors = heads(200, batch=1)
    ids = torch.tensor([[4] * 50 + [9] + [2] * 149])
    got = with_gradients(attention, tensors, path.device, causal=True, segment_ids=ids)
    assert_near(got, with_gradients(apart, tensors, dtype=torch.float64), torch.float32)


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_leaks_from_padding(path, poison, causal, queries):
    clean = heads(queries, 150, batch=3, dtype=torch.bfloat16)
    present = torch.stack([(POSITIONS[:150] >= 70) & (POSITIONS[:150] != 99), POSITIONS[:150] < 9, POSITIONS[:150] < 0])
    options = {"causal": causal, "key_padding_mask": present}
    expected = with_gradients(stored_scores, clean, dtype=torch.float64, **options)
    blind = (expected[0] == 0).all(3, keepdim=True)
    absent = ~present[:, None, :, None]
    dirty = [tensor.masked_fill(mask, poison) for tensor, mask in zip(clean, [blind, absent, absent], strict=True)]
    got = with_gradients(attention, dirty, path.device, **options)
    assert_near(got, expected, torch.bfloat16)
    for result, mask in zip(got, [blind, blind, absent, absent], strict=True):
        assert not result.masked_select(mask).any()


def test_nothing_leaks_from_before_the_window(path):
    q, k, v = heads(20, 100)
    expected = with_gradients(stored_scores, [q, k, v], dtype=torch.float64, causal=True, window=10)
    k[:, :, :71], v[:, :, :71] = math.nan, math.nan
    assert_near(with_gradients(attention, [q, k, v], path.device, causal=True, window=10), expected, torch.float32)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("which", range(3))
def test_a_nan_that_is_seen_is_not_hidden(path, which, queries):
    tensors = heads(queries, 30, dtype=torch.bfloat16)
    tensors[which][0, 0, 0, 0] = math.nan
    output = attention(*(tensor.to(path.device) for tensor in tensors), softcap=30.0)
    assert output[0, 0, 0, 0].isnan()
    assert output[1].isfinite().all()


def test_scores_far_apart(path):
    q, k, v = heads(100, dtype=torch.bfloat16)
    check(path.device, [q * 4, k * 4, v], causal=True, scale=1.0)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_row_with_the_least_finite_bias_is_an_even_mean(path, queries):
    bias = torch.zeros(queries, 150).index_fill(0, torch.tensor(0), torch.finfo(torch.float32).min)
    check(path.device, heads(queries, 150), bias=bias, softcap=30.0)


def test_scores_of_more_than_2_to_the_32_bytes(quick_path):
    """The oracle takes a sample of the queries, and the others get no gradient. On a CPU a window keeps it quick."""
    length, window = 47000, 9 if quick_path.device.type == "cpu" else None
    assert length * length * 2 > 2**32
    tensors = heads(length, batch=1, count=1, width=8, dtype=torch.bfloat16)
    rows = torch.tensor([0, 255, 23456, 32768, 46341, length - 1])
    ages = rows[:, None] - torch.arange(length)
    bias = torch.zeros(ages.shape).masked_fill((ages < 0) | (ages >= (window or length)), -math.inf)
    got = with_gradients(
        lambda *qkv: attention(*qkv, causal=True, window=window, scale=2.0)[:, :, rows], tensors, quick_path.device
    )
    expected = with_gradients(
        lambda q, k, v: stored_scores(q[:, :, rows], k, v, bias=bias, scale=2.0), tensors, dtype=torch.float64
    )
    assert_near(got, expected, torch.bfloat16)
