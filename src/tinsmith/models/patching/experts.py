"""Puts a layer's experts on Tinsmith's routing and grouped matmuls, with the gate fused too where it is one of ours."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise, signature, stand_in
from tinsmith.native.dtypes import FLOAT_DTYPES
from tinsmith.nn.experts import OnKernels, is_experts, stack_names
from tinsmith.nn.instances import can_bypass, has_overrides
from tinsmith.ops.experts import Gate, expert_glu
from tinsmith.ops.experts.glu import GELU_GATE

KIND = "experts"

_EXPERTS, _WIDTH = 4, 16  # of the stand-in, whose outer width is the real one
# Large inputs show a clamp. The few sums that stay inside one have lost digits, and are all that has a gradient.
_LARGE_TOLERANCE = 1e-2
_BEYOND_ANY_LIMIT = 1e9
_DIGITS = 9  # of a measured constant, so that 1.702 is found as it was written


def is_candidate(module: nn.Module) -> bool:
    return is_experts(module)


def fuse(module: Any) -> str | None:
    if any(module._parameters[name].dtype not in FLOAT_DTYPES for name in stack_names(module)):
        return "another library has quantized its weights"
    changes, gate = _shrunk(module), None
    if module.has_gate and all(map(can_bypass, module.children())):
        gate = probing.remembered((KIND, signature(module)), lambda: _measured_gate(stand_in(module, changes).double()))
    ours = OnKernels(gate)
    if not has_overrides(module, ours) and not probing.agrees(module, ours, _large_calls, changes, _LARGE_TOLERANCE):
        return probing.differs(module)
    return probing.fuse_first(module, [ours], _calls, changes)


def _shrunk(module: Any) -> dict[str, Any]:
    first, second = stack_names(module)
    outer = getattr(module, first).shape[1 if module.is_transposed else 2]
    changes: dict[str, Any] = {"num_experts": _EXPERTS}
    changes |= {name: _WIDTH for name in ("intermediate_dim", "intermediate_size") if name in vars(module)}
    for name, sizes in ((first, (_WIDTH * (1 + module.has_gate), outer)), (second, (outer, _WIDTH))):
        changes[name] = torch.Size((_EXPERTS, *(sizes[::-1] if module.is_transposed else sizes)))
        if module.has_bias:
            changes[f"{name}_bias"] = torch.Size((_EXPERTS, sizes[0]))
    return changes


def _calls(copy: Any, noise: Noise, scale: float = 1.0) -> Iterator[probing.Call]:
    outer = copy.down_proj.shape[2 if copy.is_transposed else 1]
    yield (noise(5, outer, scale=scale), noise(5, _EXPERTS).topk(2).indices, noise(5, 2).abs()), {}


def _large_calls(copy: Any, noise: Noise) -> Iterator[probing.Call]:
    return _calls(copy, noise, scale=100.0)


def _measured_gate(copy: Any) -> Gate | None:
    """Reads a gate's constants off a few of its values, and holds the result to all the others."""
    interleaved = not getattr(copy, "is_concatenated", True)

    def value(gate: float, up: float) -> float:
        both = torch.tensor([[gate, up]] * _WIDTH, dtype=torch.float64)
        return float(copy._apply_gate((both if interleaved else both.t()).reshape(1, -1)).detach()[0, 0])

    activation = 2 * (value(0.5, 0.5) - value(0.5, 0.0))  # of 0.5
    offset = value(0.5, 0.0) / activation
    limit = value(0.5, _BEYOND_ANY_LIMIT) / activation - offset
    clamps = Gate(
        interleaved,
        limit=math.inf if limit > _BEYOND_ANY_LIMIT / 2 else round(limit, _DIGITS),
        offset=round(offset, _DIGITS),
    )
    candidates = [clamps._replace(linear=GELU_GATE.linear, cubic=GELU_GATE.cubic)]
    if 0 < activation < 0.5:  # 0.5 sigmoid(0.5 linear)
        candidates.append(clamps._replace(linear=round(2 * math.log(activation / (0.5 - activation)), _DIGITS)))
    samples = torch.cat([Noise()(8, 2 * _WIDTH, scale=scale) for scale in (1e-2, 1.0, 10.0, 1e3)]).double()
    expected = copy._apply_gate(samples.clone())
    if expected.requires_grad:  # it has parameters of its own
        return None
    return next((each for each in candidates if expert_glu(samples, each).allclose(expected, 1e-6, 1e-9)), None)
