"""Moments to and from their stored form in torch ops, as csrc/core/quantized_state.h has it.

In quantized state, the second moment v lies on an even grid over its float32 bit pattern, and m / sqrt(stored v) on an
even grid around zero. A single moment lies on such a grid itself. Decoded moments are float32: `[blocks, block size]`
for quantized state, and flat otherwise.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.rounding import Noise, narrow, top_bits
from tinsmith.optim.state import block_size, is_quantized, range_of

_MANTISSA_BITS = 23
_WIDEST_SPAN = 32 << _MANTISSA_BITS  # octaves
_LEAST_SECOND_MOMENT = 7 << _MANTISSA_BITS  # 2^-120
_LEAST_RATIO = 2.0**-30
_LEAST_SINGLE_MOMENT = 2.0**-100
_GRID_MARGIN = 1 + 2.0**-19


def in_blocks(values: Tensor, bits: int) -> Tensor:
    """Shape flat values as the moments are. The last element repeats to fill its block, so no grid is stretched."""
    if not is_quantized(bits):
        return values
    missing = -values.numel() % block_size(bits)
    if missing:
        values = torch.cat([values, values[-1:].expand(missing)])
    return values.view(-1, block_size(bits))


def split_headers(headers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's unit, origin and gap, as columns."""
    return headers.view(torch.float32)[:, :1], headers[:, 1:2], headers[:, 2:]


def decode(stored: Sequence[Tensor], bits: int) -> list[Tensor]:
    if not is_quantized(bits):
        return [moment.float() for moment in stored]
    codes, headers = stored[0].to(torch.int32), stored[1]
    if headers.shape[1] == 1:
        codes = torch.cat([codes & 15, codes >> 4], 1) if bits == 4 else codes
        return [(codes - (1 << bits - 1)).float() * headers.view(torch.float32)]
    first_codes, second_codes = (codes >> 4, codes & 15) if bits == 4 else (codes[:, 1::2], codes[:, 0::2])
    unit, origin, gap = split_headers(headers)
    second_moment = (origin + gap * second_codes).view(torch.float32)
    return [(first_codes - (1 << bits - 1)).float() * unit * second_moment.sqrt(), second_moment]


def decode_chunks(stored: list[Tensor], bits: int, begin: int, end: int) -> Iterator[tuple[int, int, list[Tensor]]]:
    """The flat moments of those elements, a chunk at a time. A chunk's ends are counted from `begin`."""
    for start, stop in chunks(end - begin):
        low, high = begin + start, begin + stop
        if is_quantized(bits):
            parts, skipped = [part.contiguous() for part in range_of(stored, bits, low, high)], low % block_size(bits)
        else:
            parts, skipped = [read_range(tensor.detach(), low, high) for tensor in stored], 0
        yield start, stop, [moment.view(-1)[skipped : skipped + stop - start] for moment in decode(parts, bits)]


def encode(moments: Sequence[Tensor], bits: int, noise: Noise) -> list[Tensor]:
    if not is_quantized(bits):
        dtype = torch.bfloat16 if bits == 16 else torch.float32
        return [narrow(moment, dtype, each) for moment, each in zip(moments, (noise.first, noise.second), strict=False)]
    if len(moments) == 1:
        codes, unit = _encode_signed(moments[0], _LEAST_SINGLE_MOMENT, bits, noise.second)
        if bits == 4:
            low, high = codes.chunk(2, 1)
            codes = high << 4 | low
        return [codes.to(torch.uint8), unit]

    first_moment, second_moment = moments
    # Extremes are taken of floats, which order as their bits do: MPS reduces int32 inexactly.
    top = second_moment.amax(1, keepdim=True).view(torch.int32).clamp(min=_LEAST_SECOND_MOMENT)
    least = second_moment.amin(1, keepdim=True).view(torch.int32)
    origin = torch.maximum(least, top - _WIDEST_SPAN).clamp(min=_LEAST_SECOND_MOMENT)
    gap = ((top - origin).float() * (_GRID_MARGIN / ((1 << bits) - 1))).to(torch.int32) + 1
    above = (second_moment.view(torch.int32) - origin).clamp(min=0).float()
    second_codes = _round_to_code(above / gap.float(), bits, noise.second)

    ratios = first_moment * (origin + gap * second_codes).view(torch.float32).rsqrt()
    first_codes, unit = _encode_signed(ratios, _LEAST_RATIO, bits, noise.first)

    codes = first_codes << 4 | second_codes if bits == 4 else torch.stack([second_codes, first_codes], 2).flatten(1)
    return [codes.to(torch.uint8), torch.cat([unit, origin, gap], 1)]


def _encode_signed(values: Tensor, least_top: float, bits: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Codes on an even grid around zero, and the bit pattern of each block's unit."""
    unit = values.abs().amax(1, keepdim=True).clamp(min=least_top) * (_GRID_MARGIN / ((1 << bits - 1) - 1))
    return _round_to_code(values / unit + (1 << bits - 1), bits, noise), unit.view(torch.int32)


def _round_to_code(position: Tensor, bits: int, noise: Tensor) -> Tensor:
    # With 2^bits added, the mantissa is the position in fixed point.
    fraction_bits = _MANTISSA_BITS - bits
    fixed = (position + (1 << bits)).view(torch.int32)
    return ((fixed + top_bits(noise, fraction_bits)) >> fraction_bits) & ((1 << bits) - 1)
