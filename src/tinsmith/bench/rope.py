"""RoPE on the queries and keys of one Llama-3-8B layer, laid out as their projections leave them."""

from collections.abc import Iterator
from dataclasses import replace
from pkgutil import resolve_name

import torch
from torch import Tensor

from tinsmith import ops
from tinsmith.bench import passes
from tinsmith.bench.request import Request
from tinsmith.bench.tables import Table
from tinsmith.bench.timing import copy_bytes_per_millisecond

_LENGTH = 2048
_HEADS = (32, 8)
_WIDTH = 128


def run(request: Request) -> Iterator[Table]:
    device = request.device
    bandwidth = copy_bytes_per_millisecond(device)
    for tokens, dtype in passes.workloads(device):
        shapes = [(tokens // _LENGTH, _LENGTH, heads, _WIDTH) for heads in _HEADS]
        inputs = [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]
        floor = 4 * sum(tensor.nbytes for tensor in inputs) / bandwidth
        frequencies = 500000 ** -(torch.arange(0, _WIDTH, 2, device=device) / _WIDTH)
        angles = torch.arange(_LENGTH, device=device).float().outer(frequencies)
        sizes = f"{_HEADS[0]} + {_HEADS[1]} heads of {_WIDTH}"
        yield passes.compare(request, "RoPE", sizes, _by_halves(angles, dtype), inputs, floor)
        table = passes.compare(request, "Interleaved RoPE", sizes, _interleaved(angles), inputs, floor)
        yield replace(table, case=f"{table.case}, interleaved")


def _by_halves(angles: Tensor, dtype: torch.dtype) -> dict[str, passes.Function]:
    cos, sin = angles.cos(), angles.sin()
    full_cos, full_sin = (table.repeat(1, 1, 2).to(dtype) for table in (cos, sin))

    def eager(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * full_cos + torch.cat((-second, first), -1) * full_sin

    def liger(queries: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        function = resolve_name("liger_kernel.ops.rope:LigerRopeFunction")
        return tuple(function.apply(queries, keys, full_cos, full_sin))

    return {
        "tinsmith": lambda queries, keys: ops.rope((queries, keys), cos, sin),
        "tinsmith, in two calls": lambda *inputs: tuple(ops.rope(x, cos, sin) for x in inputs),
        "eager torch": lambda *inputs: tuple(map(eager, inputs)),
        "Liger": liger,
    }


def _interleaved(angles: Tensor) -> dict[str, passes.Function]:
    cos, sin = angles.cos(), angles.sin()

    def as_complex(x: Tensor, phases: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.transpose(1, 2).float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * phases).flatten(-2).to(x.dtype).transpose(1, 2)

    phases = torch.complex(cos, sin).unsqueeze(1)
    return {
        "tinsmith": lambda queries, keys: ops.rope((queries, keys), cos, sin, interleaved=True),
        "complex numbers": lambda *inputs: tuple(as_complex(x, phases) for x in inputs),
    }
