"""Packing, unpacking and the products, on every back end, against a reader written from the format's description."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.native import library
from tinsmith.ops.quantization import (
    SCHEMES,
    QuantizedLayout,
    dequantize_weight,
    linear,
    quantize_weight,
    quantized_linear,
    quantized_matmul,
    weights,
)

from support.quantized_weights import each_scheme, nf4_levels, packed_on, read
from support.rows import BF16, F32, assert_rounded_once, each_dtype, in_float64, random, with_gradients
from support.runners import CPU, PORTABLE


def awkward(dtype):
    weight = random(45, 203) * torch.logspace(-3, 1, 45)[:, None]
    weight[2], weight[7], weight[20, 100], weight[30, :130] = 0, 0.3, -6e4, 1e-40
    if dtype != torch.float16:
        weight[11:22] *= 1e-33
        weight[40] *= 1e33
    return weight.to(dtype)


@each_scheme
@each_dtype
def test_every_back_end_packs_the_same_bytes(every_runner, scheme, dtype):
    with PORTABLE.running("quantize"):
        expected = quantize_weight(awkward(dtype), scheme)
    with every_runner.running("quantize"):
        assert torch.equal(quantize_weight(awkward(dtype), scheme, every_runner.device).cpu(), expected)


@each_scheme
def test_chunks_and_strides_change_no_byte(runner, scheme, monkeypatch):
    weight = awkward(BF16).to(runner.device)
    whole = quantize_weight(weight, scheme)
    monkeypatch.setattr(weights, "_CHUNK_GROUPS", 1)
    monkeypatch.setattr(weights, "_PORTABLE_CHUNK_GROUPS", 2)
    assert torch.equal(quantize_weight(weight.t().contiguous().t(), scheme), whole)
    assert torch.equal(quantize_weight(F.pad(weight.flatten(), (1, 0))[1:].view_as(weight), scheme), whole)


@given(st.integers(1, 40), st.integers(1, 300), st.integers(-25, 30), st.sampled_from(list(SCHEMES)))
def test_errors_are_bounded_by_each_blocks_peak(rows, columns, exponent, scheme):
    weight = random(rows, columns, seed=rows) * 10.0**exponent * (1 + 9 * torch.arange(rows)[:, None] / rows)
    packed = quantize_weight(weight, scheme)
    with PORTABLE.active():
        assert torch.equal(quantize_weight(weight, scheme), packed)
    exact, got = (F.pad(each.flatten(), (0, -weight.numel() % 64)).view(-1, 64) for each in (weight, read(packed)))
    half_widest_gap = {"int8": 0.5 / 127, "nf4": 0.152}[scheme]
    assert ((got - exact).abs().amax(1) <= 1.15 * half_widest_gap * exact.abs().amax(1)).all()


def test_nf4_is_small_and_closer_than_with_exact_peaks_for_scales():
    weight = random(200, 577)
    packed = quantize_weight(weight, "nf4")
    assert 8 * packed.nbytes / weight.numel() <= 4.15
    blocks, levels = weight.flatten()[: 1800 * 64].view(-1, 64, 1).double(), torch.from_numpy(nf4_levels())
    plain = (blocks - levels * blocks.abs().amax(1, keepdim=True)).square().amin(2).mean()
    assert (read(packed) - weight).square().mean() < 0.95 * plain


@each_scheme
def test_zeros_stay_zero_and_an_outlier_spares_its_neighbours(scheme):
    weight = random(32, 64)
    weight[3], weight[4, 7], weight[9, 9] = 0, 0, 1e6
    got = read(quantize_weight(weight, scheme))
    assert (got[weight == 0] == 0).all()
    assert got[9, 9] == pytest.approx(1e6, rel=0.01)
    assert (got - weight)[10:].norm() < {"int8": 0.007, "nf4": 0.1}[scheme] * weight[10:].norm()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3e38])
def test_a_weight_that_is_no_number_is_refused(runner, value):
    weight = random(40, 70)
    weight[39, 69] = value
    with pytest.raises(UsageError, match="NaN"):
        quantize_weight(weight.to(runner.device), "nf4")


@each_scheme
@each_dtype
def test_any_rectangle_unpacks(every_runner, scheme, dtype):
    for columns, rectangles in {200: [(0, 0, 50, 200), (3, 72, 40, 100)], 77: [(8, 0, 9, 77), (5, 3, 45, 70)]}.items():
        packed, packing = packed_on(every_runner, 50, columns, scheme)
        for row, column, height, width in rectangles:
            output = torch.full((height, width), torch.nan, dtype=dtype, device=packed.device)
            with every_runner.running("dequantize"):
                weights.dequantize_into(output, packed, packing, row, column, every_runner.backend)
            assert_rounded_once(output.cpu(), read(packed)[row:, column:][:height, :width], dtype)
        with PORTABLE.active():
            expected = dequantize_weight(packed.cpu(), packing, dtype)
        assert torch.equal(dequantize_weight(packed, packing, dtype).cpu(), expected)


@each_scheme
@each_dtype
def test_a_few_tokens_take_the_fused_kernel(every_runner, scheme, dtype):
    for tokens, rows, columns, offset in ((1, 17, 1120, 0), (4, 3, 96, 0), (3, 9, 203, 0), (2, 1, 64, 1), (1, 5, 1, 0)):
        packed, packing = packed_on(every_runner, rows, columns, scheme)
        x = random(tokens * columns + offset, dtype=dtype, seed=1).to(packed.device)[offset:].view(1, tokens, columns)
        bias = random(rows, dtype=dtype, seed=2).to(packed.device) if tokens > 1 else None
        with every_runner.running("quantized_matmul"):
            got = quantized_linear(x, packed, packing, bias).cpu()
        exact = F.linear(x.cpu().double(), read(packed), None if bias is None else bias.cpu().double())
        if every_runner.counted_as:
            assert_rounded_once(got, exact, dtype, size=4)
        else:  # which rounds the weight first
            torch.testing.assert_close(got.double(), exact, rtol=0, atol=8 * max(torch.finfo(dtype).eps, 1e-6))


@each_scheme
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_tiles_round_the_output_and_the_gradient_once(runner, scheme, dtype, monkeypatch):
    monkeypatch.setattr(linear, "_MOST_TILE_BYTES", 1)
    packed, packing = packed_on(runner, 300, 267, scheme)
    weight = dequantize_weight(packed, packing, dtype).cpu().double()
    inputs = [random(3, 2, 267, dtype=dtype).transpose(0, 1), random(300, dtype=dtype, seed=1)]
    upstream, before = random(2, 3, 300, dtype=dtype, seed=2), runner.launches("dequantize")
    got = with_gradients(lambda x, bias: quantized_linear(x, packed, packing, bias), inputs, upstream, runner.device)
    assert runner.launches("dequantize") - before == (6 if runner.counted_as else 0)
    for result, exact in zip(got, in_float64(lambda x, b: F.linear(x, weight, b), inputs, upstream), strict=True):
        assert_rounded_once(result, exact, dtype)
    total = inputs[0].contiguous().to(runner.device)
    quantized_matmul(upstream.to(runner.device), packed, packing, runner.backend, transposed=True, add_to=total)
    assert_rounded_once(total.cpu(), inputs[0].double() + upstream.double() @ weight, dtype)


def test_only_the_packed_weight_is_saved_and_backward_keeps_the_back_end(runner):
    packed, packing = packed_on(runner, 40, 64, "nf4")
    x, saved = random(9, 64).to(runner.device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = quantized_linear(x, packed, packing)
    assert [tensor.data_ptr() for tensor in saved] == [packed.data_ptr()]
    with runner.running("dequantize"), tinsmith.use_backend("torch" if runner.counted_as else "native"):
        output.sum().backward()


def test_autocast_and_empty_batches(runner):
    packed, packing = packed_on(runner, 40, 64, "int8")
    x, bias = random(9, 64).to(runner.device).requires_grad_(), random(40).to(runner.device)
    with torch.autocast(runner.device.type, BF16):
        output = quantized_linear(x, packed, packing, bias)
    assert torch.equal(output, quantized_linear(x.to(BF16), packed, packing, bias))
    assert (output.dtype, torch.autograd.grad(output.sum(), x)[0].dtype) == (BF16, F32)
    empty = quantized_linear(x[:0], packed, packing, bias)
    assert empty.shape == (0, 40)
    assert not torch.autograd.grad(empty.sum(), x)[0].any()


@pytest.mark.parametrize("tokens", [1, 6])
def test_the_op_is_registered_properly(tokens):
    packed, packing = packed_on(CPU, 10, 24, "nf4")
    arguments = (random(tokens, 24).requires_grad_(), packed, random(10).requires_grad_(), *packing, "auto")
    assert set(torch.library.opcheck(torch.ops.tinsmith.quantized_linear, arguments).values()) == {"SUCCESS"}


@each_scheme
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_nothing_would_break_on_mps(scheme, backend, monkeypatch):
    monkeypatch.setattr(linear, "_MOST_TILE_BYTES", 1)
    weight, bias = random(140, 133, dtype=BF16), random(140)
    with tinsmith.use_backend(backend), mps_audit() as report:
        packed = quantize_weight(weight, scheme)
        for tokens in (1, 7):
            x = torch.ones(tokens, 133, dtype=BF16, requires_grad=True)
            quantized_linear(x, packed, QuantizedLayout.of(packed), bias).sum().backward()
    assert not report.findings


def test_the_kernels_refuse_what_would_leave_their_buffers():
    packed, packing = packed_on(CPU, 10, 24, "nf4")
    kernels = library.ops()
    calls = [
        lambda: kernels.dequantize_kernel(packed, torch.empty(4, 24), *packing, 7, 0, False),
        lambda: kernels.dequantize_kernel(packed[:-1], torch.empty(4, 24), *packing, 0, 0, False),
        lambda: kernels.quantize_kernel(torch.empty(241), packed, *packing, 0, False),
        lambda: kernels.quantize_kernel(torch.empty(240), packed, *packing, -1, False),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, ValueError), match=r"must|wrong size"):
            call()
