"""Whole training steps on random tokens, beside the peers' stacks."""

import contextlib
import importlib.util
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tinsmith
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check, in_subprocess
from tinsmith.bench.measuring import dtype_name, peaks, seconds
from tinsmith.bench.models import LLAMA_1B, LLAMA_8B, MISTRAL, Workload, largest_that_fits
from tinsmith.bench.quantized import peer_layer
from tinsmith.devices import release_cache
from tinsmith.models.loading import checkpoint_activations
from tinsmith.optim import step_in_backward
from tinsmith.sizes import GIB

_RATE = 1e-5
_RANK = 16
_MOST_LOSS_ERROR = 0.01
_MOST_GRADIENT_ERROR = 0.2  # two kinds of NF4 give two slightly different models
_TINSMITH = "tinsmith.optim:AdamW"


@dataclass(frozen=True)
class Stack:
    kernels: str  # the package that the model's come from
    optimizer: str = "torch.optim:AdamW"
    bytes_per_parameter: float = 8  # of bf16 weights, gradients and state
    options: dict[str, Any] = field(default_factory=lambda: {"fused": True})
    in_backward: bool = False
    adapter: str | None = None  # on NF4 weights
    fp32_adapter: bool = False
    backend: str = "auto"


FULL = {
    "transformers + torch's AdamW": Stack("transformers"),
    "tinsmith + torch's AdamW": Stack("tinsmith"),
    "tinsmith, 8-bit": Stack("tinsmith", _TINSMITH, 6.05, {"state_bits": 8}),
    "tinsmith, 8-bit, in backward": Stack("tinsmith", _TINSMITH, 4.05, {"state_bits": 8}, in_backward=True),
    "tinsmith, 4-bit, in backward": Stack("tinsmith", _TINSMITH, 3.1, {"state_bits": 4}, in_backward=True),
    "Liger + torch's AdamW": Stack("liger_kernel"),
    "Liger + FlashOptim, in backward": Stack("liger_kernel", "flashoptim:FlashAdamW", 5.1, {}, in_backward=True),
    "Liger + bitsandbytes, 8-bit": Stack("liger_kernel", "bitsandbytes.optim:AdamW8bit", 6.05, {}),
}
_LORA = Stack("tinsmith", _TINSMITH, 2, {}, adapter="lora")  # the model is built before it is quantized
_ADAPTED = {
    "tinsmith": _LORA,
    "tinsmith, its own attention kernel": replace(_LORA, backend="native"),
    "tinsmith, fp32 adapters": replace(_LORA, fp32_adapter=True),
    "tinsmith, LoKr": replace(_LORA, adapter="lokr"),
    "peft + bitsandbytes": Stack("transformers", bytes_per_parameter=2, adapter="lora"),
    "peft + bitsandbytes + Liger": Stack("liger_kernel", bytes_per_parameter=2, adapter="lora"),
}


def full(request: Request) -> Iterator[Table]:
    yield _compare(request, "in full", FULL, *LLAMA_1B, checkpoint=False)


def checkpointed(request: Request) -> Iterator[Table]:
    yield _compare(request, "in full, checkpointed", FULL, MISTRAL, checkpoint=True)


def adapted(request: Request) -> Iterator[Table]:
    yield _compare(request, f"rank {_RANK} on NF4, checkpointed", _ADAPTED, *LLAMA_8B, checkpoint=True)


def _compare(request: Request, manner: str, stacks: dict[str, Stack], *sizes: Workload, checkpoint: bool) -> Table:
    device, dtype = request.device, request.dtype
    workload, note = largest_that_fits(device, *sizes)
    count = sum(shape.numel() for shape in workload.shapes().values())
    steps = request.steps or (20 if device.type == "cuda" else 5)
    benchmark = StepBenchmark(workload, device, dtype, checkpoint, steps)

    def measure(stack: Stack) -> Row:
        quantizer = "bitsandbytes" if stack.adapter and stack.kernels != "tinsmith" else "tinsmith"
        for package in (stack.kernels, stack.optimizer.replace(":", ".").partition(".")[0], quantizer):
            if not importlib.util.find_spec(package):  # sooner than a new process would find out
                raise NotMeasuredError(f"not installed ({package})")
        request.require_memory(count * stack.bytes_per_parameter * dtype.itemsize / 2 + 2 * GIB)
        planned = _planned(request, benchmark, stack) if stack.optimizer == _TINSMITH and not stack.fp32_adapter else {}
        # Liger changes transformers for the whole process. Off CUDA, the process's memory is part of the figure.
        alone = stack.kernels == "liger_kernel" or device.type != "cuda"
        result = in_subprocess(benchmark.measure, stack) if alone else benchmark.measure(stack)
        benchmark.reference = benchmark.reference or result
        return replace(result.row, figures=result.row.figures | planned)

    title = f"A training step, {dtype_name(dtype)}, {workload}, {manner}; the median of {steps}"
    return Table(title, request.rows(measure, stacks), note=note)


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
    reference: StepResult | None = None

    def measure(self, stack: Stack) -> StepResult:
        model = self._model(stack)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = resolve_name(stack.optimizer)(trained, lr=_RATE, **stack.options)
        shape = (self.steps + 3, self.workload.rows, self.workload.length)
        tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        batches = tokens.to(self.device).unbind()
        losses: list[Tensor] = []
        norms: list[Tensor] = []

        def step() -> None:
            batch = batches[len(losses)]
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        def watch(_: nn.Module, __: object, embedded: Tensor) -> None:
            embedded.requires_grad_().register_hook(lambda gradient: norms.append(gradient.float().norm()))

        with tinsmith.use_backend(stack.backend), contextlib.ExitStack() as undo:
            if stack.in_backward and stack.optimizer == _TINSMITH:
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

    def _model(self, stack: Stack) -> Any:
        if stack.kernels == "liger_kernel":
            resolve_name("liger_kernel.transformers:apply_liger_kernel_to_llama")()
        model = self.workload.random_model(self.device, self.dtype)
        if self.checkpoint:
            checkpoint_activations(model)
        if stack.adapter:
            model = _with_adapter(model, stack)
        if stack.kernels == "tinsmith":
            tinsmith.patch(model)
        return model.train()


def _with_adapter(model: Any, stack: Stack) -> Any:
    import peft  # it takes seconds

    dtype = torch.float32 if stack.fp32_adapter else model.dtype
    if stack.kernels == "tinsmith":
        tinsmith.quantize(model, "nf4")
    else:
        for name, layer in model.model.layers.named_modules():
            if type(layer) is nn.Linear:
                model.model.layers.set_submodule(name, peer_layer(layer.weight.detach()))
        model.is_loaded_in_4bit = True  # which makes peft use its layers for bitsandbytes
    shared: dict[str, Any] = {"r": _RANK, "target_modules": "all-linear"}
    lora = peft.LoraConfig(lora_alpha=2 * _RANK, **shared)
    lokr = peft.LoKrConfig(alpha=2 * _RANK, decompose_factor=8, **shared)
    model = peft.get_peft_model(model, lokr if stack.adapter == "lokr" else lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model


def _planned(request: Request, benchmark: StepBenchmark, stack: Stack) -> dict[str, float]:
    switch = ("off", "on")
    with request.folder() as folder:
        benchmark.workload.config().save_pretrained(folder)
        return request.planned(
            model=folder,
            batch_size=benchmark.workload.rows,
            seq_len=benchmark.workload.length,
            activation_checkpointing=switch[benchmark.checkpoint],
            step_in_backward=switch[stack.in_backward],
            **({"method": stack.adapter, "quantize": "nf4"} if stack.adapter else stack.options),
        )
