"""The update rules in plain torch ops: csrc/core/adam.h and momentum.h made readable, and the path without a kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tinsmith.ops.quantization.format import GROUP
from tinsmith.ops.quantization.portable import requantize, trained_values
from tinsmith.ops.quantization.trainable import Int8Weight
from tinsmith.optim.chunks import chunks, read_range, write_range
from tinsmith.optim.encoding import decode, encode, in_blocks
from tinsmith.optim.factors import LARGEST_FACTORED_GRADIENT
from tinsmith.optim.rounding import narrow, noise_counter, sample_noise
from tinsmith.optim.rules import AdafactorRule, AdamRule, MomentumRule, Rule
from tinsmith.optim.state import Batch, is_quantized, range_of

_LARGEST_GRADIENT = 2.0**60  # its square is finite
_LEAST_EPSILON = 2.0**-63  # with it, a second moment of zero still gives a finite step
_COMPILED_VARIANTS = 128  # rules, dtypes, widths, devices, and sizes of one

# From weights, gradients, moments, the scalars and the width, to the new weights and moments; all in float32.
_Formula = Callable[[Tensor, Tensor, list[Tensor], Tensor, int], tuple[Tensor, list[Tensor]]]


def step(batch: Batch, rule: Rule, non_finite: Tensor, compile_backend: str | None) -> None:
    """Update the batch's weights and moments, and set the flag `non_finite` if a gradient is."""
    bits = batch.variant.bits
    step_chunk = _step_chunk if compile_backend is None else _compiled(compile_backend)
    for member, (weights, gradients) in enumerate(zip(batch.weights, batch.gradients, strict=True)):
        number = batch.states[member]["step"] + 1
        if isinstance(rule, AdamRule):
            formula, values = _adam, _adam_scalars(rule, number)
        else:
            formula, values = _momentum, _momentum_scalars(rule, number)
        # As tensors, so that a compiled step does not take them for constants.
        scalars = torch.tensor(values, dtype=torch.float32, device=batch.device)
        for start, stop in chunks(gradients.numel()):
            first = batch.offset(member) + start
            key = noise_counter(rule.seed, number, batch.indices[member], first)
            counter = torch.tensor(key, dtype=torch.int32, device=batch.device)
            int8 = (weights.stored, weights.matrix, first // GROUP) if isinstance(weights, Int8Weight) else None
            old = trained_values(*int8, stop - start) if int8 else read_range(weights, start, stop)
            factors = batch.factors and in_blocks(batch.factors.of_elements(member, first, first + stop - start), bits)
            stored = range_of(batch.tensors(member), bits, start, stop)
            new_weights, new_stored, found = step_chunk(
                formula,
                in_blocks(old, bits).detach(),
                in_blocks(read_range(gradients, start, stop), bits).detach(),
                factors,
                [tensor.detach() for tensor in stored],
                scalars,
                counter,
                bits,
            )
            new = new_weights.view(-1)[: stop - start]
            if int8:
                requantize(new, sample_noise(counter, new).weight, *int8)
                torch.autograd.graph.increment_version(weights)
            else:
                write_range(weights, start, new)
            for target, source in zip(stored, new_stored, strict=True):
                target.copy_(source)
            non_finite |= found


def _step_chunk(
    formula: _Formula,
    weights: Tensor,
    gradients: Tensor,
    factors: Tensor | None,
    stored: list[Tensor],
    scalars: Tensor,
    counter: Tensor,
    bits: int,
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The new weights and stored moments, and whether a gradient was not finite."""
    scale, coupled_decay = scalars[:2].unbind()
    weight, gradient = weights.float(), _finite_or_zero(gradients.float())
    if factors is None:
        gradient = gradient * scale + _finite_or_zero(weight) * coupled_decay
        gradient = gradient.clamp(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)
    else:
        gradient = gradient.clamp(-LARGEST_FACTORED_GRADIENT, LARGEST_FACTORED_GRADIENT) * scale * factors
    weight, moments = formula(weight, gradient, decode(stored, bits), scalars[2:], bits)
    noise = sample_noise(counter, weights)
    non_finite = (~gradients.isfinite()).any().to(torch.int32)
    return narrow(weight, weights.dtype, noise.weight), encode(moments, bits, noise), non_finite


def _leading_scalars(rule: Rule, *, decoupled: bool) -> list[float]:
    """The gradient's scale, the coupled weight decay, and what the decoupled one keeps of a weight."""
    decay = rule.weight_decay
    return [rule.gradient_scale, 0 if decoupled else decay, 1 - rule.lr * decay if decoupled else 1]


def _adam_scalars(rule: AdamRule, number: int) -> list[float]:
    leading = _leading_scalars(rule, decoupled=rule.decoupled)
    gains, epsilon = (1 - rule.beta1, math.sqrt(1 - rule.beta2)), max(rule.eps, _LEAST_EPSILON)
    rate, root_correction = rule.lr / (1 - rule.beta1**number), 1 / math.sqrt(1 - rule.beta2**number)
    return [*leading, rule.beta1, rule.beta2, *gains, epsilon, rule.ratio_limit, rate, root_correction]


def _adam(
    weight: Tensor, gradient: Tensor, moments: list[Tensor], scalars: Tensor, bits: int
) -> tuple[Tensor, list[Tensor]]:
    keep, beta1, beta2, first_gain, second_gain, epsilon, limit, rate, root_correction = scalars.unbind()
    first = moments[0] * beta1 + gradient * first_gain
    second = moments[1] * beta2 + (gradient * second_gain).square()
    root = second.sqrt()
    if is_quantized(bits):
        # Rounding can break the bound that exact Adam obeys; unclamped, 4-bit state takes steps of many times lr.
        first = first.clamp(root * -limit, root * limit)
    return weight * keep - rate * (first / (root * root_correction + epsilon)), [first, second]


def _momentum_scalars(rule: MomentumRule | AdafactorRule, number: int) -> list[float]:
    if isinstance(rule, AdafactorRule):
        return [*_leading_scalars(rule, decoupled=True), *(rule.momentum, 1 - rule.momentum) * 2, rule.lr, False]
    share = 1 if number == 1 else 1 - rule.dampening
    leading = _leading_scalars(rule, decoupled=rule.signed)
    return [*leading, rule.decay, rule.gain * share, rule.carry, rule.blend * share, rule.lr, rule.signed]


def _momentum(
    weight: Tensor, gradient: Tensor, moments: list[Tensor], scalars: Tensor, bits: int
) -> tuple[Tensor, list[Tensor]]:
    keep, decay, gain, carry, blend, rate, signed = scalars.unbind()
    direction = gradient * blend + moments[0] * carry if bits else gradient * blend
    direction = torch.where(signed != 0, direction.sign(), direction)
    return weight * keep - rate * direction, [moment * decay + gradient * gain for moment in moments]


def _finite_or_zero(values: Tensor) -> Tensor:
    return values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


@functools.cache
def _compiled(backend: str) -> Callable[..., Any]:
    compiled = torch.compile(_step_chunk, backend=backend, fullgraph=True)

    def run(*arguments: object) -> Any:
        # The width must stay a constant of each graph, while the number of blocks may vary.
        with torch._dynamo.config.patch(recompile_limit=_COMPILED_VARIANTS, specialize_int=True):
            return compiled(*arguments)  # type: ignore[arg-type]

    return run
