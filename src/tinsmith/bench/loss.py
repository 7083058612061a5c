"""The output head and the loss of Llama-3.2-1B."""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tinsmith import ops
from tinsmith.bench import passes
from tinsmith.bench.request import Request
from tinsmith.bench.tables import Table
from tinsmith.bench.timing import fast_dtype
from tinsmith.devices import usable_memory
from tinsmith.sizes import GIB

_WORDS = 128256
_WIDTH = 2048
_TOKENS = {"cuda": 8192, "mps": 2048}
_FEW_TOKENS = 256
_MEMORY_FOR_MANY = 10 * GIB


def run(request: Request) -> Iterator[Table]:
    device = request.device
    tokens = _TOKENS.get(device.type, _FEW_TOKENS) if usable_memory(device) >= _MEMORY_FOR_MANY else _FEW_TOKENS
    dtype = fast_dtype(device)
    hidden = torch.randn(tokens, _WIDTH, dtype=dtype, device=device)
    weight = torch.empty(_WORDS, _WIDTH, dtype=dtype, device=device).normal_(std=0.02)
    target = torch.randint(_WORDS, (tokens,), device=device)

    def liger(hidden: Tensor, weight: Tensor) -> Any:
        function = resolve_name("liger_kernel.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction")
        return function.apply(hidden, weight, target)[0]

    contenders: dict[str, passes.Function] = {
        "tinsmith": lambda hidden, weight: ops.linear_cross_entropy(hidden, weight, target),
        "unfused, fp32 softmax": lambda hidden, weight: F.cross_entropy((hidden @ weight.t()).float(), target),
        "unfused": lambda hidden, weight: F.cross_entropy(hidden @ weight.t(), target),
        "Liger": liger,
    }
    sizes = f"{_WORDS:,} words, width {_WIDTH:,}"
    yield passes.compare(request, "Head and loss", sizes, contenders, [hidden, weight], None, queued=False)
