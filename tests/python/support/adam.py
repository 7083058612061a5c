"""An oracle for Adam in float64, a reader of the stored state written from docs/formats.md, and small helpers."""

import numpy as np
import pytest
import torch

from tinsmith.optim import Adam

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDTHS = [4, 8, 16, 32]
every_width = pytest.mark.parametrize("bits", WIDTHS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def random(*shape, seed=0, scale=1.0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale


def parameter(values, runner, dtype=torch.float32):
    return torch.nn.Parameter(values.to(runner.device, dtype, copy=True))


def exact(tensor):
    return tensor.detach().cpu().double()


def step(runner, optimizer, *gradients):
    """Give the parameters these gradients (None for none), take a step, and assert that the kernel took it."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = (
            None if gradient is None else gradient.to(each.device, getattr(each, "grad_dtype", None) or each.dtype)
        )
    with runner.running("adam" if isinstance(optimizer, Adam) else "momentum"):
        optimizer.step()


def adam_in_float64(
    weights, gradients, first, second, number, *, lr, betas, eps, weight_decay, decoupled=True, bits=32
):
    """One step, the `number`-th. Returns the new weights and moments."""
    if decoupled:
        weights = weights * (1 - lr * weight_decay)
    else:
        gradients = gradients + weight_decay * weights
    first = betas[0] * first + (1 - betas[0]) * gradients
    second = betas[1] * second + (1 - betas[1]) * gradients**2
    if bits <= 8 and betas[0] ** 2 < betas[1]:  # quantized state is held to the bound that exact Adam obeys by itself
        bound = (1 - betas[0]) * (second / (1 - betas[1]) / (1 - betas[0] ** 2 / betas[1])).sqrt()
        first = first.clamp(-bound, bound)
    corrected = (first / (1 - betas[0] ** number)) / ((second / (1 - betas[1] ** number)).sqrt() + eps)
    return weights - lr * corrected, first, second


def _decoded(state):
    codes, headers = state["codes"].cpu().numpy(), state["headers"].cpu().numpy().astype(np.int64)
    pairs = (codes if state["bits"] == 4 else codes.view("<u2")).astype(np.int64)
    unit = headers[:, :1].astype(np.uint32).view(np.float32).astype(np.float64)
    pattern = headers[:, 1:2] + headers[:, 2:] * (pairs % 2 ** state["bits"])
    second = pattern.astype(np.uint32).view(np.float32).astype(np.float64)
    return pairs // 2 ** state["bits"] - 2 ** (state["bits"] - 1), unit, second, headers[:, 2:]


def _shaped(values, state):
    shape = state["shape"].tolist()
    return torch.from_numpy(np.ascontiguousarray(values)).flatten()[: np.prod(shape)].reshape(shape)


def moments(state):
    """Both moments in float64, in the parameter's shape."""
    if state["bits"] > 8:
        return exact(state["exp_avg"]), exact(state["exp_avg_sq"])
    ratio_codes, unit, second, _ = _decoded(state)
    return _shaped(ratio_codes * unit * np.sqrt(second), state), _shaped(second, state)


def grid_spacings(state):
    """Of quantized state, for each element: the first moment's, and the second's in steps of its bit pattern."""
    _, unit, second, gap = _decoded(state)
    return _shaped(unit * np.sqrt(second), state), _shaped(np.broadcast_to(gap, second.shape), state)


def spacing(values, dtype):
    """The distance between neighbouring numbers of `dtype` around the values."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps


def assert_same_state(one, other):
    """Of two state dicts, bit for bit."""
    assert one["state"].keys() == other["state"].keys()
    for key, state in one["state"].items():
        assert state.keys() == other["state"][key].keys()
        for name, value in state.items():
            theirs = other["state"][key][name]
            if isinstance(value, torch.Tensor):
                assert value.dtype == theirs.dtype
                assert torch.equal(value.cpu(), theirs.cpu()), (key, name)
            else:
                assert value == theirs
