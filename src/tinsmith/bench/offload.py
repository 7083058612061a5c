"""An AdamW step with its state on disk, and saving and loading that, on bf16 tensors of Llama-3.2-1B's shapes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from math import prod

import torch

from tinsmith.bench.memory import peaks
from tinsmith.bench.optimizer import llama_shapes
from tinsmith.bench.request import Request, check
from tinsmith.bench.tables import Row, Table
from tinsmith.bench.timing import seconds
from tinsmith.optim import AdamW

_MIB = 2**20


def run(request: Request) -> Iterator[Table]:
    device, (name, shapes) = request.device, llama_shapes(request.device)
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
        return {"s": median} | {unit: size // _MIB for unit, size in list(rises.items())[: 1 if peak.on_host else 2]}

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
