"""Adafactor's second moment, and the factors that it gives a step. csrc/core/factors.h has the maths."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.routing import Route
from tinsmith.ops.rows import blocks
from tinsmith.optim import shards
from tinsmith.optim.fused import command_buffers
from tinsmith.optim.rules import AdafactorRule
from tinsmith.optim.state import FACTOR_NAMES, Batch, Factors, padded

_MOST_PARTIALS = 1 << 23  # kMostPartials
_LEAST_STRIP_ROWS = 32
_PART_ELEMENTS = 170 << 20
LARGEST_FACTORED_GRADIENT = 2.0**40
_LEAST_MEAN_SQUARE = 2.0**-100
_LARGEST_COLUMN_FACTOR = 2.0**70
_TEMPORARIES = 4
_ROWS, _COLUMNS = FACTOR_NAMES


def with_factors(batch: Batch, rule: AdafactorRule, route: Route) -> Iterator[Batch]:
    """The batch in parts, so that a GPU has work while the host prepares the next."""
    for part in batch.cut(_PART_ELEMENTS) if len(batch.states) > 1 else [batch]:
        part.factors = find_factors(part, rule, route)
        yield part


def find_factors(batch: Batch, rule: AdafactorRule, route: Route, slice_elements: int = 0) -> Factors:
    """Also updates the mean squares in the batch's states.

    Each process gathers a sharded gradient in turn, and keeps the whole state. So no sum depends on their number.
    """
    # In backward this runs for each tensor, so it is one plain loop.
    rows, columns, steps, places, widths = [], [], [], [], []
    size = wanted = least = 0
    for state in batch.states:
        rows.append(row := state[_ROWS])
        columns.append(column := state[_COLUMNS])
        steps.append(state["step"] + 1)
        places.append(size)
        widths.append(width := column.numel())
        height, sums = row.numel(), 2 * padded(width)
        size += padded(height) + sums // 2
        wanted, least = wanted + sums * -(-height // _LEAST_STRIP_ROWS), max(least, sums)
    values = rows[0].new_empty(size)
    factors = Factors(values, places, widths)
    if route is Route.PORTABLE:
        for member, gradient in enumerate(batch.gradients):
            means = rows[member], columns[member]
            _portable(_plain(gradient, batch.device), *means, values[places[member] :], rule, steps[member])
        return factors
    partials = values.new_empty(max(min(wanted, _MOST_PARTIALS), least))
    options = (rule.beta2, rule.beta2_decay, rule.eps, rule.clip_threshold, rule.gradient_scale)
    for part in command_buffers(batch.gradients, batch.device):
        are_plain = all(type(each) is Tensor and each.is_contiguous() for each in batch.gradients[part])
        for own in [part] if are_plain else (slice(each, each + 1) for each in range(len(rows))[part]):
            gradients = batch.gradients[own] if are_plain else [_plain(batch.gradients[own.start], batch.device)]
            lists = (gradients, rows[own], columns[own], steps[own], places[own])
            library.ops().find_factors.default(
                values, partials, *lists, *options, route is Route.EMULATED, slice_elements
            )
    return factors


def _plain(gradient: Tensor, device: torch.device) -> Tensor:
    plain: Tensor = shards.whole(gradient).to(device).contiguous()
    return plain


def _portable(gradient: Tensor, rows: Tensor, columns: Tensor, factors: Tensor, rule: AdafactorRule, step: int) -> None:
    if gradient.numel() == 0:
        return
    keep, eps = min(1 - step**rule.beta2_decay, rule.beta2), max(rule.eps, _LEAST_MEAN_SQUARE)
    matrix, plain, weighted = gradient.view(len(rows), -1), torch.zeros_like(columns), torch.zeros_like(columns)
    for part in blocks(len(rows), _TEMPORARIES * len(columns)):
        finite = (
            matrix[part].float().nan_to_num(0.0, 0.0, 0.0).clamp_(-LARGEST_FACTORED_GRADIENT, LARGEST_FACTORED_GRADIENT)
        )
        squares = finite.mul_(rule.gradient_scale).square_()
        rows[part] = rows[part] * keep + (squares.mean(1) + eps) * (1 - keep)
        plain += squares.sum(0)
        weighted += squares.div_(rows[part, None]).sum(0)
    columns.copy_(columns * keep + (plain / len(rows) + eps) * (1 - keep))
    load = (weighted / gradient.numel() / columns).sum().clamp(min=_LEAST_MEAN_SQUARE)
    common = torch.minimum(columns.mean().sqrt(), load.rsqrt() * rule.clip_threshold)
    factors[: len(columns)] = (common * columns.rsqrt()).clamp(max=_LARGEST_COLUMN_FACTOR)
    factors[padded(len(columns)) :][: len(rows)] = rows.rsqrt()
