import functools

import pytest
import torch
import torch.nn.functional as F

from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.ops import gated_rms_norm

from support.rows import F32, assert_rounded_once, each_dtype, in_float64, random, with_gradients
from support.runners import CPU, PORTABLE, name_of


def oracle(x, gate, weight, activation):
    return F.rms_norm(x, weight.shape, weight, 1e-6) * getattr(F, activation)(gate)


@each_dtype
def test_it_matches_float64(every_runner, dtype):
    for shape, weight_dtype, activation in [((2, 19, 128), dtype, "silu"), ((37, 45), F32, "sigmoid")]:
        gate = random(*shape[::-1], dtype=dtype, seed=1, deviation=9).permute(*reversed(range(len(shape))))
        tensors = [random(*shape, dtype=dtype), gate, random(shape[-1], dtype=weight_dtype, seed=2)]
        upstream = random(*shape, dtype=dtype, seed=3)
        ours = functools.partial(gated_rms_norm, activation=activation)
        with every_runner.running("gated_rms_norm", "gated_rms_norm_backward"):
            got = with_gradients(ours, tensors, upstream, every_runner.device)
        exact = in_float64(functools.partial(oracle, activation=activation), tensors, upstream)
        for result, expected, like in zip(got, exact, [tensors[0], *tensors], strict=True):
            assert_rounded_once(result, expected, like.dtype)


def test_no_rows_give_a_gradient_of_zero(runner):
    x = random(0, 8)
    assert not with_gradients(gated_rms_norm, [x, x, random(8)], x, runner.device)[3].any()


@pytest.mark.parametrize("runner", [CPU, PORTABLE], ids=name_of, indirect=True)
def test_it_is_a_proper_torch_op_and_passes_the_mps_audit(runner):
    leaves = [each.requires_grad_() for each in (random(3, 8), random(3, 8, seed=1), random(8))]
    checks = torch.library.opcheck(torch.ops.tinsmith.gated_rms_norm, (*leaves, 1e-6, True, runner.backend))
    assert set(checks.values()) == {"SUCCESS"}
    with mps_audit():
        gated_rms_norm(*leaves).sum().backward()


def test_misfits_are_refused():
    x = torch.ones(3, 8)
    with pytest.raises(UsageError, match="gate must be like x"):
        gated_rms_norm(x, x[:1], x[0])
    with pytest.raises(UsageError, match="'silu' or 'sigmoid'"):
        gated_rms_norm(x, x, x[0], activation="relu")
