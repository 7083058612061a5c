"""RMSNorm at Llama-3-8B's width."""

from collections.abc import Iterator
from pkgutil import resolve_name

import torch
from torch import Tensor

from tinsmith import ops
from tinsmith.bench import passes
from tinsmith.bench.request import Request
from tinsmith.bench.tables import Table
from tinsmith.bench.timing import copy_bytes_per_millisecond

_WIDTH = 4096
_EPS = 1e-6
_LIGER = "liger_kernel.ops.rms_norm:LigerRMSNormFunction"


def run(request: Request) -> Iterator[Table]:
    device = request.device
    bandwidth = copy_bytes_per_millisecond(device)
    contenders: dict[str, passes.Function] = {
        "tinsmith": lambda x, weight: ops.rms_norm(x, weight, _EPS),
        "eager torch": _eager,
        "torch's rms_norm": lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, _EPS),
        "Liger": lambda x, weight: resolve_name(_LIGER).apply(x, weight, _EPS),
    }
    for tokens, dtype in passes.workloads(device):
        x, weight = (torch.randn(shape, dtype=dtype, device=device) for shape in ((tokens, _WIDTH), (_WIDTH,)))
        yield passes.compare(request, "RMSNorm", f"width {_WIDTH:,}", contenders, [x, weight], 5 * x.nbytes / bandwidth)


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS)).to(x.dtype)
