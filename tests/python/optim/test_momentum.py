"""Lion and SGD: their rules, their stored format, and the faults that they must be as free of as Adam is."""

import copy
import functools
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import NonFiniteGradientWarning, UsageError
from tinsmith.native import library
from tinsmith.optim import SGD, AdamW, Lion, step_in_backward
from tinsmith.optim.state import state_bytes

from support.adam import assert_same_state, every_dtype, every_width, exact, parameter, random, spacing, step
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of

FIXTURE = Path(__file__).parent / "fixtures" / "momentum_format_1.pt"
HeavyBall = functools.partial(SGD, momentum=0.9)
both_rules = pytest.mark.parametrize("make", [Lion, HeavyBall], ids=["lion", "sgd"])


def moment_and_unit(state):
    """Read as docs/formats.md has it, flat and in float64. The unit is the most that storing can have cost."""
    if state["bits"] > 8:
        moment = exact(state["momentum_buffer"]).flatten()
        return moment, spacing(moment, state["momentum_buffer"].dtype)
    codes = state["codes"].cpu().numpy().astype(np.int64)
    if state["bits"] == 4:
        codes = np.concatenate([codes % 16, codes // 16], axis=1)
    unit = np.broadcast_to(state["headers"].cpu().numpy().view(np.float32).astype(np.float64), codes.shape)
    count = int(state["shape"].prod())
    return [torch.tensor(each).flatten()[:count] for each in ((codes - 2 ** (state["bits"] - 1)) * unit, unit)]


def assert_rounded(got, expected, unit):
    assert ((got - expected).abs() <= 1.001 * unit + 1e-6).all()


@every_width
@every_dtype
def test_lion_follows_its_paper(every_runner, dtype, bits):
    if every_runner.backend == "emulator" and dtype != torch.bfloat16:
        pytest.skip("the emulator compiles each variant anew, and Adam's tests cover the conversions")
    weights = parameter(random(4500), every_runner, dtype)
    optimizer = Lion([weights], lr=0.1, betas=(0.7, 0.9), weight_decay=0.5, state_bits=bits)
    moment = torch.zeros(4500, dtype=torch.float64)
    for seed in (1, 2):
        before = exact(weights)
        step(every_runner, optimizer, random(4500, seed=seed))
        gradient = exact(weights.grad)
        direction = 0.7 * moment + 0.3 * gradient
        expected, clear = before * (1 - 0.1 * 0.5) - 0.1 * direction.sign(), direction.abs() > 1e-6
        assert_rounded(exact(weights)[clear], expected[clear], spacing(expected, dtype)[clear])
        stored, unit = moment_and_unit(optimizer.state[weights])
        assert_rounded(stored, 0.9 * moment + 0.1 * gradient, unit)
        moment = stored


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.3, "dampening": 0.5},
        {"momentum": 0.9, "maximize": True, "weight_decay": 0.1},
        {"momentum": 0.8, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_sgd_follows_torchs(every_runner, options):
    weights, reference = parameter(random(4500), every_runner), parameter(random(4500), CPU, torch.float64)
    optimizers = SGD([weights], 0.1, state_bits=32, **options), torch.optim.SGD([reference], 0.1, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in optimizers]
    for seed in range(1, 5):
        step(every_runner, optimizers[0], random(4500, seed=seed))
        reference.grad = exact(weights.grad)
        for each in (optimizers[1], *schedulers):
            each.step()
    assert torch.allclose(exact(weights), exact(reference), atol=2e-6)


@given(count=st.integers(0, 9000), bits=st.sampled_from([4, 8, 16, 32]), octaves=st.integers(-60, 40))
def test_any_size_and_scale_is_stored_within_a_unit(runner, count, bits, octaves):
    weights = parameter(torch.zeros(count), runner, torch.bfloat16)
    gradient = random(count, scale=2.0**octaves).bfloat16()
    optimizer = HeavyBall([weights], lr=1.0, state_bits=bits)
    weights.grad = gradient.to(runner.device)
    optimizer.step()
    stored, unit = moment_and_unit(optimizer.state[weights])
    assert torch.equal(weights.detach().cpu(), -gradient)
    assert ((stored - gradient).abs() <= 1.001 * unit).all()
    assert (unit <= 2.0**octaves).all()
    tensors = [value for name, value in optimizer.state[weights].items() if name not in ("step", "bits", "shape")]
    assert sum(each.nbytes for each in tensors) == state_bytes(count, bits, moments=1)


def test_sgd_without_momentum_keeps_no_tensor_and_still_rounds_afresh(runner):
    weights = parameter(torch.ones(4096), runner, torch.bfloat16)
    optimizer = SGD([weights], lr=1e-3)
    for _ in range(40):
        step(runner, optimizer, torch.ones(4096))
    assert optimizer.state[weights] == {"step": 40, "bits": 0}
    assert exact(weights).mean() == pytest.approx(0.96, abs=1e-3)
    assert exact(weights).std() < 0.015  # the same noise at every step would give 0.07
    optimizer.param_groups[0]["momentum"] = 0.5
    step(runner, optimizer, torch.ones(4096))
    assert moment_and_unit(optimizer.state[weights])[0].mean() == pytest.approx(1, abs=1e-3)


@every_width
def test_small_updates_add_up_and_an_idle_moment_decays(bits):
    weights = parameter(torch.ones(4096), CPU, torch.bfloat16)
    optimizer = Lion([weights], lr=1e-4, betas=(0.9, 0.999), state_bits=bits)
    gradient = random(4096).abs() + 3
    step(CPU, optimizer, gradient)
    for _ in range(199):
        optimizer.step()
    assert exact(weights).mean() == pytest.approx(0.98, abs=1e-3)
    before = moment_and_unit(optimizer.state[weights])[0].mean()
    weights.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    assert moment_and_unit(optimizer.state[weights])[0].mean() / before == pytest.approx(0.368, abs=0.02)


@both_rules
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("small", [1e-2, 2.0**-16])
def test_small_coordinates_travel_as_far_on_average(make, bits, small):
    gradient = torch.full((1 << 20,), small)
    gradient[::128] = 1
    travelled = []
    for width in (bits, 32):
        weights = parameter(torch.zeros_like(gradient), CPU)
        optimizer = make([weights], state_bits=width)
        step(CPU, optimizer, gradient)
        for _ in range(19):
            optimizer.step()
        travelled.append(exact(weights)[gradient < 1].mean())
    assert travelled[0] / travelled[1] == pytest.approx(1, abs=0.2 if bits == 4 else 0.05)


@both_rules
@every_width
def test_faults_count_as_zero_and_huge_gradients_stay_finite(runner, make, bits):
    def run(values):
        weights = parameter(random(5000), runner, torch.bfloat16)
        optimizer = make([weights], state_bits=bits)
        gradients = random(5000, seed=1)
        gradients[[3, 700, 4999, 9]] = torch.tensor([*values, 3e38])
        for _ in range(2):
            step(runner, optimizer, gradients)
        assert weights.isfinite().all()
        assert weights[700] == random(5000)[700].bfloat16()
        return exact(weights), optimizer.state_dict()

    expected, expected_state = run([0.0, 0.0, 0.0])
    with pytest.warns(NonFiniteGradientWarning):
        got, state = run([math.nan, math.inf, -math.inf])
    assert torch.equal(got, expected)
    assert_same_state(state, expected_state)


@pytest.mark.parametrize(("make", "bits"), [(Lion, 4), (HeavyBall, 8), (Lion, 16), (SGD, 8)])
def test_strides_change_nothing(runner, make, bits):
    storage = random(103, 101).to(runner.device, torch.bfloat16)
    edges = storage[[0, -1]].clone()
    strided = torch.nn.Parameter(storage[1:-1].t())
    plain = torch.nn.Parameter(strided.detach().contiguous())
    optimizers = [make([each], lr=0.1, state_bits=bits) for each in (strided, plain)]
    for seed in (1, 2):
        step(runner, optimizers[0], random(101, 101, seed=seed))
        step(runner, optimizers[1], random(101, 101, seed=seed).t().contiguous().t())
    assert torch.equal(strided, plain)
    assert torch.equal(storage[[0, -1]], edges)
    assert_same_state(*(each.state_dict() for each in optimizers))


@pytest.mark.parametrize(("make", "bits"), [(Lion, 4), (HeavyBall, 8), (HeavyBall, 16), (SGD, 8)])
def test_a_resumed_run_repeats_the_unbroken_one(runner, make, bits):
    weights = parameter(random(5000), runner, torch.bfloat16)
    optimizer = make([weights], lr=0.1, state_bits=bits, seed=3, max_grad_norm=1.0)
    step(runner, optimizer, random(5000, seed=1))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    twin = parameter(weights.detach(), runner, torch.bfloat16)
    resumed = make([twin], state_bits=bits)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (optimizer, resumed):
        step(runner, each, random(5000, seed=2))
    assert torch.equal(weights, twin)
    assert_same_state(optimizer.state_dict(), resumed.state_dict())


@every_width
def test_sgd_takes_over_from_torchs_and_hands_back(bits):
    reference, weights = (parameter(torch.zeros(70, 73), CPU) for _ in range(2))
    theirs = torch.optim.SGD([reference], lr=0.5, momentum=0.75, dampening=0.5)
    reference.grad = random(70, 73)
    theirs.step()
    ours = SGD([weights], state_bits=bits)
    ours.load_state_dict(theirs.state_dict())
    stored, unit = moment_and_unit(ours.state[weights])
    assert_rounded(stored, exact(reference.grad).flatten(), unit)
    step(CPU, ours, torch.ones(70, 73))
    assert torch.allclose(exact(weights).flatten(), -0.5 * (0.75 * stored + 0.5), atol=1e-6)
    theirs.load_state_dict(ours.torch_state_dict())
    handed = exact(theirs.state[reference]["momentum_buffer"]).flatten()
    assert torch.allclose(handed, moment_and_unit(ours.state[weights])[0])
    theirs.step()


def test_another_rules_state_is_refused():
    weights = parameter(torch.zeros(4096), CPU)
    optimizers = [make([weights]) for make in (AdamW, Lion, HeavyBall)]
    for optimizer in optimizers:
        step(CPU, optimizer, torch.ones(4096))
    for optimizer in optimizers:
        for other in set(optimizers) - {optimizer}:
            with pytest.raises(UsageError, match="not saved by"):
                optimizer.load_state_dict(other.state_dict())


@pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of)
def test_format_1_opens_for_good(runner):
    """The fixture must never be written again. It holds a group for each width, and the moment that each stores."""
    fixture = torch.load(FIXTURE, weights_only=True)
    groups = fixture["state_dict"]["param_groups"]
    optimizer = SGD(
        [{"params": parameter(torch.zeros(4097), runner), "state_bits": each["state_bits"]} for each in groups]
    )
    optimizer.load_state_dict(fixture["state_dict"])
    assert_same_state(optimizer.state_dict(), fixture["state_dict"])
    step(runner, optimizer, *[torch.zeros(4097)] * len(groups))
    for number, group in enumerate(optimizer.param_groups):
        stored, unit = moment_and_unit(fixture["state_dict"]["state"][number])
        assert_rounded(stored, exact(fixture["moment"]), unit)
        assert torch.allclose(exact(group["params"][0]), -group["lr"] * group["momentum"] * stored, atol=1e-7)


@pytest.mark.parametrize(
    ("make", "options", "name"),
    [
        (Lion, {"betas": (0.9, 1)}, "betas"),
        (Lion, {"lr": -1}, "lr"),
        (Lion, {"eps": 1e-8}, "eps"),
        (Lion, {"momentum": 0.9}, "momentum"),
        (SGD, {"momentum": -0.1}, "momentum"),
        (SGD, {"nesterov": True}, "nesterov"),
        (SGD, {"betas": (0.9, 0.99)}, "betas"),
        (SGD, {"state_bits": 0}, "state_bits"),
    ],
)
def test_a_bad_option_is_refused_by_name(make, options, name):
    with pytest.raises((UsageError, TypeError), match=name):
        make([torch.zeros(1)], **options)
    with pytest.raises(UsageError, match=name):
        make([{"params": [torch.zeros(1)], **options}])


def test_the_compiled_path_and_the_op_schema():
    compiled, eager = (parameter(random(5000), CPU, torch.bfloat16) for _ in range(2))
    for weights, backend in ((compiled, "eager"), (eager, None)):
        weights.grad = random(5000, seed=1).bfloat16()
        Lion([weights], lr=0.1, state_bits=4, compile_backend=backend).step()
    assert (compiled == eager).float().mean() > 0.999
    lists = [[random(9)], [random(9)], [random(9)], [], torch.zeros(1, dtype=torch.int32), [1], [0]]
    scalars = [32, 0.1, 0.9, 1.0, 0.9, 1.0, 0.0, 0.0, False, 1.0, 0, False]
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(library.ops().momentum.default, (*lists, *scalars), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(("make", "bits"), [(Lion, 4), (HeavyBall, 8), (Lion, 16), (SGD, 8)])
def test_they_pass_the_mps_audit_in_backward_too(backend, make, bits):
    with tinsmith.use_backend(backend), mps_audit() as report:
        weights = torch.nn.Parameter(random(65, 67).to("mps", torch.bfloat16).t())
        optimizer = make([weights], state_bits=bits, max_grad_norm=1.0)
        weights.sum().backward()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.zero_grad()
        step_in_backward(optimizer)
        (2 * weights).sum().backward()
        assert optimizer.last_grad_norm == pytest.approx(2 * math.sqrt(65 * 67))
    assert not report.findings, report
    assert optimizer.state[weights]["step"] == 2
