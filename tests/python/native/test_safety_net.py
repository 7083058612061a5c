"""A kernel that does not compile, or computes wrongly, never sees the user's tensors."""

import warnings

import pytest
import torch

import tinsmith
from tinsmith.errors import KernelFallbackWarning, KernelUnavailableError, UsageError
from tinsmith.native import library, routing
from tinsmith.optim import AdamW
from tinsmith.optim.self_test import ADAM, SQUARE_SUM

from support.adam import assert_same_state, exact, parameter, random
from support.runners import CPU, REAL_GPUS, name_of

FAULTS = {
    "does not compile": ("adam_bf16_bf16_8", "header.unit * shared.beta1", "no_such_name", "no_such_name"),
    "wrong decay": ("adam_bf16_bf16_8", "splat(shared.beta2)", "splat(shared.beta1)", "self-test failed"),
    "wrong noise": ("adam_bf16_bf16_8", "0x7feb352dU", "0x7feb352fU", "self-test failed"),
    "wrong strides": ("adam_bf16_bf16_8", "if (layout.rank == 0) return index;", "return index;", "self-test failed"),
    "silent on NaN": ("adam_bf16_bf16_8", "non_finite_flag[0] = 1U", "non_finite_flag[0] = 0U", "self-test failed"),
    "wrong slice": ("adam_bf16_bf16_8", "item.start + u64(group)", "u64(group)", "self-test failed"),
    "no L2 term": ("adam_bf16_bf16_8", ") * shared.coupled_decay", ") * 0.0F", "self-test failed"),
    "no saturation": ("adam_bf16_bf16_8", "splat(shared.largest_gradient)", "splat(3e38F)", "self-test"),
    "too wide a grid": ("adam_bf16_bf16_8", "kWidestSpan = 32U", "kWidestSpan = 64U", "self-test failed"),
    "wrong piece": ("square_sum_bf16", "item.start + u64(group)", "u64(group)", "self-test failed"),
    "wrong sum": ("square_sum_bf16", "u32 other = 1;", "u32 other = 2;", "self-test failed"),
}


@pytest.fixture
def plant(gpu_runner):
    planted = []

    def plant_fault(name, old, new):
        source = library.ops()._kernel_source(name, gpu_runner.counted_as)
        assert old in source
        planted.append(name)
        library.ops()._replace_source(name, source.replace(old, new))
        routing.forget_verdicts()

    yield plant_fault
    for name in planted:
        library.ops()._replace_source(name, "")
    routing.forget_verdicts()


def train(runner, backend, steps=3):
    weights = parameter(random(5000), runner, torch.bfloat16)
    optimizer = AdamW([weights], lr=0.1, max_grad_norm=1e6)
    with tinsmith.use_backend(backend):
        for seed in range(steps):
            weights.grad = random(5000, seed=seed).to(runner.device, torch.bfloat16)
            optimizer.step()
    return exact(weights), optimizer


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_op_warns_once_and_alone_takes_the_portable_path(gpu_runner, plant, fault):
    name, old, new, reason = FAULTS[fault]
    faulty, sound = ("adam", "square_sum") if name.startswith("adam") else ("square_sum", "adam")
    backend = "emulator" if gpu_runner.backend == "emulator" else "auto"
    plant(name, old, new)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got, optimizer = train(gpu_runner, backend)
        before = {op: gpu_runner.launches(op) for op in (faulty, sound)}
        train(gpu_runner, backend)
    assert [warning.category for warning in caught] == [KernelFallbackWarning]
    assert f"{faulty} kernel" in str(caught[0].message)
    assert reason in str(caught[0].message)
    assert gpu_runner.launches(faulty) == before[faulty]
    assert gpu_runner.launches(sound) > before[sound]

    expected, reference = train(gpu_runner, "torch")
    assert optimizer.last_grad_norm == pytest.approx(reference.last_grad_norm, rel=1e-6)
    if faulty == "adam":
        assert torch.equal(got, expected)
        assert_same_state(optimizer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("gpu_runner", REAL_GPUS, ids=name_of, indirect=True)
def test_native_makes_a_fault_an_error_before_anything_changes(gpu_runner, plant):
    plant(*FAULTS["wrong decay"][:3])
    small, large = (parameter(torch.ones(size), gpu_runner, torch.bfloat16) for size in (10, 5000))
    small.grad, large.grad = torch.ones_like(small), torch.ones_like(large)
    with pytest.raises(KernelUnavailableError, match="self-test failed"):
        AdamW([small, large], lr=0.5).step()
    assert (small == 1).all()
    assert (large == 1).all()


@pytest.mark.parametrize(
    ("op", "variant"),
    [pytest.param(op, each, id=f"{op.name}: {each}") for op in (ADAM, SQUARE_SUM) for each in op.variants],
)
def test_every_variant_passes_its_self_test(gpu_runner, op, variant):
    place = routing.Place(gpu_runner.device, emulate=gpu_runner.backend == "emulator")
    if place.emulate:
        library.load_emulator()
    with gpu_runner.running(op.name):
        assert routing.try_variant(op, variant, place) is None


def test_a_self_test_is_blind_to_the_callers_modes(gpu_runner):
    routing.forget_verdicts()
    weights = parameter(torch.ones(5000), gpu_runner)
    weights.grad = torch.ones_like(weights)
    generator = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with gpu_runner.running("adam"), torch.device("meta"), torch.autocast(gpu_runner.device.type):
            AdamW([weights], lr=0.5, weight_decay=0, max_grad_norm=1.0).step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert weights.mean().item() == pytest.approx(0.5, rel=1e-4)
    assert torch.equal(torch.get_rng_state(), generator)


def test_without_the_library_auto_warns_and_native_refuses(monkeypatch):
    def missing():
        raise KernelUnavailableError("it has not been built")

    expected, _ = train(CPU, "torch")
    routing.forget_verdicts()
    monkeypatch.setattr(library, "ops", missing)
    try:
        with pytest.warns(KernelFallbackWarning, match="not been built"):
            assert torch.equal(train(CPU, "auto")[0], expected)
        with pytest.raises(KernelUnavailableError, match="not been built"):
            train(CPU, "native")
    finally:
        routing.forget_verdicts()


def test_running_out_of_memory_is_no_verdict_on_a_kernel(gpu_runner):
    errors = [RuntimeError("MPS backend out of memory (MPS allocated: 21 GiB)")]

    def self_test(*_):
        if errors:
            raise errors.pop()

    op = routing.Op("hungry", (0,), self_test)
    with pytest.raises(RuntimeError, match="out of memory"):
        routing.route(op, 0, gpu_runner.device)
    assert routing.route(op, 0, gpu_runner.device) is not routing.Route.PORTABLE


def test_a_device_without_kernels_takes_the_portable_path():
    with tinsmith.use_backend("auto"):
        assert routing.route(ADAM, ADAM.variants[0], torch.device("xpu")) is routing.Route.PORTABLE
    with tinsmith.use_backend("native"), pytest.raises(KernelUnavailableError, match="xpu"):
        routing.route(ADAM, ADAM.variants[0], torch.device("xpu"))


@pytest.mark.parametrize("runner", [CPU, *REAL_GPUS], ids=name_of)
def test_mistyped_settings_are_errors(monkeypatch, runner):
    with pytest.raises(UsageError, match="auto, native, torch, emulator"), tinsmith.use_backend("metal"):
        pass
    routing.forget_verdicts()
    monkeypatch.setenv("TINSMITH_CPU_ISA", "sse9")
    with pytest.raises(UsageError, match="TINSMITH_CPU_ISA is 'sse9'"):
        train(runner, "auto")
    monkeypatch.setenv("TINSMITH_BACKEND", "fast")
    with pytest.raises(UsageError, match="TINSMITH_BACKEND"):
        routing.route(ADAM, ADAM.variants[0], runner.device)
