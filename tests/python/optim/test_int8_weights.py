"""Weights that are stored as int8 and train: their gradients, and the rounding of a step."""

import functools
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.ops.quantization.portable import int8_steps
from tinsmith.ops.quantization.trainable import as_floats
from tinsmith.optim import SGD, Adafactor, AdamW, Lion
from tinsmith.optim.int8 import as_int8

from support.adam import exact, parameter, random, step
from support.runners import CPU

RULES = {
    "adafactor": Adafactor,
    "adafactor 4": functools.partial(Adafactor, momentum=0.5, state_bits=4),
    "adamw 8": AdamW,
    "lion 16": functools.partial(Lion, state_bits=16),
}


def int8(values, runner, dtype=torch.float32):
    return as_int8(values.to(runner.device, dtype))


def units(weight):
    """Between the values that a step can give each element."""
    levels = exact(int8_steps(weight.quantized, weight.matrix)).repeat_interleave(64)
    return levels[: weight.numel()].view(weight.shape) / 2


def values(weight):
    """As a step sees them, read as docs/quantization.md has it."""
    count, stored = weight.numel(), weight.stored.cpu().numpy()
    bits = np.unpackbits(stored[-(-len(weight.quantized) // 16) * 16 :], bitorder="little")[:count]
    return torch.from_numpy(2.0 * stored[16:][:count] + bits - 256.5).view(weight.shape) * units(weight)


def test_floats_come_within_a_unit_and_matmuls_see_the_nearest_level(runner):
    floats = random(33, 100) * random(33, 1, seed=1).exp()
    weight = int8(floats, runner)
    assert ((values(weight) - floats).abs() <= 1.001 * units(weight)).all()
    assert torch.allclose((exact(as_floats(weight)) - values(weight)).abs(), units(weight) / 2, rtol=1e-3)
    blocks = functional.pad(floats.flatten(), (0, 28)).view(-1, 64).abs().amax(1)
    assert (254 * units(weight).flatten()[::64] <= 1.12 * blocks).all()


def test_a_linear_layer_has_the_floats_gradients_and_keeps_no_copy_of_them(runner):
    weight, bias, x = int8(random(24, 40), runner), parameter(random(24), runner), parameter(random(2, 70, 40), runner)
    floats = [each.requires_grad_() for each in (exact(x), exact(as_floats(weight)), exact(bias))]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        saved = []
        output = functional.linear(x, weight, bias)
    kept = [each for each in (*saved, *output.grad_fn.options) if isinstance(each, torch.Tensor)]
    assert [each.data_ptr() for each in kept] == [x.data_ptr(), weight.stored.data_ptr()]
    with runner.running("dequantize"):
        (output.square().sum() + (weight.t() @ bias).sum()).backward()
    (functional.linear(*floats).square().sum() + (floats[1].t() @ floats[2]).sum()).backward()
    torch.testing.assert_close(
        [exact(each.grad) for each in (x, weight, bias)], [each.grad for each in floats], rtol=1e-4, atol=2e-2
    )
    with torch.no_grad(), pytest.raises(RuntimeError, match="write to an int8 weight"):
        weight.detach().mul_(2)


def test_a_checkpoint_does_not_recompute_its_last_matmul():
    weight, x = int8(random(24, 40), CPU), parameter(random(70, 40), CPU)
    functional.linear(x, weight).sum().backward()  # with the kernel's self-test
    before = CPU.launches("dequantize")
    checkpoint(lambda: functional.linear(x, weight), use_reentrant=False).sum().backward()
    assert CPU.launches("dequantize") - before == 2


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (3, 2, 5, 40)], ids=str)
def test_a_linear_layer_takes_any_leading_axes_and_strides(runner, shape):
    weight, x = int8(random(24, 40), runner), parameter(random(*shape), runner)
    floats = [each.requires_grad_() for each in (exact(x), exact(as_floats(weight)))]
    for rows, matrix in ((x, weight), floats):
        functional.linear(rows.transpose(0, -2) if len(shape) > 1 else rows, matrix).sum().backward()
    torch.testing.assert_close(
        [exact(each.grad) for each in (x, weight)], [each.grad for each in floats], rtol=1e-4, atol=2e-2
    )


@pytest.mark.parametrize("call", [operator.call, functools.partial(checkpoint, use_reentrant=False)])
def test_a_step_between_the_two_passes_is_noticed(runner, call):
    weight, x = int8(random(24, 40), runner), parameter(random(70, 40), runner)
    output = call(lambda: functional.linear(x, weight))
    weight.grad = random(24, 40).to(runner.device, weight.dtype)
    SGD([weight], lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_lands_within_a_unit_of_its_step_on_floats(every_runner, rule):
    weight = int8(random(67, 100, scale=0.1), every_runner, torch.bfloat16)
    twin = parameter(values(weight), CPU)
    optimizers = [RULES[rule]([each], lr=0.01, weight_decay=0.5, seed=0) for each in (weight, twin)]
    for seed in (1, 2):
        twin.detach().copy_(values(weight))
        for runner, optimizer in zip((every_runner, CPU), optimizers, strict=True):
            step(runner, optimizer, random(67, 100, seed=seed).bfloat16())
        errors = (values(weight) - exact(twin)) / units(weight)
        assert (errors.abs() <= 1.001).float().mean() > 0.999  # a moment may have rounded the other way
        assert errors.mean().abs() < 0.02


@given(count=st.integers(1, 5000), octaves=st.integers(-20, 20), is_zero=st.booleans())
def test_a_weight_can_grow_to_any_size_and_its_scales_stay_tight(runner, count, octaves, is_zero):
    weight = int8(random(1, count) * (not is_zero), runner)
    change = random(1, count, seed=1, scale=2.0**octaves)
    expected = values(weight) - change
    step(runner, SGD([weight], lr=1.0), change)
    assert ((values(weight) - expected).abs() <= 1.001 * units(weight)).all()
    assert units(weight).max() * 254 <= 1.14 * max(expected.abs().max(), (expected + change).abs().max())
    assert (weight.matrix.codes(weight.quantized)[count:] == 128).all()


def test_no_step_changes_no_byte_and_an_outgrown_block_leaves_the_others_alone(runner):
    weight = int8(random(64, 64) * torch.linspace(1, 2, 64)[:, None], runner)
    before, old = weight.stored.clone(), values(weight)
    step(runner, optimizer := SGD([weight], lr=1.0), torch.zeros(64, 64))
    assert torch.equal(weight.stored, before)
    change = torch.zeros(64, 64)
    change[0, 0] = 1.2 * old[0].abs().max() - old[0, 0]
    step(runner, optimizer, -change)
    assert torch.equal(values(weight)[1:], old[1:])
    assert values(weight)[0, 0] > old[0].abs().max()


def test_steps_far_below_a_unit_add_up():
    weight = int8(random(128, 128), CPU)
    before, optimizer = values(weight), SGD([weight], lr=1e-4)
    for _ in range(300):
        step(CPU, optimizer, torch.ones(128, 128))
    assert units(weight).mean() > 0.005
    assert (before - values(weight)).mean() == pytest.approx(0.03, rel=0.03)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_step_passes_the_mps_audit(backend):
    with tinsmith.use_backend(backend), mps_audit() as report:
        weight = as_int8(random(70, 64).to("mps"))
        functional.linear(torch.ones(2, 64, device="mps"), weight).sum().backward()
        Adafactor([weight], momentum=0.5, seed=0).step()
    assert not report.findings


def test_state_on_disk_changes_no_byte(runner, tmp_path):
    if runner.backend == "emulator":
        pytest.skip("a weight that fills several pieces of the file takes it too long")
    weights = [int8(random(1030, 520), runner) for _ in range(2)]
    for weight, folder in zip(weights, (None, tmp_path), strict=True):
        optimizer = Adafactor([weight], lr=0.1, momentum=0.5, state_bits=32, seed=0, offload_dir=folder)
        step(runner, optimizer, random(1030, 520, seed=1))
    assert torch.equal(weights[0].stored, weights[1].stored)
