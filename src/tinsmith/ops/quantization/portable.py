"""Quantizing and dequantizing in plain torch ops: the specification of core/quantize.h, which gives the same bytes.

Every choice is made on integers, or on single products of floats, since all devices round those alike.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.ops.quantization.format import BLOCK, GROUP, GROUP_BLOCKS, QuantizedLayout
from tinsmith.ops.rows import blocks

# The quantiles of a normal distribution that the QLoRA paper (Dettmers et al., 2023) defines as NF4.
NF4_LEVELS = (
    *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
)
UNQUANTIZABLE_BITS = 0x7B800000  # 2^120: a grid that is not below this marks a weight too large, or no number

_UNIT_BITS = 14  # a weight over its scale is rounded to this many binary places
_LEVELS = [int(level * (1 << _UNIT_BITS)) for level in NF4_LEVELS]
_BOUNDS = [(low + high) >> 1 for low, high in itertools.pairwise(_LEVELS)]

# A pattern is the top 20 bits of a positive float. It grows like the logarithm, by _OCTAVE for each doubling.
_DROPPED = 12
_OCTAVE = 1 << 11
_LEAST_PATTERN = 27 * _OCTAVE  # 2^-100: nothing that matters is then subnormal, which Metal would flush
_LAST_STEP = 127
_WIDEST_GAP = _OCTAVE // 4
_HEADROOM = _OCTAVE // 16  # of the scale that a block takes when training has outgrown its own
_LARGEST_TRAINED = 2.0**100
_GREATEST_LEVEL = 127.25
_SHIFTS = (0, -96, 80, 160)  # from a block's largest magnitude to the scales that NF4 tries, with either sign


def quantize(values: Tensor, quantized: Tensor, bits: int, rows: int, columns: int, first_group: int) -> None:
    """Quantizes a stretch of the flattened weight."""
    values = functional.pad(values.float(), (0, -len(values) % GROUP)).view(-1, GROUP_BLOCKS, BLOCK)
    magnitudes = values.view(torch.int32) & 0x7FFFFFFF
    values = torch.where(magnitudes < UNQUANTIZABLE_BITS, values, 0.0)
    peaks = (magnitudes.amax(2, keepdim=True).clamp(max=UNQUANTIZABLE_BITS) + (1 << _DROPPED) - 1) >> _DROPPED
    top, gap = _grid_over(peaks)
    scales = _step_to(top, gap, peaks)
    if bits == 8:
        ratios = _ratios(values, top - scales * gap)
        codes = (ratios * 127 + (257 << _UNIT_BITS - 1)) >> _UNIT_BITS
    else:
        levels, bounds = (torch.tensor(each, dtype=torch.int32, device=values.device) for each in (_LEVELS, _BOUNDS))
        octave = (top - scales * gap) & -_OCTAVE
        least = torch.full_like(peaks, torch.inf, dtype=torch.float32)
        codes = torch.zeros_like(magnitudes)
        for shift, sign in itertools.product(_SHIFTS, (0, 1)):
            steps = _step_to(top, gap, peaks + shift)
            ratios = _ratios(values, top - steps * gap) * (1 - 2 * sign)
            nearest = torch.bucketize(ratios, bounds, out_int32=True)
            size = _as_float(top - steps * gap - octave + 127 * _OCTAVE)
            misses, square = ratios - levels[nearest], size * size
            errors = (misses * misses >> 8) * ((ratios * ratios >> 2 * _UNIT_BITS - 8) + 16)  # large weights count more
            error = errors.sum(2, keepdim=True, dtype=torch.int32).float() * (square * square)
            better = error < least
            least = torch.where(better, error, least)
            scales, codes = torch.where(better, steps + 128 * sign, scales), torch.where(better, nearest, codes)
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    _write(quantized, QuantizedLayout(bits, rows, columns), first_group, codes, scales, top << _DROPPED | gap)


def trained_zeros(layout: QuantizedLayout, device: torch.device) -> Tensor:
    """The bytes of an int8 weight that trains, at zero."""
    trained = torch.zeros(layout.trained_size, dtype=torch.uint8, device=device)
    trained[: layout.size] = layout.allocate(device)
    codes, steps, grids = layout.parts(trained[: layout.size])
    codes.fill_(128)
    steps.zero_()
    grids.fill_(_LEAST_PATTERN << _DROPPED | 1)
    return trained


def trained_values(trained: Tensor, layout: QuantizedLayout, first_group: int, count: int) -> Tensor:
    """A stretch of such a weight, flattened, as a step sees it: in fp32, with its ninth bits."""
    levels, steps, grids = _read_trained(trained, layout, first_group, count)
    return (levels * (_scales(steps, grids) * (1 / 127))).view(-1)[:count]


def requantize(values: Tensor, noise: Tensor, trained: Tensor, layout: QuantizedLayout, first_group: int) -> None:
    """Rounds that stretch's new values stochastically, as core/requantize.h does. `noise` has a word for each."""
    levels, steps, grids = _read_trained(trained, layout, first_group, len(values))
    values, noise = (functional.pad(each, (0, -len(each) % GROUP)).view(levels.shape) for each in (values, noise))
    greatest = values.abs().amax(2, keepdim=True)
    peaks = (greatest.clamp(max=_LARGEST_TRAINED).view(torch.int32) + (1 << _DROPPED) - 1) >> _DROPPED
    outgrown = greatest > (_scales(steps, grids) * (1 / 127) * _GREATEST_LEVEL).abs()
    regrids = (outgrown & (peaks > grids >> _DROPPED)).any(1, keepdim=True)
    top, gap = _grid_over(torch.where(peaks > 0, peaks + _HEADROOM, 0))
    grids = torch.where(regrids, top << _DROPPED | gap, grids)
    roomy = _step_to(grids >> _DROPPED, grids & (1 << _DROPPED) - 1, peaks + _HEADROOM)
    levels, steps = torch.where(regrids | outgrown, 0, levels), torch.where(regrids | outgrown, roomy, steps)
    factors = _scales(steps, grids) * (1 / 127)
    positions = (levels + (values - levels * factors) / factors).clamp(-_GREATEST_LEVEL, _GREATEST_LEVEL)
    # From 512 on, the lowest 14 bits of a float are its fraction.
    codes = ((positions * 2 + 768.5).view(torch.int32) + (noise >> 18 & 0x3FFF)) >> 14 & 511
    _write(trained[: layout.size], layout, first_group, codes >> 1, steps, grids)
    places = torch.arange(8, dtype=torch.int32, device=codes.device)
    target = layout.ninth_bits(trained)[first_group * GROUP_BLOCKS :][: len(grids) * GROUP_BLOCKS]
    target.copy_(((codes & 1).view(-1, BLOCK // 8, 8) << places).sum(2)[: len(target)].to(torch.uint8))


def _read_trained(trained: Tensor, layout: QuantizedLayout, first_group: int, count: int) -> tuple[Tensor, ...]:
    """Levels, scales' bytes and grids, as [groups, blocks, weights]. Blocks past the end are zeros."""
    (codes, steps, grids), groups = layout.parts(trained[: layout.size]), -(-count // GROUP)
    own = slice(first_group * GROUP_BLOCKS, (first_group + groups) * GROUP_BLOCKS)
    bits = layout.ninth_bits(trained)[own, :, None].int() >> torch.arange(8, dtype=torch.int32, device=codes.device) & 1
    parts = (codes[own].float() + bits.flatten(1).float() / 2 - 128.25, steps[own].int())
    whole = (
        functional.pad(each, (0, 0, 0, -len(each) % GROUP_BLOCKS)).view(groups, GROUP_BLOCKS, -1) for each in parts
    )
    return *whole, grids[first_group:][:groups].view(-1, 1, 1)


def _write(
    quantized: Tensor, layout: QuantizedLayout, first_group: int, codes: Tensor, scales: Tensor, grids: Tensor
) -> None:
    *parts, all_grids = layout.parts(quantized)
    all_grids[first_group:][: len(grids)] = grids.view(-1)
    for part, result in zip(parts, (codes, scales), strict=True):
        target = part[first_group * GROUP_BLOCKS :][: len(grids) * GROUP_BLOCKS]
        target.copy_(result.flatten(0, 1)[: len(target)].to(torch.uint8))


def _grid_over(peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's top and gap."""
    top = peaks.amax(1, keepdim=True).clamp(min=_LEAST_PATTERN)
    bottom = torch.where(peaks > 0, peaks, top).amin(1, keepdim=True) + min(_SHIFTS)
    return top, ((top - bottom + _LAST_STEP - 1) // _LAST_STEP).clamp(max=_WIDEST_GAP)


def _step_to(top: Tensor, gap: Tensor, targets: Tensor) -> Tensor:
    return ((top - targets.clamp(min=_LEAST_PATTERN)).clamp(min=0) // gap).clamp(max=_LAST_STEP)


def _as_float(patterns: Tensor) -> Tensor:
    return (patterns << _DROPPED).view(torch.float32)


def _ratios(values: Tensor, patterns: Tensor) -> Tensor:
    """Values over their scales, in fixed point. Devices divide floats differently, so the inverse is an integer's."""
    mantissas = patterns % _OCTAVE + _OCTAVE
    inverses = (torch.full_like(mantissas, 1 << 30) // mantissas).float()
    # The product of these two is 2^_UNIT_BITS over the scale.
    octaves = 127 + _UNIT_BITS - 19 - (patterns // _OCTAVE - 127)
    return (values * (inverses * _as_float(octaves * _OCTAVE))).to(torch.int32)


def _scales(steps: Tensor, grids: Tensor) -> Tensor:
    scales = _as_float((grids >> _DROPPED) - (steps & _LAST_STEP) * (grids & (1 << _DROPPED) - 1))
    return torch.where(steps > _LAST_STEP, -scales, scales)


def int8_steps(quantized: Tensor, layout: QuantizedLayout) -> Tensor:
    """For each block of an int8 weight, the distance between the values of two neighbouring codes."""
    _, steps, grids = layout.parts(quantized)
    return _scales(steps.int().view(-1), grids[:, None].expand(-1, GROUP_BLOCKS).flatten()[: len(steps)]) * (1 / 127)


def dequantize(quantized: Tensor, output: Tensor, bits: int, rows: int, columns: int, row: int, column: int) -> None:
    """Fills `output` with the rectangle of the weight that begins at this row and column."""
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=quantized.device)
    all_codes, all_steps, all_grids = QuantizedLayout(bits, rows, columns).parts(quantized)
    for part in blocks(len(output), columns):
        target = output[part]
        start, count = (row + part.start) * columns, len(target) * columns
        first, end = start // BLOCK, -(-(start + count) // BLOCK)
        codes, steps = all_codes[first:end].int(), all_steps[first:end].int()
        grids = all_grids[torch.arange(first, end, device=quantized.device) // GROUP_BLOCKS].view(-1, 1)
        scales = _scales(steps, grids)
        if bits == 8:
            values = (codes - 128).float().view(-1, BLOCK) * (scales * (1 / 127))
        else:
            values = levels[torch.stack([codes & 15, codes >> 4], dim=2)].view(-1, BLOCK) * scales
        whole_rows = values.view(-1)[start % BLOCK :][:count].view(len(target), columns)
        target.copy_(whole_rows[:, column : column + output.shape[1]])
