"""Whole training steps on random tokens, beside the peers' stacks."""

import contextlib
import importlib.util
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor, nn

import tinsmith
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check, in_subprocess
from tinsmith.bench.measuring import dtype_name, peaks, seconds
from tinsmith.bench.models import CHATS, HYBRID, LLAMA_1B, LLAMA_8B, MISTRAL, MIXTURE, Workload, largest_that_fits
from tinsmith.bench.stacks import ADAPTED, FULL, QLORA, RANK, TINSMITH, Stack, prepare
from tinsmith.devices import release_cache
from tinsmith.optim import step_in_backward
from tinsmith.sizes import GIB

_RATE = 1e-5
_MOST_LOSS_ERROR = 0.01
_MOST_GRADIENT_ERROR = 0.2  # two kinds of NF4 give two slightly different models
_ON_NF4 = f"rank {RANK} on NF4, checkpointed"
_LONGER = 4


def full(request: Request) -> Iterator[Table]:
    return _compare(request, "in full", FULL, *LLAMA_1B, checkpoint=False)


def checkpointed(request: Request) -> Iterator[Table]:
    return _compare(request, "in full, checkpointed", FULL, MISTRAL)


def adapted(request: Request) -> Iterator[Table]:
    return _compare(request, _ON_NF4, ADAPTED, *LLAMA_8B)


def chats(request: Request) -> Iterator[Table]:
    return _compare(request, _ON_NF4, QLORA, CHATS)


def hybrid(request: Request) -> Iterator[Table]:
    return _compare(request, _ON_NF4, QLORA, HYBRID, also_longer=True)


def mixture(request: Request) -> Iterator[Table]:
    return _compare(request, f"{_ON_NF4}, adapters on attention", QLORA, MIXTURE)


def _compare(
    request: Request,
    manner: str,
    stacks: dict[str, Stack],
    *sizes: Workload,
    checkpoint: bool = True,
    also_longer: bool = False,
) -> Iterator[Table]:
    """`also_longer` adds a table of Tinsmith's stacks on longer rows."""
    device, dtype = request.device, request.dtype
    workload, note = largest_that_fits(device, *sizes)
    count = sum(shape.numel() for shape in workload.shapes().values())
    steps = request.steps or (20 if device.type == "cuda" else 5)

    def measure(stack: Stack) -> Row:
        for package in stack.packages:
            if not importlib.util.find_spec(package):  # sooner than a new process would find out
                raise NotMeasuredError(f"not installed ({package})")
        request.require_memory(count * stack.bytes_per_parameter * dtype.itemsize / 2 + 2 * GIB)
        if stack.loads_files and not any(files.iterdir()):
            request.require_disk(count * dtype.itemsize)
            workload.save_random(files, device, dtype)
        planned = _planned(request, benchmark, stack) if stack.optimizer == TINSMITH and not stack.fp32_adapter else {}
        if stack.changes_transformers or device.type != "cuda":  # off CUDA, the process's memory is part of the figure
            result = in_subprocess(benchmark.measure, stack, importing=stack.kernels)
        else:
            result = benchmark.measure(stack)
        benchmark.reference = benchmark.reference or result
        return replace(result.row, figures=result.row.figures | planned)

    cases = [(workload, stacks)]
    if also_longer and device.type == "cuda":
        ours = {name: stack for name, stack in stacks.items() if stack.kernels == "tinsmith" and name in ADAPTED}
        cases.append((replace(workload, length=_LONGER * workload.length), ours))
    with request.folder() as files:
        for sized, contenders in cases:
            benchmark = StepBenchmark(sized, device, dtype, checkpoint, steps, files)
            title = f"A training step, {dtype_name(dtype)}, {sized}, {manner}; the median of {steps}"
            yield Table(title, request.rows(measure, contenders), f"{sized.length:,} tokens" * also_longer, note)


class StepResult(NamedTuple):
    row: Row
    first_loss: float
    first_norm: float  # of the gradient that reaches the embeddings, through every layer
    last_loss: float


@dataclass
class StepBenchmark:
    """Every stack gets the same weights and tokens, and is timed only if its first step is the reference's."""

    workload: Workload
    device: torch.device
    dtype: torch.dtype
    checkpoint: bool
    steps: int
    files: Path | None = None  # of the model, for the stacks that load it
    reference: StepResult | None = None

    def measure(self, stack: Stack) -> StepResult:
        model = prepare(stack, self.workload, self.files, self.device, self.dtype, self.checkpoint)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = resolve_name(stack.optimizer)(trained, lr=_RATE, **stack.options)
        shape = (self.steps + 3, self.workload.rows, self.workload.length)
        tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        batches = tokens.to(self.device).unbind()
        losses: list[Tensor] = []
        norms: list[Tensor] = []
        needs_autocast = stack.kernels == "unsloth" and stack.fp32_adapter

        def step() -> None:
            batch = batches[len(losses)]
            with torch.autocast(self.device.type, self.dtype, enabled=needs_autocast):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        def watch(_: nn.Module, __: object, embedded: Tensor) -> None:
            embedded.requires_grad_().register_hook(lambda gradient: norms.append(gradient.float().norm()))

        with tinsmith.use_backend(stack.backend), contextlib.ExitStack() as undo:
            if stack.in_backward and stack.optimizer == TINSMITH:
                undo.callback(step_in_backward(optimizer).remove)
            elif stack.in_backward:
                undo.callback(resolve_name("flashoptim:enable_gradient_release")(model, optimizer).remove)
            with model.get_input_embeddings().register_forward_hook(watch):
                step()
            loss, norm = losses[0].item(), norms[0].item()
            if self.reference:
                loss_error, norm_error = loss / self.reference.first_loss - 1, norm / self.reference.first_norm - 1
                check(abs(loss_error) < _MOST_LOSS_ERROR, f"its loss is off by {loss_error:.1%}")
                check(abs(norm_error) < _MOST_GRADIENT_ERROR, f"its gradient's norm is off by {norm_error:.0%}")
            release_cache(self.device)
            step()
            median = statistics.median(seconds(step, self.device) for _ in range(self.steps))
            with peaks(self.device) as peak:
                step()
        check(math.isfinite(losses[-1].item()), "its last loss is not finite")
        figures = {"tokens/s": batches[0].numel() / median} | peak.figures()
        return StepResult(Row(milliseconds=median * 1e3, figures=figures), loss, norm, losses[-1].item())


def _planned(request: Request, benchmark: StepBenchmark, stack: Stack) -> dict[str, float]:
    switch = ("off", "on")
    adapter = {"method": stack.adapter, "quantize": "nf4", "target_layers": ",".join(benchmark.workload.adapted)}
    with request.folder() as folder:
        benchmark.workload.config().save_pretrained(folder)
        return request.planned(
            model=folder,
            batch_size=benchmark.workload.rows,
            seq_len=benchmark.workload.length,
            activation_checkpointing=switch[benchmark.checkpoint],
            step_in_backward=switch[stack.in_backward],
            **(adapter if stack.adapter else stack.options),
        )
