"""The ops of a mixture of experts, against loops in float64."""

import math
import random as stdlib_random

import pytest
import torch
import torch.nn.functional as F

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.native import library
from tinsmith.ops.experts import Gate, combine, cpu_loop, expert_glu, expert_matmul, quantized_expert_matmul, sort_pairs
from tinsmith.ops.experts.glu import GELU_GATE
from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight, quantize_weight

from support.rows import BF16, F16, F32, assert_rounded_once, each_dtype, in_float64, random, with_gradients
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of

without_emulator = pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of, indirect=True)


@pytest.fixture(autouse=True)
def _kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(cpu_loop, "_LEAST_PRODUCTS", math.inf)


def indices_for(tokens, choices, experts, seed=0):
    """Skewed, so that some experts have several tiles and some have nothing. A few name no expert."""
    uniform = torch.rand(tokens, choices, generator=torch.Generator().manual_seed(seed))
    return torch.where(uniform > 0.97, experts, (uniform**3 * experts).long())


def matmul_oracle(x, indices, weight, bias):
    rows = x if x.dim() == 3 else x.unsqueeze(1).expand(-1, indices.shape[1], -1)
    outputs = [(indices == each).unsqueeze(2) * F.linear(rows, weight[each], bias[each]) for each in range(len(weight))]
    return sum(outputs)


def assert_matches(got, exact, dtype, depth, roundings=1):
    """A sum's error is that of its terms' size, however small the sum is."""
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    eps = torch.finfo(dtype).eps
    slack = (3e-6 * depth**0.5 + (roundings - 1) * eps / 2) * max(1.0, float(exact.abs().max()))
    torch.testing.assert_close(got.double(), exact, rtol=eps / 2, atol=slack)


def test_the_sort_is_stable(runner):
    for seed, (tokens, choices, experts) in enumerate([(1, 1, 1), (1, 8, 9), (130, 2, 3), (333, 3, 7)]):
        indices = indices_for(tokens, choices, experts, seed)
        indices[0, 0] = -1
        with runner.running("expert_sort"):
            words = sort_pairs(indices.int().to(runner.device), experts).words.tolist()
        named = [each if 0 <= each < experts else experts for each in indices.flatten().tolist()]
        assert words[: experts + 2] == [sum(each < expert for each in named) for expert in range(experts + 2)]
        assert words[experts + 2 :] == sorted(range(len(named)), key=named.__getitem__)


def check_matmul(
    runner,
    dtype,
    tokens,
    choices,
    experts,
    depth,
    width,
    *,
    shared,
    flipped,
    scheme=None,
    seed=0,
    kernels=("expert_matmul", "expert_gradient"),
):
    indices = indices_for(tokens, choices, experts, seed)
    x = random(*((tokens, depth) if shared else (tokens, choices, depth)), dtype=dtype, seed=seed)
    weight = random(experts, width, depth, dtype=dtype, seed=1, deviation=depth**-0.5)
    bias, upstream = random(experts, width, dtype=dtype, seed=2), random(tokens, choices, width, dtype=dtype, seed=3)
    with runner.running(*kernels):
        routing = sort_pairs(indices.to(runner.device), experts)
        if scheme is None:
            inputs = [x, bias, weight.mT.contiguous().mT if flipped else weight]
            got = with_gradients(lambda x, b, w: expert_matmul(x, routing, w, b), inputs, upstream, runner.device)
        else:
            with tinsmith.use_backend("native"):
                quantized = quantize_weight(weight.flatten(0, 1), scheme)
                layout = QuantizedLayout.of(quantized)
                weight = dequantize_weight(quantized, layout, dtype).view_as(weight)
            moved = quantized.to(runner.device)
            got = with_gradients(
                lambda x, b: quantized_expert_matmul(x, routing, moved, layout, b), [x, bias], upstream, runner.device
            )
    exact = in_float64(lambda x, b, w: matmul_oracle(x, indices, w, b), [x, bias, weight], upstream)
    is_decoded = tokens * choices <= 2 * experts or any(
        0 < (indices == each).sum() % 128 <= 4 for each in range(experts)
    )
    # For a few pairs the weight is not rounded, and a token's gradient is a sum of its pairs' rounded ones.
    roundings = (1 + (scheme is not None and is_decoded), 1 + shared, 1, 1)
    for result, expected, terms, count in zip(got, exact, (depth, width, tokens, tokens), roundings, strict=False):
        assert_matches(result, expected, dtype, terms, count)


@pytest.mark.parametrize(("dtype", "scheme"), [(F32, None), (BF16, "nf4"), (F16, "int8")], ids=str)
def test_the_matmul_and_its_gradients_match_float64(every_runner, dtype, scheme):
    sizes = (50, 2, 3, 64, 72) if every_runner.backend == "emulator" else (170, 3, 5, 288, 264)
    check_matmul(every_runner, dtype, *sizes, shared=True, flipped=False, scheme=scheme)
    check_matmul(every_runner, dtype, 2, 2, 4, 96, 24, shared=False, flipped=True, scheme=scheme)


def test_the_matmul_takes_any_sizes(runner):
    draw = stdlib_random.Random(0)
    for seed in range(4 if runner.backend == "emulator" else 30):
        most = 70 if runner.backend == "emulator" else 300
        sizes = [draw.randint(1, limit) for limit in (draw.choice([3, most]), 3, 4, most, most)]
        options = {"shared": draw.random() < 0.5, "flipped": draw.random() < 0.5, "seed": seed}
        check_matmul(
            runner, draw.choice([F32, BF16, F16]), *sizes, scheme=draw.choice([None, "int8", "nf4"]), **options
        )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_cpu_gives_large_experts_to_torch_s_matmul(dtype, monkeypatch):
    monkeypatch.setattr(cpu_loop, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(cpu_loop, "has_fast_bf16", lambda device: True)
    before = [CPU.launches(op) for op in ("expert_matmul", "expert_gradient")]
    for scheme, shared, flipped in ((None, True, False), (None, False, True), ("nf4", True, False)):
        check_matmul(CPU, dtype, 40, 2, 9, 72, 35, shared=shared, flipped=flipped, scheme=scheme, kernels=())
    with mps_audit() as report:
        trained(mixture, mixture_inputs(dtype=dtype))
    assert not report.findings
    assert [CPU.launches(op) for op in ("expert_matmul", "expert_gradient")] == before


def test_a_pair_sees_no_other_token_and_no_other_expert(runner):
    indices = torch.tensor([[0], [1], [0], [2]] * 5, device=runner.device)
    x, weight = random(20, 32).to(runner.device), random(3, 8, 32).to(runner.device)
    x[0], weight[1] = torch.nan, torch.nan
    with runner.running("expert_matmul"):
        output = expert_matmul(x, sort_pairs(indices, 3), weight)
    assert output.isnan().any(2).flatten().tolist() == [token == 0 or token % 4 == 1 for token in range(20)]


def test_the_parts_of_a_call_make_the_whole(gpu_runner):
    ops, emulate, device = library.ops(), gpu_runner.backend == "emulator", gpu_runner.device
    x, weight, upstream = (random(*shape).to(device) for shape in ((40, 136), (3, 8, 136), (40, 2, 8)))
    with gpu_runner.running("expert_matmul", "expert_gradient"):
        routing = sort_pairs(indices_for(40, 2, 3).to(device), 3)
        whole = expert_matmul(x, routing, weight.requires_grad_())
        (whole_gradient,) = torch.autograd.grad(whole, weight, upstream)
    output, gradient = torch.full_like(whole, torch.nan), torch.full_like(weight, torch.nan)
    for part in range(4):
        ops.expert_matmul_kernel(x, routing.words, weight.detach(), None, output, 3, 0, True, part, 4, emulate)
        ops.expert_gradient_kernel(upstream, x, routing.words, gradient, part, 4, emulate)
    assert output.equal(whole)
    assert gradient.equal(whole_gradient)


@each_dtype
def test_combining_matches_float64(every_runner, dtype):
    for width, weight_dtype in ((264, dtype), (19, F32)):
        inputs = [random(9, 3, width, dtype=dtype), random(9, 3, dtype=weight_dtype, seed=1)]
        upstream = random(9, width, dtype=dtype, seed=2)
        with every_runner.running("expert_combine", "expert_combine_backward"):
            got = with_gradients(combine, inputs, upstream, every_runner.device)
        exact = in_float64(lambda rows, weights: torch.einsum("tcw,tc->tw", rows, weights), inputs, upstream)
        for result, expected, kind in zip(got, exact, (dtype, dtype, weight_dtype), strict=True):
            assert_rounded_once(result, expected, kind)


LIMIT = 2 + 2**-12  # no 16-bit input lies on it, where versions of torch choose different slopes


def clamped_glu(gate_up):
    gate, up = gate_up[..., ::2].clamp(max=LIMIT), gate_up[..., 1::2].clamp(-LIMIT, LIMIT)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@each_dtype
def test_the_gates_match_float64(every_runner, dtype):
    oracles = {
        Gate(): lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
        GELU_GATE: lambda both: F.gelu(both.chunk(2, -1)[0], approximate="tanh") * both.chunk(2, -1)[1],
        Gate(interleaved=True, linear=1.702, limit=LIMIT, offset=1.0): clamped_glu,
    }
    for gate, oracle in oracles.items():
        for width in (72, 13):
            both, upstream = random(4, 2, 2 * width, dtype=dtype, deviation=3), random(4, 2, width, dtype=dtype, seed=1)
            with every_runner.running("expert_glu", "expert_glu_backward"):
                got = with_gradients(lambda x, gate=gate: expert_glu(x, gate), [both], upstream, every_runner.device)
            for result, expected in zip(got, in_float64(oracle, [both], upstream), strict=True):
                assert_rounded_once(result, expected, dtype)


def mixture(x, up, down, bias, weights, indices):
    routing = sort_pairs(indices, len(up))
    return combine(expert_matmul(expert_glu(expert_matmul(x, routing, up), Gate()), routing, down, bias), weights)


def mixture_inputs(tokens=6, device="cpu", dtype=F32):
    shapes = [(tokens, 8), (3, 12, 8), (3, 8, 6), (3, 8), (tokens, 2)]
    leaves = [random(*shape, dtype=dtype, seed=seed).to(device).requires_grad_() for seed, shape in enumerate(shapes)]
    return [*leaves, indices_for(tokens, 2, 3).to(device)]


def trained(function, inputs):
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs[:5])]


@without_emulator
def test_a_mixture_compiles_without_a_break(runner):
    torch.compiler.reset()
    inputs = mixture_inputs(device=runner.device)
    with runner.running("expert_sort", "expert_matmul", "expert_gradient"):
        got = trained(torch.compile(mixture, fullgraph=True, backend="aot_eager"), inputs)
    torch.testing.assert_close(got, trained(mixture, inputs))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_audit_finds_nothing(backend):
    inputs = mixture_inputs(dtype=BF16)
    with tinsmith.use_backend(backend), mps_audit() as report:
        trained(mixture, inputs)
    assert not report.findings


def test_float64_meta_tensors_and_no_tokens_pass():
    assert torch.autograd.gradcheck(mixture, mixture_inputs(dtype=torch.float64), fast_mode=True)
    shapes = [each.shape for each in trained(mixture, mixture_inputs())]
    assert [each.shape for each in trained(mixture, mixture_inputs(device="meta"))] == shapes
    output, _, *gradients, _ = trained(mixture, mixture_inputs(tokens=0))
    assert output.shape == (0, 8)
    assert not any(each.any() for each in gradients)


def test_wrong_shapes_are_refused():
    x, up, _, bias, weights, indices = mixture_inputs()
    routing = sort_pairs(indices, 3)
    calls = {
        "indices must be": lambda: sort_pairs(weights, 3),
        "weight must be": lambda: expert_matmul(x, routing, up[:2]),
        "input must be": lambda: expert_matmul(x[:5], routing, up),
        "bias must be": lambda: expert_matmul(x, routing, up, bias),
        "as many ups as gates": lambda: expert_glu(x[:, :7], Gate()),
        "combine: needs": lambda: combine(up, weights),
    }
    for message, call in calls.items():
        with pytest.raises(UsageError, match=message):
            call()
