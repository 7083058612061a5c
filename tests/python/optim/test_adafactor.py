"""Adafactor: its rule, its state, and what it shares with the other optimizers."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import NonFiniteGradientWarning, UsageError
from tinsmith.optim import SGD, Adafactor, AdamW, step_in_backward

from support.adafactor import Adafactor64
from support.adam import assert_same_state, every_dtype, exact, parameter, random, spacing, step
from support.runners import CPU

FIXTURE = Path(__file__).parent / "fixtures" / "adafactor_format_2.pt"
MOMENTA = [{}, {"momentum": 0.9, "state_bits": 4}]
with_and_without_momentum = pytest.mark.parametrize("options", MOMENTA, ids=["plain", "momentum"])


def uneven(*shape, seed=0):
    """Elements of such different sizes that the clipping acts."""
    return random(shape, seed=seed) * random(shape, seed=seed + 50).exp()


@every_dtype
def test_it_follows_its_paper(every_runner, dtype):
    shapes = [(70, 200), (3, 4120), (37, 19), (131,), (1, 90), ()]
    weights = [parameter(random(shape), every_runner, dtype) for shape in shapes]
    options = {"beta2": 0.5, "beta2_decay": -0.9, "eps": 1e-3, "clip_threshold": 0.95}
    optimizer = Adafactor(weights, lr=0.1, weight_decay=0.3, maximize=True, **options)
    oracles = [Adafactor64(**options) for _ in shapes]
    for seed in (1, 2, 3):
        before = list(map(exact, weights))
        with every_runner.running("adafactor"):
            step(every_runner, optimizer, *(uneven(*shape, seed=seed) for shape in shapes))
        for weight, old, oracle in zip(weights, before, oracles, strict=True):
            expected = old * 0.97 + 0.1 * oracle.direction(exact(weight.grad).squeeze()).view_as(old)
            assert ((exact(weight) - expected).abs() <= spacing(expected, dtype) + 2e-6).all()
            assert torch.allclose(exact(optimizer.state[weight]["row_var"]), oracle.rows.flatten(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_it_follows_transformers(runner, momentum):
    ours, theirs = ([parameter(random(shape), each) for shape in ((48, 96), (50,))] for each in (runner, CPU))
    fixed = {"lr": 0.05, "weight_decay": 0.1, "relative_step": False, "scale_parameter": False}
    optimizer = Adafactor(ours, momentum=momentum, beta2_decay=-0.8, state_bits=32, **fixed)
    peer = transformers.Adafactor(theirs, beta1=momentum or None, **fixed)
    for seed in range(1, 6):
        step(runner, optimizer, *(uneven(*each.shape, seed=seed) for each in ours))
        for one, other in zip(ours, theirs, strict=True):
            other.grad = one.grad.cpu()
        peer.step()
    torch.testing.assert_close([each.cpu() for each in ours], theirs, rtol=0, atol=1e-5)


@given(rows=st.integers(0, 150), columns=st.sampled_from([0, 1, 7, 16, 33, 520, 1032]), octaves=st.integers(-30, 30))
def test_any_shape_and_scale(runner, rows, columns, octaves):
    weight, gradient = parameter(torch.zeros(rows, columns), runner), uneven(rows, columns) * 2.0**octaves
    weight.grad = gradient.to(runner.device)
    Adafactor([weight], lr=1.0).step()
    if gradient.numel():
        assert torch.allclose(exact(weight), -Adafactor64().direction(gradient), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("shape", "matrix"), [((6, 40, 48), (240, 48)), ((64, 32, 3, 3), (64, 288))])
def test_experts_and_convolutions_are_cut_where_the_state_is_least(shape, matrix):
    weight = parameter(torch.zeros(shape), CPU)
    step(CPU, optimizer := Adafactor([weight], lr=1.0), uneven(*shape))
    assert torch.allclose(exact(weight).view(matrix), -Adafactor64().direction(weight.grad.view(matrix)), atol=1e-5)
    assert sum(each.nbytes for each in optimizer.state[weight].values() if torch.is_tensor(each)) == 4 * sum(matrix)


def test_small_steps_add_up_in_bf16_and_4_bit_momentum_follows_the_exact_one():
    weight, oracle = parameter(torch.ones(64, 128), CPU, torch.bfloat16), Adafactor64()
    optimizer, moment, expected = Adafactor([weight], lr=1e-4, momentum=0.9, state_bits=4), 0, 1
    for seed in range(200):
        step(CPU, optimizer, 1 + random(64, 128, seed=seed))
        moment = 0.9 * moment + 0.1 * oracle.direction(exact(weight.grad))
        expected -= 1e-4 * moment
    assert 1 - exact(weight).mean().item() == pytest.approx(1 - expected.mean().item(), rel=0.03)
    assert optimizer.state[weight]["codes"].nbytes == 64 * 128 // 2


@with_and_without_momentum
def test_faults_count_as_zero_and_no_step_is_unbounded(runner, options):
    clean, faulty = (parameter(torch.zeros(64, 80), runner) for _ in range(2))
    gradient = random(64, 80)
    gradient[3], gradient[:, 5], gradient[9, 9], gradient[20, :3] = 0, 0, 3e38, 0
    step(runner, Adafactor([clean], lr=1.0, seed=0, **options), gradient)
    gradient[20, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    with pytest.warns(NonFiniteGradientWarning):
        step(runner, Adafactor([faulty], lr=1.0, seed=0, **options), gradient)
    assert torch.equal(clean, faulty)
    assert exact(clean).square().mean() <= 1.001


def test_a_zero_gradient_moves_nothing_and_clipping_scales_the_state(runner):
    weight = parameter(random(40, 30), runner)
    step(runner, optimizer := Adafactor([weight], max_grad_norm=2.0, beta2=0.0), torch.zeros(40, 30))
    assert torch.equal(weight.cpu(), random(40, 30))
    step(runner, optimizer, 1e15 * random(40, 30).sign() / 2**20)
    assert optimizer.state[weight]["row_var"].sum().item() * 30 == pytest.approx(4.0, rel=1e-4)


@with_and_without_momentum
def test_strides_the_disk_and_stepping_in_backward_change_no_bit(runner, options, tmp_path):
    results = []
    for way in ("plain", "strided", "on disk", "in backward"):
        weights = [parameter(random(*shape), runner, torch.bfloat16) for shape in ((90, 72), (5, 4100), (70,))]
        if way == "strided":
            weights[0] = torch.nn.Parameter(weights[0].detach().t().contiguous().t())
        optimizer = Adafactor(weights, lr=0.01, seed=1, offload_dir=tmp_path if way == "on disk" else None, **options)
        if way == "in backward":
            step_in_backward(optimizer)
        for seed in (1, 2):
            with runner.running("adafactor", "momentum"):
                sum((each * uneven(*each.shape, seed=seed).to(each)).sum() for each in weights).backward()
                optimizer.step()
                optimizer.zero_grad()
        results.append((weights, copy.deepcopy(optimizer.state_dict())))
    for weights, saved in results[1:]:
        torch.testing.assert_close(weights, results[0][0], rtol=0, atol=0)
        assert_same_state(saved, results[0][1])


@with_and_without_momentum
def test_a_loaded_state_replaces_the_live_one_and_repeats_the_run(runner, options):
    weight, twin = (parameter(random(72, 64), runner, torch.bfloat16) for _ in range(2))
    unbroken, resumed = (Adafactor([each], lr=0.01, **options) for each in (weight, twin))
    step(runner, unbroken, uneven(72, 64))
    step(runner, resumed, torch.ones(72, 64))
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twin.detach().copy_(weight.detach())
    for optimizer in (unbroken, resumed):
        step(runner, optimizer, uneven(72, 64, seed=1))
    assert torch.equal(weight, twin)
    assert_same_state(unbroken.state_dict(), resumed.state_dict())


def test_format_2_opens_for_good(runner):
    fixture = torch.load(FIXTURE, weights_only=True)
    weights = [parameter(each, runner) for each in fixture["weights"]]
    optimizer = Adafactor([{"params": [each]} for each in weights], state_bits=4)
    optimizer.load_state_dict(fixture["state"])
    assert_same_state(optimizer.state_dict(), fixture["state"])
    assert {group["format_version"] for group in fixture["state"]["param_groups"]} == {2}
    step(runner, optimizer, *fixture["gradients"])
    torch.testing.assert_close([each.detach().cpu() for each in weights], fixture["stepped"], rtol=0, atol=1e-6)


def test_other_state_is_refused_and_nothing_changes():
    weight = parameter(random(8, 6), CPU)
    step(CPU, optimizer := Adafactor([weight]), random(8, 6))
    saved = copy.deepcopy(optimizer.state_dict())
    for make in (AdamW, SGD, torch.optim.Adafactor):
        (other := make([weight])).step()
        with pytest.raises(UsageError, match="not saved by an Adafactor"):
            optimizer.load_state_dict(other.state_dict())
    for make in (AdamW, SGD):
        with pytest.raises(UsageError, match="not saved by an"):
            make([weight]).load_state_dict(saved)
    with pytest.raises(UsageError, match="8 rows and 6 columns"):
        Adafactor([parameter(random(6, 8), CPU)]).load_state_dict(saved)
    damaged = copy.deepcopy(saved)
    damaged["state"][0]["col_var"][2] = -1
    with pytest.raises(UsageError, match="negative square"):
        optimizer.load_state_dict(damaged)
    assert_same_state(optimizer.state_dict(), saved)


@pytest.mark.parametrize(
    "options",
    [{"momentum": 1}, {"beta2_decay": 0.8}, {"clip_threshold": 0}, {"eps": (1e-30, 1e-3)}, {"relative_step": True}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Adafactor([parameter(random(3), CPU)], **options)


def test_the_compiled_path_agrees():
    weights = [parameter(random(70, 64), CPU) for _ in range(2)]
    for weight, backend in zip(weights, (None, "aot_eager"), strict=True):
        weight.grad = uneven(70, 64)
        with tinsmith.use_backend("auto"):
            Adafactor([weight], compile_backend=backend).step()
    torch.testing.assert_close(*weights)


@with_and_without_momentum
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_it_passes_the_mps_audit(backend, options):
    with tinsmith.use_backend(backend), mps_audit() as report:
        layer = torch.nn.Linear(64, 80).to("mps", torch.bfloat16)
        with step_in_backward(Adafactor(layer.parameters(), **options)):
            layer(torch.ones(2, 64).to("mps", torch.bfloat16)).sum().backward()
    assert not report.findings
