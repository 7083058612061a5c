"""The optimizer's ops, each with the small awkward case that a GPU kernel must pass before its first use."""

import math

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.routing import CPU, Op, Place, Route
from tinsmith.optim import fused
from tinsmith.optim.encoding import decode, split_headers
from tinsmith.optim.gradients import square_sums
from tinsmith.optim.rules import AdamRule, MomentumRule, Rule
from tinsmith.optim.state import WIDTHS, Batch, State, Variant, fresh_state, is_quantized

# Steps far larger than a weight's rounding, and options that all differ, so that no mix-up can hide.
# For each number of moments, the rule of a first step and that of a second.
_ADAM_RULE = AdamRule(0.25, 0.8, 0.95, 1e-3, 0.1, decoupled=True, gradient_scale=0.5, seed=7)
_LION_RULE = MomentumRule(0.25, 0.8, 0.6, 0.7, 0.4, 0.3, 0.1, signed=True, gradient_scale=0.5, seed=7)
_RULES: dict[int, tuple[Rule, Rule]] = {
    2: (_ADAM_RULE, _ADAM_RULE._replace(decoupled=False)),
    1: (_LION_RULE, _LION_RULE._replace(signed=False)),
}
_STORAGE = 9100
_OCTAVE = 1 << 23  # in a float's bit pattern
# Of the elements that round stochastically. Only the last bits of the arithmetic differ, so nearly all agree.
_LEAST_SHARE_EQUAL = 0.9


def _views(storage: Tensor) -> list[Tensor]:
    """Aligned with a ragged end, misaligned, and transposed, with elements between them that must stay as they are."""
    return [storage[:4397], storage[4403:6712], storage[6720:9066].view(51, 46).t()]


def _random(count: int, dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    values, octaves = torch.randn(2, count, generator=generator, dtype=torch.float32, device="cpu").unbind()
    return (values * octaves.exp2() / 8).to(dtype)


def _step(place: Place, variant: Variant, rule: Rule, weights: Tensor, gradients: Tensor, states: list[State]) -> bool:
    """Step copies of the CPU's tensors at the place, and copy the results back. Returns the non-finite flag."""
    moved = weights.to(place.device, copy=True)
    names = variant.field_names
    copies = [state | {name: state[name].to(place.device, copy=True) for name in names} for state in states]
    flag = torch.zeros(1, dtype=torch.int32, device=place.device)
    batch = Batch(place.device, variant, _views(moved), _views(gradients.to(place.device)), copies, [3, 1, 4])
    fused.step(batch, rule, flag, emulate=place.emulate, slice_elements=4096)
    weights.copy_(moved)
    for state, copy in zip(states, copies, strict=True):
        state.update({name: copy[name].cpu() for name in names}, step=state["step"] + 1)
    return bool(flag.item())


def _require(holds: Tensor | bool, what: str, variant: object) -> None:
    if not bool(torch.as_tensor(holds).all()):
        raise RuntimeError(f"self-test failed ({variant}): {what} differ from the CPU's")


def _compare_floats(got: Tensor, expected: Tensor, slack: float, what: str, variant: Variant) -> None:
    """Within one unit of a narrow type, plus the float32 arithmetic's error on terms of size `slack`."""
    bound = expected.float().abs() * max(torch.finfo(got.dtype).eps, 2e-6) + 2e-6 * slack
    _require((got.float() - expected.float()).abs() <= bound, what, variant)
    if got.dtype != torch.float32:
        _require((got == expected).float().mean() >= _LEAST_SHARE_EQUAL, f"the roundings of {what}", variant)


def _compare_states(got: State, expected: State, variant: Variant) -> None:
    if not is_quantized(variant.bits):
        for name, slack, what in zip(variant.field_names, (1.0, 1e-3), ("first", "second"), strict=False):
            _compare_floats(got[name], expected[name], slack, f"{what} moments", variant)
        return
    _require((got["codes"] == expected["codes"]).float().mean() >= _LEAST_SHARE_EQUAL, "the codes", variant)
    got_moments, moments = (decode([state["codes"], state["headers"]], variant.bits) for state in (got, expected))
    (got_unit, got_origin, _), (unit, origin, gap) = (split_headers(state["headers"]) for state in (got, expected))
    if variant.moments == 1:
        _require(torch.isclose(got_unit, unit, rtol=1e-5, atol=0), "the grids of moments", variant)
        _require((got_moments[0] - moments[0]).abs() <= 1.5 * unit, "moments", variant)
        return
    (got_first, got_second), (first_moment, second_moment) = got_moments, moments
    _require((got_origin - origin).abs() <= _OCTAVE // 8, "the grids of second moments", variant)
    distance = (got_second.view(torch.int32) - second_moment.view(torch.int32)).abs()
    _require(distance <= gap + gap // 8 + 512, "second moments", variant)
    # Each side is within one of its own codes of the true value.
    bound = 1.5 * unit * (second_moment.sqrt() + got_second.sqrt())
    _require((got_first - first_moment).abs() <= bound, "first moments", variant)


def _test_update(place: Place, variant: Variant) -> None:
    weights = _random(_STORAGE, variant.weights, seed=1)
    states = [fresh_state(view.shape, variant.bits, CPU.device, variant.moments) for view in _views(weights)]
    for seed, faulty in ((2, False), (3, True)):  # from fresh state, then from the CPU's
        rule = _RULES[variant.moments][faulty]
        gradients = _random(_STORAGE, variant.gradients, seed)
        gradients[300:310] = 0
        if faulty:
            extremes = [math.nan, math.inf, -math.inf, torch.finfo(variant.gradients).max]
            gradients[[5, 4500, 7000, 1000]] = torch.tensor(extremes, dtype=variant.gradients)
        got_weights, got_states = weights.clone(), [dict(state) for state in states]
        flagged = _step(place, variant, rule, got_weights, gradients, got_states)
        _step(CPU, variant, rule, weights, gradients, states)
        _require(flagged == faulty, "reports of non-finite gradients", variant)
        _compare_floats(got_weights, weights, 1.0, "weights", variant)
        for got, expected in zip(got_states, states, strict=True):
            _compare_states(got, expected, variant)


def _test_square_sum(place: Place, dtype: torch.dtype) -> None:
    def sums(storage: Tensor, route: Route) -> Tensor:
        return torch.cat(square_sums([storage, *_views(storage)], 0.5, route, slice_elements=2 * 65536)).cpu()

    storage = _random(2 * 65536 + _STORAGE, dtype, seed=1)
    got = sums(storage.to(place.device), Route.EMULATED if place.emulate else Route.NATIVE)
    _require(torch.isclose(got, sums(storage, Route.NATIVE), rtol=1e-5, atol=0), "sums of squares", dtype)


def _variants(moments: int, widths: tuple[int, ...]) -> tuple[Variant, ...]:
    return tuple(
        Variant(weights, gradients, bits, moments)
        for weights in KERNEL_DTYPES
        for gradients in dict.fromkeys([weights, torch.float32])
        for bits in widths
    )


ADAM = Op("adam", _variants(2, WIDTHS), _test_update)
MOMENTUM = Op("momentum", _variants(1, (0, *WIDTHS)), _test_update)
UPDATES = {2: ADAM, 1: MOMENTUM}  # by the number of moments
SQUARE_SUM = Op("square_sum", KERNEL_DTYPES, _test_square_sum)
