"""Times the forward and backward pass of an op beside its peers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.bench.memory import peaks
from tinsmith.bench.request import Request, check_close
from tinsmith.bench.tables import Row, Table
from tinsmith.bench.timing import copy_bytes_per_millisecond, dtype_name, median_milliseconds, repeated

# As in a training step, the host queues calls ahead of a GPU. One that it cannot queue fast enough is still slow.
_QUEUED_CALLS = 10
_MOST_ERROR = 0.02  # relative to the first contender; bf16 peers round after every step


class Op(NamedTuple):
    name: str
    sizes: str
    contenders: Mapping[str, Any]  # functions of the inputs; the first that runs sets the right answer
    inputs: Sequence[Tensor]
    moved_bytes: int = 0  # the least that both passes must read and write
    variant: str = ""  # ends the table's case


def workloads(device: torch.device) -> list[tuple[int, torch.dtype]]:
    """Tokens, in sequences of 2,048, and their dtype."""
    if device.type == "cpu":
        return [(2048, torch.bfloat16), (2048, torch.float32)]
    return [(32768, torch.bfloat16), (8192, torch.bfloat16)] if device.type == "cuda" else [(4096, torch.bfloat16)]


def for_each_workload(ops: Callable[..., Iterator[Op]]) -> Callable[[Request], Iterator[Table]]:
    """Makes a benchmark of a function that yields ops for a number of tokens, a dtype and a device."""

    def run(request: Request) -> Iterator[Table]:
        device = request.device
        bandwidth, calls = copy_bytes_per_millisecond(device), 1 if device.type == "cpu" else _QUEUED_CALLS
        for tokens, dtype in workloads(device):
            for op in ops(tokens, dtype, device):
                yield compare(request, op, tokens, op.moved_bytes / bandwidth, calls)

    return run


def compare(request: Request, op: Op, tokens: int, floor_milliseconds: float | None = None, calls: int = 1) -> Table:
    expected: list[Tensor] = []

    def measure(function: Callable[..., Any]) -> Row:
        # Each gets its own tensors, since some peers overwrite their inputs and `grad_outputs`.
        leaves = [tensor.clone().requires_grad_() for tensor in op.inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        samples = [_sample(output) for output in outputs]
        grad_outputs = [output.detach().clone() if output.dim() else torch.ones_like(output) for output in outputs]
        samples += map(_sample, torch.autograd.grad(outputs, leaves, grad_outputs))
        del outputs
        expected[:] = expected or samples
        for got, wanted in zip(samples, expected, strict=True):
            check_close(got, wanted, _MOST_ERROR)
        run = repeated(lambda: torch.autograd.grad(function(*leaves), leaves, grad_outputs), calls)
        # A training step wakes autograd's thread once, not for each op.
        with torch.autograd.set_multithreading_enabled(False):
            milliseconds = median_milliseconds(run, request.device) / calls
            with peaks(request.device) as peak:
                run()
        extra = max(0, peak.rise - sum(tensor.nbytes for tensor in (*leaves, *grad_outputs)))
        return Row(milliseconds=milliseconds, floor_milliseconds=floor_milliseconds, extra_bytes=extra)

    case = f"{dtype_name(op.inputs[0].dtype)}, {tokens:,} tokens"
    title = f"{op.name}, forward and backward, {case}, {op.sizes}"
    return Table(title, request.rows(measure, op.contenders), case + op.variant)


def _sample(tensor: Tensor) -> Tensor:
    """A prime step, so that every column has its turn."""
    return tensor.detach().flatten()[:: 1 if tensor.numel() < 2**20 else 101].to(torch.float32, copy=True)
