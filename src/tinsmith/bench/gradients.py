"""What a step does to bf16 gradients before its update, at the shapes of one of Llama-3.2-1B's layers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.backends import current_backend
from tinsmith.bench.harness import Request, Table
from tinsmith.bench.ops import compare_calls
from tinsmith.bench.optimizer import LAYER
from tinsmith.native.routing import route
from tinsmith.ops.accumulate import accumulate, new_residual
from tinsmith.optim.gradients import host_sum, square_sums
from tinsmith.optim.self_test import SQUARE_SUM


def run(request: Request) -> Iterator[Table]:
    device = request.device
    gradients = [torch.randn(shape, device=device).bfloat16() for shape in LAYER]
    sizes = f"bf16, {len(gradients)} tensors, {sum(map(torch.numel, gradients)) / 1e6:,.0f}M values"

    def our_norm() -> Tensor:
        way = route(SQUARE_SUM, torch.bfloat16, device, current_backend())
        return torch.tensor(host_sum(square_sums(gradients, 1.0, way)) ** 0.5)

    norms = {"tinsmith": our_norm, "torch's get_total_norm": lambda: torch.nn.utils.get_total_norm(gradients).cpu()}
    yield compare_calls(request, "The norm", sizes, norms)

    ours = [(torch.zeros_like(each), new_residual(each), each) for each in gradients]
    narrow, wide = ([torch.zeros_like(each, dtype=dtype) for each in gradients] for dtype in (None, torch.float32))

    def our_sum() -> Tensor:
        for total, residual, term in ours:
            accumulate(total, residual, term)
        return ours[0][0]

    def their_sum(totals: list[Tensor]) -> Tensor:
        for total, term in zip(totals, gradients, strict=True):
            total.add_(term)
        return totals[0]

    sums = {
        "tinsmith": our_sum,
        "torch, summed in bf16": lambda: their_sum(narrow),
        "torch, summed in fp32": lambda: their_sum(wide),
    }
    yield compare_calls(request, "Accumulating", sizes, sums)
