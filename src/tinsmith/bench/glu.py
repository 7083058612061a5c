"""The gated unit of Llama-3-8B's MLP."""

from collections.abc import Iterator
from pkgutil import resolve_name

import torch

from tinsmith import ops
from tinsmith.bench import passes
from tinsmith.bench.request import Request
from tinsmith.bench.tables import Table
from tinsmith.bench.timing import copy_bytes_per_millisecond

_WIDTH = 14336


def run(request: Request) -> Iterator[Table]:
    device = request.device
    bandwidth = copy_bytes_per_millisecond(device)
    contenders: dict[str, passes.Function] = {
        "tinsmith": ops.glu,
        "eager torch": lambda gate, up: torch.nn.functional.silu(gate) * up,
        "Liger": lambda gate, up: resolve_name("liger_kernel.ops.swiglu:LigerSiLUMulFunction").apply(gate, up),
    }
    for tokens, dtype in passes.workloads(device):
        inputs = [torch.randn(tokens, _WIDTH, dtype=dtype, device=device) for _ in range(2)]
        floor = 8 * inputs[0].nbytes / bandwidth
        yield passes.compare(request, "SwiGLU", f"width {_WIDTH:,}", contenders, inputs, floor)
