"""One optimizer step on bf16 tensors of Llama-3.2-1B's shapes, and of its rank-16 LoRA adapters."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from math import prod
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.bench.measuring import copy_bytes_per_millisecond, median_milliseconds, peaks, seconds
from tinsmith.devices import usable_memory
from tinsmith.optim import AdamW
from tinsmith.optim.int8 import as_int8
from tinsmith.sizes import GIB

Shapes = list[tuple[int, ...]]

_LAYERS = 16
_MATRICES = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
LAYER: Shapes = [*_MATRICES, (2048,), (2048,)]
_EMBEDDING = (128256, 2048)
_RANK = 16
_MEMORY_FOR_WHOLE_MODEL = 20 * GIB
_LR = 1e-2  # large enough that optimizers which round to nearest move a bf16 weight too

_MEAN_MAGNITUDE = 0.8  # of a standard normal number


class _Contender(NamedTuple):
    path: str
    options: dict[str, Any]
    moved_bytes: (
        int  # for each parameter: weight and state twice, and the gradient once, or twice for a norm or factors
    )
    first_step: float = 1.0  # its mean size, over lr
    is_int8: bool = False


_CONTENDERS: dict[str, tuple[Any, ...]] = {
    "tinsmith 8-bit": ("tinsmith.optim:AdamW8bit", {}, 10),
    "tinsmith 4-bit": ("tinsmith.optim:AdamW4bit", {}, 8),
    "tinsmith 8-bit, clipping": ("tinsmith.optim:AdamW8bit", {"max_grad_norm": 1e3}, 12),
    "torch fused, 16-bit": ("torch.optim:AdamW", {"fused": True}, 14),
    "FlashOptim 8-bit": ("flashoptim:FlashAdamW", {"master_weight_bits": None}, 10),
    "bitsandbytes 8-bit": ("bitsandbytes.optim:AdamW8bit", {}, 10),
    "torchao 8-bit": ("torchao.optim:AdamW8bit", {"bf16_stochastic_round": True}, 10),
    "torchao 4-bit": ("torchao.optim:AdamW4bit", {"bf16_stochastic_round": True}, 8),
    "tinsmith's Lion, 8-bit": ("tinsmith.optim:Lion", {"state_bits": 8}, 8),
    "tinsmith's Lion, 4-bit": ("tinsmith.optim:Lion", {"state_bits": 4}, 7),
    "tinsmith's Adafactor": ("tinsmith.optim:Adafactor", {}, 8, _MEAN_MAGNITUDE),
    "tinsmith's Adafactor, 4-bit momentum": (
        "tinsmith.optim:Adafactor",
        {"momentum": 0.5, "state_bits": 4},
        9,
        _MEAN_MAGNITUDE / 2,
    ),
    "tinsmith's Adafactor, int8 weights": ("tinsmith.optim:Adafactor", {}, 6, _MEAN_MAGNITUDE, True),
    "transformers' Adafactor": (
        "transformers:Adafactor",
        {"relative_step": False, "scale_parameter": False},
        8,
        _MEAN_MAGNITUDE,
    ),
}


def _llama_shapes(device: torch.device) -> tuple[str, Shapes]:
    if device.type != "cpu" and usable_memory(device) >= _MEMORY_FOR_WHOLE_MODEL:
        return "Llama-3.2-1B", [_EMBEDDING, *LAYER * _LAYERS]
    return "two layers of Llama-3.2-1B", LAYER * 2


def in_memory(request: Request) -> Iterator[Table]:
    device = request.device
    adapters: Shapes = [shape for rows, columns in _MATRICES * _LAYERS for shape in ((_RANK, columns), (rows, _RANK))]
    bandwidth = copy_bytes_per_millisecond(device)
    for name, shapes in (_llama_shapes(device), ("its LoRA adapters", adapters)):
        count = sum(map(prod, shapes))
        title = f"A step, bf16, {name}: {len(shapes)} tensors, {count / 1e6:,.0f}M parameters"
        measure = functools.partial(_measure, shapes, count / bandwidth, device)
        yield Table(f"{title}; a copy moves {bandwidth / 1e6:,.0f} GB/s", request.rows(measure, _CONTENDERS), name)


def _measure(shapes: Shapes, floor_per_byte: float, device: torch.device, contender: tuple[Any, ...]) -> Row:
    path, options, moved_bytes, first_step, is_int8 = _Contender(*contender)
    make = resolve_name(path)
    parameters: list[torch.Tensor] = [torch.nn.Parameter(_random(shape, 0.02, device)) for shape in shapes]
    if is_int8:
        parameters = [as_int8(each) if each.dim() > 1 else each for each in parameters]
    for parameter in parameters:
        parameter.grad = _random(parameter.shape, 1e-3, device)
    optimizer = make(parameters, lr=_LR, weight_decay=0, **options)

    # A contender whose first step is wrong is not timed.
    checked = parameters[1]
    assert checked.grad is not None
    before = checked.detach().float().clone()
    optimizer.step()
    travelled = float(((before - checked.detach().float()) * checked.grad.sign()).mean()) / _LR
    check(abs(travelled / first_step - 1) < 0.1, f"its first step is {travelled:.2f} times lr")
    milliseconds = median_milliseconds(optimizer.step, device)
    return Row(milliseconds=milliseconds, floor_milliseconds=moved_bytes * floor_per_byte)


def _random(shape: tuple[int, ...], deviation: float, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, device=device).normal_(std=deviation).bfloat16()  # a CPU samples float32 far faster


def offloaded(request: Request) -> Iterator[Table]:
    """An AdamW step with its state on disk, and saving and loading that state."""
    device, (name, shapes) = request.device, _llama_shapes(request.device)
    weights = [torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    twin = weights[0].clone()
    noise = torch.randn(max(map(prod, shapes)), device=device).bfloat16()
    for each in (twin, *weights):
        each.requires_grad_().grad = noise[: each.numel()].view(each.shape)
    AdamW([twin], seed=0).step()  # which also compiles and tests the kernels

    def measured(action: Callable[[], object], repeats: int = 1) -> dict[str, float]:
        with peaks(device) as peak:
            median = statistics.median(seconds(action, device) for _ in range(repeats))
        rises = {"MiB more on the host": peak.host - peak.host_before, "MiB more on the device": peak.rise}
        return {"s": median} | {unit: size // 2**20 for unit, size in list(rises.items())[: 1 if peak.on_host else 2]}

    with request.folder() as folder:
        first, second = (AdamW(weights, seed=0, offload_dir=folder / each) for each in ("first", "second"))
        assert first.offload is not None
        assert second.offload is not None
        with contextlib.closing(first.offload), contextlib.closing(second.offload):
            start = measured(first.step)
            check(torch.equal(weights[0], twin), "its step is not that of state in memory")
            step = measured(first.step, request.steps or 3)
            # The buffer is taken by the first step.
            rows = [Row("a step", figures=step | {unit: max(start[unit], step[unit]) for unit in start if unit != "s"})]
            rows += [Row("torch.save", figures=measured(lambda: torch.save(first.state_dict(), folder / "saved")))]
            load = measured(lambda: second.load_state_dict(torch.load(folder / "saved", mmap=True)))
            rows += [Row("torch.load(mmap=True), load_state_dict", figures=load)]
            check(torch.equal(*(each.state[weights[0]]["codes"] for each in (first, second))), "the state changed")
            title = f"AdamW on {name}, with {first.offload.bytes_per_step / 1e9:.2f} GB of 8-bit state on disk"
    yield Table(title, rows)
