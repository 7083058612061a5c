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
_SHIFTS = (0, -96, 80, 160)  # from a block's largest magnitude to the scales that NF4 tries, with either sign


def quantize(values: Tensor, quantized: Tensor, bits: int, rows: int, columns: int, first_group: int) -> None:
    """Quantizes a stretch of the flattened weight."""
    values = functional.pad(values.float(), (0, -len(values) % GROUP)).view(-1, GROUP_BLOCKS, BLOCK)
    magnitudes = values.view(torch.int32) & 0x7FFFFFFF
    values = torch.where(magnitudes < UNQUANTIZABLE_BITS, values, 0.0)
    peaks = (magnitudes.amax(2, keepdim=True).clamp(max=UNQUANTIZABLE_BITS) + (1 << _DROPPED) - 1) >> _DROPPED
    top = peaks.amax(1, keepdim=True).clamp(min=_LEAST_PATTERN)
    bottom = torch.where(peaks > 0, peaks, top).amin(1, keepdim=True) + min(_SHIFTS)
    gap = ((top - bottom + _LAST_STEP - 1) // _LAST_STEP).clamp(max=_WIDEST_GAP)

    def step_to(targets: Tensor) -> Tensor:
        return ((top - targets.clamp(min=_LEAST_PATTERN)).clamp(min=0) // gap).clamp(max=_LAST_STEP)

    scales = step_to(peaks)
    if bits == 8:
        ratios = _ratios(values, top - scales * gap)
        codes = (ratios * 127 + (257 << _UNIT_BITS - 1)) >> _UNIT_BITS
    else:
        levels, bounds = (torch.tensor(each, dtype=torch.int32, device=values.device) for each in (_LEVELS, _BOUNDS))
        octave = (top - scales * gap) & -_OCTAVE
        least = torch.full_like(peaks, torch.inf, dtype=torch.float32)
        codes = torch.zeros_like(magnitudes)
        for shift, sign in itertools.product(_SHIFTS, (0, 1)):
            steps = step_to(peaks + shift)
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
    *parts, grids = QuantizedLayout(bits, rows, columns).parts(quantized)
    grids[first_group:][: len(values)] = (top << _DROPPED | gap).view(-1)
    for part, result in zip(parts, (codes, scales), strict=True):
        target = part[first_group * GROUP_BLOCKS :][: len(values) * GROUP_BLOCKS]
        target.copy_(result.flatten(0, 1)[: len(target)].to(torch.uint8))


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
