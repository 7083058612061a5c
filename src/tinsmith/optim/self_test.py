"""The optimizer's ops, each with the small awkward case that a GPU kernel must pass before its first use."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.routing import CPU, Op, Place, Route
from tinsmith.ops.quantization.format import BLOCK, SCHEMES, QuantizedLayout
from tinsmith.ops.quantization.portable import int8_steps, trained_values
from tinsmith.ops.quantization.trainable import Int8Weight
from tinsmith.optim import fused
from tinsmith.optim.encoding import decode, split_headers
from tinsmith.optim.factors import find_factors
from tinsmith.optim.gradients import square_sums
from tinsmith.optim.rules import AdafactorRule, AdamRule, MomentumRule, Rule
from tinsmith.optim.state import FACTOR_NAMES, WIDTHS, Batch, State, Variant, factor_fields, fresh_state, is_quantized

# Steps far larger than a weight's rounding, and options that all differ, so that no mix-up can hide.
_ADAM_RULE = AdamRule(0.25, 0.8, 0.95, 1e-3, 0.1, decoupled=True, gradient_scale=0.5, seed=7)
_LION_RULE = MomentumRule(0.25, 0.8, 0.6, 0.7, 0.4, 0.3, 0.1, signed=True, gradient_scale=0.5, seed=7)
_ADAFACTOR_RULE = AdafactorRule(0.25, 0.7, 0.1, 0.5, seed=7, beta2=0.4, beta2_decay=-0.8, eps=1e-6, clip_threshold=0.9)
_STORAGE = 22610
_OCTAVE = 1 << 23  # in a float's bit pattern
# Of the elements that round stochastically. Only the last bits of the arithmetic differ, so nearly all agree.
_LEAST_SHARE_EQUAL = 0.9


def _views(storage: Tensor) -> list[Tensor]:
    """Aligned with a ragged end, misaligned, and transposed, with elements between them that must stay as they are."""
    return [storage[:4397], storage[4403:6712], storage[6720:9066].view(51, 46).t()]


def _matrices(storage: Tensor) -> list[Tensor]:
    """Those, and two with whole runs: one of several strips, and one whose rows are too long for a GPU's group."""
    return [*_views(storage), storage[9104:14384].view(66, 80), storage[14400:22608].view(2, 4104)]


def _random(count: int, dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    values, octaves = torch.randn(2, count, generator=generator, dtype=torch.float32, device="cpu").unbind()
    return (values * octaves.exp2() / 8).to(dtype)


def _step(
    place: Place, variant: Variant, rule: Rule, weights: list[Tensor], gradients: Tensor, states: list[State]
) -> bool:
    """Step copies of the CPU's tensors at the place, and copy the results back. Returns the non-finite flag.

    `weights` are the bytes of each int8 weight, or else the one storage of all.
    """
    views = _matrices if isinstance(rule, AdafactorRule) else _views
    moved, terms = [each.to(place.device, copy=True) for each in weights], views(gradients.to(place.device))
    names = [name for name in (*variant.field_names, *FACTOR_NAMES) if name in states[0]]
    copies = [state | {name: state[name].to(place.device, copy=True) for name in names} for state in states]
    flag = torch.zeros(1, dtype=torch.int32, device=place.device)
    batch = Batch(place.device, variant, _members(moved, terms, views), terms, copies, [3, 1, 4, 5, 9][: len(terms)])
    if isinstance(rule, AdafactorRule):
        batch.factors = find_factors(batch, rule, Route.EMULATED if place.emulate else Route.NATIVE, 4096)
    fused.step(batch, rule, flag, emulate=place.emulate, slice_elements=4096)
    torch._foreach_copy_(weights, [each.cpu() for each in moved])
    for state, copy in zip(states, copies, strict=True):
        state.update({name: copy[name].cpu() for name in names}, step=state["step"] + 1)
    return bool(flag.item())


def _members(weights: list[Tensor], gradients: list[Tensor], views: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
    if weights[0].is_floating_point():
        return views(weights[0])
    return [Int8Weight(each, (1, like.numel()), torch.float32) for each, like in zip(weights, gradients, strict=True)]


def _as_int8(values: Tensor) -> Tensor:
    """By the CPU's kernel, whichever the back end."""
    weight, flag = Int8Weight.zeros_like(values.reshape(1, -1)), torch.zeros(1, dtype=torch.int32, device="cpu")
    batch = Batch(CPU.device, Variant(torch.int8, values.dtype, 0, 1), [weight], [values], [{"step": 0}], [0])
    fused.step(batch, _LION_RULE._replace(lr=-5.0, signed=False), flag, emulate=False)
    return weight.stored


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


def _compare_int8(got: Tensor, expected: Tensor, count: int, variant: Variant) -> None:
    layout = QuantizedLayout(SCHEMES["int8"], 1, count)
    values, wanted = (trained_values(each, layout, 0, layout.columns) for each in (got, expected))
    units = int8_steps(expected[: layout.size], layout).repeat_interleave(BLOCK)[: layout.columns]
    _require((values - wanted).abs() <= 1.1 * units, "weights", variant)
    _require((got == expected).float().mean() >= _LEAST_SHARE_EQUAL, "the roundings of weights", variant)


def _test_update(rules: tuple[Rule, Rule], place: Place, variant: Variant) -> None:
    """A step from fresh state, and then one with faulty gradients from the CPU's."""
    is_int8, is_factored = variant.weights == torch.int8, isinstance(rules[0], AdafactorRule)
    storage = _random(_STORAGE, torch.float32 if is_int8 else variant.weights, seed=1)
    views = (_matrices if is_factored else _views)(storage)
    weights = list(map(_as_int8, views)) if is_int8 else [storage]
    states = [fresh_state(view.shape, variant.bits, CPU.device, variant.moments) for view in views]
    for state, view in zip(states, views if is_factored else (), strict=False):
        state |= {
            name: torch.zeros(shape, dtype=dtype, device="cpu") for name, shape, dtype in factor_fields(view.shape)
        }
    for faulty, rule in enumerate(rules):
        gradients = _random(_STORAGE, variant.gradients, 2 + faulty)
        gradients[300:310] = 0
        if faulty:
            extremes = [math.nan, math.inf, -math.inf, torch.finfo(variant.gradients).max]
            gradients[[5, 4500, 7000, 1000]] = torch.tensor(extremes, dtype=variant.gradients)
        if is_int8 and faulty:  # or the state's padding would follow the last weight on one back end and not another
            rule = rule._replace(weight_decay=0.0)
        got_weights, got_states = [each.clone() for each in weights], [dict(state) for state in states]
        flagged = _step(place, variant, rule, got_weights, gradients, got_states)
        _step(CPU, variant, rule, weights, gradients, states)
        _require(flagged == faulty, "reports of non-finite gradients", variant)
        for got, expected, view in zip(got_weights, weights, views, strict=False):
            if is_int8:
                _compare_int8(got, expected, view.numel(), variant)
            else:
                _compare_floats(got, expected, 1.0, "weights", variant)
        for got_state, state in zip(got_states, states, strict=True):
            _compare_states(got_state, state, variant)
            for name in FACTOR_NAMES if is_factored else ():
                _require(torch.isclose(got_state[name], state[name], rtol=1e-5, atol=0), "mean squares", variant)


def _test_square_sum(place: Place, dtype: torch.dtype) -> None:
    def sums(storage: Tensor, route: Route) -> Tensor:
        return torch.cat(square_sums([storage, *_views(storage)], 0.5, route, slice_elements=2 * 65536)).cpu()

    storage = _random(2 * 65536 + _STORAGE, dtype, seed=1)
    got = sums(storage.to(place.device), Route.EMULATED if place.emulate else Route.NATIVE)
    _require(torch.isclose(got, sums(storage, Route.NATIVE), rtol=1e-5, atol=0), "sums of squares", dtype)


def _update_op(name: str, moments: int, first: Rule, second: Rule) -> Op:
    pairs = [(each, gradients) for each in KERNEL_DTYPES for gradients in dict.fromkeys([each, torch.float32])]
    pairs += [(torch.int8, torch.bfloat16), (torch.int8, torch.float32)]
    variants = (Variant(*pair, bits, moments) for pair in pairs for bits in (WIDTHS if moments == 2 else (0, *WIDTHS)))
    return Op(name, tuple(variants), functools.partial(_test_update, (first, second)))


ADAM = _update_op("adam", 2, _ADAM_RULE, _ADAM_RULE._replace(decoupled=False))
MOMENTUM = _update_op("momentum", 1, _LION_RULE, _LION_RULE._replace(signed=False))
ADAFACTOR = _update_op("adafactor", 1, _ADAFACTOR_RULE, _ADAFACTOR_RULE)
UPDATES = {2: ADAM, 1: MOMENTUM}  # by the number of moments
SQUARE_SUM = Op("square_sum", KERNEL_DTYPES, _test_square_sum)
