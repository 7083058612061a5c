"""Times the forward and backward pass of an op beside its peers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tinsmith.bench.memory import peaks
from tinsmith.bench.request import Request, check
from tinsmith.bench.tables import Row, Table
from tinsmith.bench.timing import dtype_name, median_milliseconds

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# As in a training step, the host queues calls ahead of a GPU. One that it cannot queue fast enough is still slow.
_QUEUED_CALLS = 10
_MOST_ERROR = 0.02  # relative to the first contender; bf16 peers round after every step


def workloads(device: torch.device) -> list[tuple[int, torch.dtype]]:
    """Tokens, in sequences of 2,048, and their dtype."""
    if device.type == "cpu":
        return [(2048, torch.bfloat16), (2048, torch.float32)]
    return [(32768, torch.bfloat16), (8192, torch.bfloat16)] if device.type == "cuda" else [(4096, torch.bfloat16)]


def compare(
    request: Request,
    op: str,
    sizes: str,
    contenders: Mapping[str, Function],
    inputs: Sequence[Tensor],
    floor_milliseconds: float | None,
    *,
    queued: bool = True,
) -> Table:
    """The first contender that runs sets the right answer."""
    device = request.device
    shape = inputs[0].shape
    tokens = shape[0] * shape[2] if len(shape) == 4 else shape[0]  # heads lie between the batch and the positions
    calls = _QUEUED_CALLS if queued and device.type != "cpu" else 1
    expected: list[Tensor] = []

    def measure(function: Function) -> Row:
        # Each gets its own tensors, since some peers overwrite their inputs and their incoming gradients.
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        outputs = _as_tuple(function(*leaves))
        samples = [_sample(output) for output in outputs]
        upstream = [output.detach().clone() if output.dim() else torch.ones_like(output) for output in outputs]
        samples += map(_sample, torch.autograd.grad(outputs, leaves, upstream))
        del outputs
        expected[:] = expected or samples
        for got, wanted in zip(samples, expected, strict=True):
            error = float((got - wanted).norm() / wanted.norm())
            check(error <= _MOST_ERROR, f"off by {error:.0%}")

        def run() -> None:
            # A training step wakes autograd's thread once, not for each op.
            with torch.autograd.set_multithreading_enabled(False):
                for _ in range(calls):
                    torch.autograd.grad(function(*leaves), leaves, upstream)

        milliseconds = median_milliseconds(run, device) / calls
        with peaks(device) as peak:
            run()
        extra = max(0, peak.rise - sum(tensor.nbytes for tensor in (*leaves, *upstream)))
        return Row(milliseconds=milliseconds, floor_milliseconds=floor_milliseconds, extra_bytes=extra)

    case = f"{dtype_name(inputs[0].dtype)}, {tokens:,} tokens"
    return Table(f"{op}, forward and backward, {case}, {sizes}", request.rows(measure, contenders), case)


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _sample(tensor: Tensor) -> Tensor:
    """A prime step, so that every column has its turn."""
    return tensor.detach().flatten()[:: 1 if tensor.numel() < 2**20 else 101].to(torch.float32, copy=True)
