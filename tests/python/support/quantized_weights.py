"""Quantized weights for the kernels' tests, and a reader of them that is written from the format's description."""

import struct

import numpy as np
import pytest
import torch

from tinsmith.ops.quantization import SCHEMES, QuantizedLayout, quantize_weight

from support.rows import random
from support.runners import CPU

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def nf4_levels():
    """From the QLoRA paper's recipe."""
    edge = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (torch.special.ndtri(torch.linspace(0.5, edge, count, dtype=torch.float64)) for count in (9, 8))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).numpy()


def read(packed):
    """The weight in float64."""
    data = packed.cpu().numpy()
    _, _, bits, rows, columns = struct.unpack("<4sHHII", data[:16].tobytes())
    blocks = -(-rows * columns // 64)
    codes, grids, steps = np.split(data[16:], [blocks * 8 * bits, -blocks])
    grids = grids.view("<u4").repeat(32)[:blocks]
    sizes = ((grids >> 12) - (steps & 127) * (grids & 4095) << 12).view("<f4").astype(np.float64)
    levels = (codes - 128.0) / 127 if bits == 8 else nf4_levels()[np.stack([codes & 15, codes >> 4], 1)]
    values = levels.reshape(-1, 64) * np.where(steps > 127, -sizes, sizes)[:, None]
    return torch.from_numpy(values.reshape(-1)[: rows * columns].reshape(rows, columns))


def packed_on(runner, rows, columns, scheme):
    with CPU.active():
        packed = quantize_weight(random(rows, columns, deviation=columns**-0.5), scheme)
    return packed.to(runner.device), QuantizedLayout.of(packed)
