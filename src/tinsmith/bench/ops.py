"""The forward and backward pass of each fused op beside its peers', at the sizes of Llama-3-8B."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tinsmith import ops
from tinsmith.backends import use_backend
from tinsmith.bench.harness import Request, Row, Table, check_close
from tinsmith.bench.measuring import copy_bytes_per_millisecond, dtype_name, median_milliseconds, peaks
from tinsmith.devices import usable_memory
from tinsmith.sizes import GIB

_QUEUED_CALLS = 10
_MOST_ERROR = 0.02  # relative to the first contender; bf16 peers round after every step

_WIDTH, _MLP_WIDTH, _EPS = 4096, 14336, 1e-6
_LENGTH, _HEADS, _HEAD_WIDTH = 2048, (32, 8), 128
_VOCAB_SIZE, _LOSS_WIDTH = 128256, 2048


class Op(NamedTuple):
    name: str
    sizes: str
    contenders: Mapping[str, Any]  # functions of the inputs; the first that runs sets the right answer
    inputs: Sequence[Tensor]
    moved_bytes: int = 0  # the least that both passes must read and write
    variant: str = ""  # ends the table's case


def queued_calls(device: torch.device) -> int:
    """As in a training step, the host queues calls ahead of a GPU. One that it cannot queue fast enough is slow."""
    return 1 if device.type == "cpu" else _QUEUED_CALLS


def _workloads(device: torch.device) -> list[tuple[int, torch.dtype]]:
    """Tokens, in sequences of 2,048, and their dtype."""
    if device.type == "cpu":
        return [(2048, torch.bfloat16), (2048, torch.float32)]
    return [(32768, torch.bfloat16), (8192, torch.bfloat16)] if device.type == "cuda" else [(4096, torch.bfloat16)]


def _for_each_workload(ops: Callable[..., Iterator[Op]]) -> Callable[[Request], Iterator[Table]]:
    """Makes a benchmark of a function that yields ops for a number of tokens, a dtype and a device."""

    def run(request: Request) -> Iterator[Table]:
        device = request.device
        bandwidth, calls = copy_bytes_per_millisecond(device), queued_calls(device)
        for tokens, dtype in _workloads(device):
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

        def run() -> None:
            torch.autograd.grad(function(*leaves), leaves, grad_outputs)

        # A training step wakes autograd's thread once, not for each op.
        with torch.autograd.set_multithreading_enabled(False):
            milliseconds = median_milliseconds(run, request.device, calls)
            with peaks(request.device) as peak:
                for _ in range(calls):
                    run()
        extra = max(0, peak.rise - sum(tensor.nbytes for tensor in (*leaves, *grad_outputs)))
        return Row(milliseconds=milliseconds, floor_milliseconds=floor_milliseconds, extra_bytes=extra)

    case = f"{dtype_name(op.inputs[0].dtype)}, {tokens:,} tokens"
    title = f"{op.name}, forward and backward, {case}, {op.sizes}"
    return Table(title, request.rows(measure, op.contenders), case + op.variant)


def compare_calls(request: Request, name: str, sizes: str, contenders: Mapping[str, Callable[[], Tensor]]) -> Table:
    """For an op without a backward pass. The first call of the first contender that runs sets the right answer."""
    expected: list[Tensor] = []

    @torch.no_grad()
    def measure(call: Callable[[], Tensor]) -> Row:
        got = _sample(call())
        expected[:] = expected or [got]
        check_close(got, expected[0], _MOST_ERROR)
        return Row(milliseconds=median_milliseconds(call, request.device, queued_calls(request.device)))

    return Table(f"{name}, {sizes}", request.rows(measure, contenders), name)


def in_plain_torch(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On Tinsmith's portable path, for an op that torch has nothing like."""
    return use_backend("torch")(function)


def _sample(tensor: Tensor) -> Tensor:
    """A prime step, so that every column has its turn."""
    return tensor.detach().flatten()[:: 1 if tensor.numel() < 2**20 else 101].to(torch.float32, copy=True)


def _liger(path: str, *arguments: object) -> Any:
    return resolve_name(f"liger_kernel.ops.{path}").apply(*arguments)


@_for_each_workload
def glu(tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Op]:
    inputs = [torch.randn(tokens, _MLP_WIDTH, dtype=dtype, device=device) for _ in range(2)]
    contenders = {
        "tinsmith": ops.glu,
        "eager torch": lambda gate, up: F.silu(gate) * up,
        "Liger": lambda gate, up: _liger("swiglu:LigerSiLUMulFunction", gate, up),
    }
    yield Op("SwiGLU", f"width {_MLP_WIDTH:,}", contenders, inputs, 8 * inputs[0].nbytes)


@_for_each_workload
def rms_norm(tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Op]:
    def eager(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS)).to(x.dtype)

    inputs = [torch.randn(shape, dtype=dtype, device=device) for shape in ((tokens, _WIDTH), (_WIDTH,))]
    contenders = {
        "tinsmith": lambda x, weight: ops.rms_norm(x, weight, _EPS),
        "eager torch": eager,
        "torch's rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, _EPS),
        "Liger": lambda x, weight: _liger("rms_norm:LigerRMSNormFunction", x, weight, _EPS),
    }
    yield Op("RMSNorm", f"width {_WIDTH:,}", contenders, inputs, 5 * inputs[0].nbytes)

    heads = inputs[0].view(-1, _HEAD_WIDTH)  # as after a gated delta rule
    gated = {
        "tinsmith": lambda x, gate, weight: ops.gated_rms_norm(x, gate, weight, _EPS),
        "eager torch": lambda x, gate, weight: (eager(x, weight) * F.silu(gate.float())).to(x.dtype),
        "torch's rms_norm": lambda x, gate, weight: F.rms_norm(x, weight.shape, weight, _EPS) * F.silu(gate),
    }
    inputs = [heads, torch.randn_like(heads), inputs[1][:_HEAD_WIDTH]]
    yield Op("Gated RMSNorm", f"heads of {_HEAD_WIDTH}", gated, inputs, 8 * heads.nbytes, ", gated")


@_for_each_workload
def rope(tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Op]:
    """On one layer's queries and keys, laid out as their projections leave them."""
    shapes = [(tokens // _LENGTH, _LENGTH, heads, _HEAD_WIDTH) for heads in _HEADS]
    inputs = [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]
    frequencies = 500000 ** -(torch.arange(0, _HEAD_WIDTH, 2, device=device) / _HEAD_WIDTH)
    angles = torch.arange(_LENGTH, device=device).float().outer(frequencies)
    cos, sin = angles.cos(), angles.sin()
    full_cos, full_sin = (table.repeat(1, 1, 2).to(dtype) for table in (cos, sin))
    phases = torch.complex(cos, sin).unsqueeze(1)

    def eager(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * full_cos + torch.cat((-second, first), -1) * full_sin

    def as_complex(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.transpose(1, 2).float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * phases).flatten(-2).to(x.dtype).transpose(1, 2)

    by_halves = {
        "tinsmith": lambda *both: ops.rope(both, cos, sin),
        "tinsmith, in two calls": lambda *both: tuple(ops.rope(x, cos, sin) for x in both),
        "eager torch": lambda *both: tuple(map(eager, both)),
        "Liger": lambda *both: tuple(_liger("rope:LigerRopeFunction", *both, full_cos, full_sin)),
    }
    interleaved = {
        "tinsmith": lambda *both: ops.rope(both, cos, sin, interleaved=True),
        "complex numbers": lambda *both: tuple(map(as_complex, both)),
    }
    sizes, moved = f"{_HEADS[0]} + {_HEADS[1]} heads of {_HEAD_WIDTH}", 4 * sum(each.nbytes for each in inputs)
    yield Op("RoPE", sizes, by_halves, inputs, moved)
    yield Op("Interleaved RoPE", sizes, interleaved, inputs, moved, ", interleaved")


def loss(request: Request) -> Iterator[Table]:
    """At Llama-3.2-1B's sizes. Its matmuls bound it, so it has no copy floor, and one call keeps a GPU busy."""
    device, dtype = request.device, request.dtype
    tokens = {"cuda": 8192, "mps": 2048}.get(device.type, 256) if usable_memory(device) >= 10 * GIB else 256
    hidden = torch.randn(tokens, _LOSS_WIDTH, dtype=dtype, device=device)
    weight = torch.empty(_VOCAB_SIZE, _LOSS_WIDTH, dtype=dtype, device=device).normal_(std=0.02)
    target = torch.randint(_VOCAB_SIZE, (tokens,), device=device)
    fused = "fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction"
    contenders = {
        "tinsmith": lambda hidden, weight: ops.linear_cross_entropy(hidden, weight, target),
        "unfused, fp32 softmax": lambda hidden, weight: F.cross_entropy((hidden @ weight.t()).float(), target),
        "unfused": lambda hidden, weight: F.cross_entropy(hidden @ weight.t(), target),
        "Liger": lambda hidden, weight: _liger(fused, hidden, weight, target)[0],
    }
    op = Op("Head and loss", f"{_VOCAB_SIZE:,} vocab, width {_LOSS_WIDTH:,}", contenders, [hidden, weight])
    yield compare(request, op, tokens)
