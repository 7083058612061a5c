"""The training loop. It knows nothing of tokenizers, files or terminals: it takes a task and yields a record a step."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from tinsmith import devices
from tinsmith.optim import AdamW
from tinsmith.training.schedule import Schedule
from tinsmith.training.settings import Settings
from tinsmith.training.task import Batch, Task

# The optimizer does the clipping. If it has a `last_grad_norm` that is not finite, it has skipped its step.
OptimizerFactory = Callable[[list[nn.Parameter], Settings], Optimizer]


@dataclass(frozen=True)
class StepRecord:
    """One line of metrics.jsonl. JSON has no NaN, so a value that was not finite is None."""

    step: int
    loss: float | None
    epoch: int
    lr: float
    grad_norm: float | None
    skipped: bool
    tokens: int
    tokens_per_second: float
    memory_bytes: int
    seconds: float


def make_optimizer(parameters: list[nn.Parameter], settings: Settings) -> Optimizer:
    return AdamW(
        parameters,
        lr=settings.lr,
        weight_decay=0.0,
        state_bits=settings.state_bits,
        seed=settings.seed,
        max_grad_norm=settings.clipping_norm,
    )


def trainable_parameters(task: Task) -> list[nn.Parameter]:
    return [parameter for parameter in task.model.parameters() if parameter.requires_grad]


def train(task: Task, optimizer: Optimizer, schedule: Schedule) -> Iterator[StepRecord]:
    """Take the schedule's steps. At each yield the weights are whole, so the caller may evaluate, save or stop."""
    device = task.precision.device
    torch.manual_seed(schedule.settings.seed)  # for dropout
    for step in range(1, schedule.steps + 1):
        started = time.perf_counter()
        rate = schedule.learning_rate(step)
        for group in optimizer.param_groups:
            group["lr"] = rate
        batches = [task.batch(rows) for rows in schedule.batches(step)]
        loss = _accumulate_gradients(task, batches)
        norm = None
        if math.isfinite(loss):
            optimizer.step()
            norm = getattr(optimizer, "last_grad_norm", None)
        devices.synchronize(device)
        memory = devices.memory_in_use(device)
        optimizer.zero_grad()
        seconds = time.perf_counter() - started
        tokens = sum(batch.token_count for batch in batches)
        yield StepRecord(
            step=step,
            loss=_if_finite(loss),
            epoch=schedule.epoch(step),
            lr=rate,
            grad_norm=_if_finite(norm),
            skipped=not math.isfinite(loss if norm is None else norm),
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            memory_bytes=memory,
            seconds=seconds,
        )


def _accumulate_gradients(task: Task, batches: list[Batch]) -> float:
    """Every target of the step weighs the same, however the rows fall into batches."""
    task.model.train()
    targets = sum(batch.target_count for batch in batches)
    total = torch.zeros((), dtype=torch.float32, device=task.precision.device)
    with task.precision.computing():
        for batch in batches:
            loss = batch.summed_loss() / targets
            loss.backward()
            total += loss.detach()
    return total.item()


@torch.no_grad()
def held_out_loss(task: Task, batch_size: int) -> float | None:
    """The mean loss per held-out target; None if nothing is held out or the loss is not finite."""
    task.model.eval()
    rows = range(task.row_count(held_out=True))
    total, targets = 0.0, 0
    with task.precision.computing():
        for start in rows[::batch_size]:
            batch = task.batch(rows[start : start + batch_size], held_out=True)
            total += batch.summed_loss().item()
            targets += batch.target_count
    return _if_finite(total / targets) if targets else None


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
