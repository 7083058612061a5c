"""The matmul of Hopper's warpgroups, against float64. Other GPUs and the emulator run it in small tiles."""

import pytest

import tinsmith
from tinsmith.native import library
from tinsmith.nn.frozen_linear import AdapterWeights, FrozenLinear
from tinsmith.ops.experts import quantized_expert_matmul, sort_pairs
from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight, quantize_weight, quantized_linear, warpgroups

from support.rows import BF16, F16, assert_rounded_once, in_float64, random, with_gradients

each_narrow_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


@pytest.fixture(autouse=True)
def _warpgroups_at_any_size(monkeypatch):
    monkeypatch.setattr(warpgroups, "has_warpgroups", lambda device: True)
    monkeypatch.setattr(warpgroups, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(warpgroups, "_LEAST_SPLIT_DEPTH", 128)


def weights(rows, columns, dtype):
    """The bytes, their layout, and what they stand for."""
    with tinsmith.use_backend("native"):
        quantized = quantize_weight(random(rows, columns, dtype=dtype, seed=1, deviation=columns**-0.5), "nf4")
        layout = QuantizedLayout.of(quantized)
        return quantized, layout, dequantize_weight(quantized, layout, dtype).double()


@each_narrow_dtype
def test_a_layer_and_its_lora_are_rounded_once(gpu_runner, dtype):
    sizes = [(35, 320, 64, 8)] if gpu_runner.slow else [(1, 64, 64, 8), (333, 704, 448, 16), (500, 448, 8256, 64)]
    for tokens, depth, width, rank in sizes:
        quantized, layout, weight = weights(width, depth, dtype)
        # Small integers, so that the adapter's hidden activation and its gradient are not rounded.
        shapes = (tokens, depth), (rank, depth), (width, rank), (tokens, width)
        x, lora_a, lora_b, upstream = (
            random(*shape, seed=seed, deviation=0.3).round().to(dtype) for seed, shape in enumerate(shapes)
        )
        bias = random(width, dtype=dtype)

        def layer(x, lora_a, lora_b, quantized=quantized, layout=layout, bias=bias):
            parts = quantized.to(x.device), layout, bias.to(x.device), AdapterWeights(lora_a, None, lora_b)
            return FrozenLinear(*parts, 0.75, dtype, gpu_runner.backend)(x)

        def oracle(x, lora_a, lora_b, weight=weight, bias=bias):
            return x @ weight.T + bias + 0.75 * x @ lora_a.T @ lora_b.T

        before = gpu_runner.launches("dequantize")
        with gpu_runner.running("warpgroup_matmul"):
            got = with_gradients(layer, [x, lora_a, lora_b], upstream, gpu_runner.device)
        assert gpu_runner.launches("dequantize") == before
        for result, expected in zip(got, in_float64(oracle, [x, lora_a, lora_b], upstream), strict=True):
            assert_rounded_once(result, expected, dtype)


def test_a_layer_without_an_adapter_is_rounded_once(gpu_runner):
    quantized, layout, weight = weights(192, 256, BF16)
    x, upstream, bias = (random(*shape, dtype=BF16) for shape in ((2, 9, 256), (2, 9, 192), (192,)))
    parts = quantized.to(gpu_runner.device), layout, bias.to(gpu_runner.device)
    with gpu_runner.running("warpgroup_matmul"):
        got = with_gradients(lambda x: quantized_linear(x, *parts), [x], upstream, gpu_runner.device)
    for result, expected in zip(got, in_float64(lambda x: x @ weight.T + bias, [x], upstream), strict=True):
        assert_rounded_once(result, expected, BF16)


@each_narrow_dtype
def test_experts_are_rounded_once(gpu_runner, dtype):
    tokens, experts, depth, width = (30, 3, 64, 128) if gpu_runner.slow else (500, 6, 448, 320)
    quantized, layout, weight = weights(experts * width, depth, dtype)
    indices = (random(tokens, 2).abs() ** 2).long().clamp(max=experts)  # the last names none
    x, upstream = random(tokens, 2, depth, dtype=dtype), random(tokens, 2, width, dtype=dtype, seed=2)
    bias = random(experts, width, dtype=dtype, seed=3)

    def ours(x):
        routing = sort_pairs(indices.to(x.device), experts)
        return quantized_expert_matmul(x, routing, quantized.to(x.device), layout, bias.to(x.device))

    def oracle(x):
        parts = enumerate(weight.chunk(experts))
        return sum((indices == each)[..., None] * (x @ matrix.T + bias[each]) for each, matrix in parts)

    before = gpu_runner.launches("expert_matmul")
    with gpu_runner.running("warpgroup_matmul"):
        got = with_gradients(ours, [x], upstream, gpu_runner.device)
    assert gpu_runner.launches("expert_matmul") == before
    for result, expected in zip(got, in_float64(oracle, [x], upstream), strict=True):
        assert_rounded_once(result, expected, dtype)


def test_what_does_not_suit_goes_another_way(gpu_runner):
    quantized = weights(64, 64, BF16)[0].to(gpu_runner.device)
    flat = random(64 * 64 + 4, dtype=BF16).to(gpu_runner.device)
    x, output = flat[:-4].view(64, 64), flat.new_empty(64, 64)

    def serves(x=x, bits=4, **options):
        return warpgroups.matmul_in_warpgroups(
            output, x, quantized, bits, gpu_runner.backend, transposed=False, **options
        )

    assert serves()
    assert not serves(bits=8)
    assert not any(map(serves, (x.t(), x.float(), flat[4:].view(64, 64))))
    assert not serves(lora=(x[:, :12].contiguous(), x[:, :12].contiguous(), 1.0))
    emulate = gpu_runner.backend == "emulator"
    with pytest.raises((RuntimeError, ValueError), match="the quantized weight"):
        library.ops().warpgroup_matmul_kernel(
            x, None, quantized[:-16], None, None, None, None, output, 1, True, 0.0, emulate
        )
