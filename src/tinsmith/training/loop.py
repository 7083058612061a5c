"""The training loop. It knows nothing of tokenizers, files or terminals: it takes a task and yields a record a step."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tinsmith import devices
from tinsmith.allocators import swap_in_use
from tinsmith.backends import current_backend, use_backend
from tinsmith.optim.accumulation import GradientSums
from tinsmith.training.schedule import Schedule
from tinsmith.training.task import Batch, Task, in_batches

_NAMED_ROWS = 8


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
    swap_bytes: int
    seconds: float
    skipped_rows: str | None = None
    held_out_loss: float | None = None
    # These are of preference data.
    margin: float | None = None
    accuracy: float | None = None
    held_out_margin: float | None = None
    held_out_accuracy: float | None = None


def trainable_parameters(task: Task) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in task.model.named_parameters() if parameter.requires_grad}


def train(
    task: Task, optimizer: Optimizer, schedule: Schedule, *, after: int = 0, rank: int = 0, in_backward: bool = False
) -> Iterator[StepRecord]:
    """Take the schedule's steps from `after` on. At each yield the caller may evaluate, save or stop.

    `in_backward` says that the optimizer steps by itself during each backward pass.
    """
    device = task.precision.device
    trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    devices.keep_freed_memory(device)
    for step in range(after + 1, schedule.steps + 1):
        started = time.perf_counter()
        torch.manual_seed(schedule.seed(step, rank))
        rate = schedule.learning_rate(step)
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        if task.baselines:
            task.baselines.survey(task, schedule.batches(step), False)
        rows = [each for batch in schedule.batches(step) for each in task.passes.of(batch)]
        batches = [task.batch(each, step=step) for each in rows]
        loss = _accumulate_gradients(task, trained, batches, in_backward)
        norm = None
        if math.isfinite(loss):
            optimizer.step()
            norm = getattr(optimizer, "last_grad_norm", None)
        skipped = not math.isfinite(loss if norm is None or in_backward else norm)
        devices.synchronize(device)
        memory = devices.memory_in_use(device)
        optimizer.zero_grad()
        seconds = time.perf_counter() - started
        tokens, figures = sum(batch.token_count for batch in batches), _mean_figures(batches)
        yield StepRecord(
            step=step,
            loss=_if_finite(loss),
            epoch=schedule.epoch(step),
            lr=rate,
            grad_norm=_if_finite(norm),
            skipped=skipped,
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            memory_bytes=memory,
            swap_bytes=swap_in_use(),
            seconds=seconds,
            skipped_rows=_blamed_rows(task, step, [row for each in rows for row in each]) if skipped else None,
            margin=figures.get("margin"),
            accuracy=figures.get("accuracy"),
        )


def _mean_figures(batches: list[Batch]) -> dict[str, float | None]:
    targets, names = sum(batch.target_count for batch in batches), batches[0].figures
    return {name: _if_finite(sum(batch.figures[name].item() for batch in batches) / targets) for name in names}


def _accumulate_gradients(task: Task, trained: Iterable[Tensor], batches: list[Batch], in_backward: bool) -> float:
    """Every target of the step weighs the same, however the rows fall into batches."""
    task.set_training(True)
    targets = sum(batch.target_count for batch in batches)
    total = torch.zeros((), dtype=torch.float32, device=task.precision.device)
    sums = GradientSums(trained, len(batches))
    with task.precision.computing(), use_backend(current_backend()):  # or every op would ask the environment
        for batch in batches:
            loss = batch.summed_loss() / targets
            # Asking makes the host wait, which is worth it only where the backward pass cannot be undone.
            if not in_backward or math.isfinite(loss.item()):
                with sums.adding():
                    loss.backward()
            total += loss.detach()
    return total.item()


@torch.no_grad()
def _blamed_rows(task: Task, step: int, rows: list[int]) -> str:
    """The rows whose loss is not finite by itself, or else all of the step's."""
    with task.precision.computing():
        losses = {row: task.batch([row], step=step).summed_loss().item() for row in rows}
    blamed = [row for row in rows if not math.isfinite(losses[row])] or rows
    more = len(blamed) - _NAMED_ROWS
    return task.describe_rows(sorted(blamed)[:_NAMED_ROWS]) + (f"; and {more} more" if more > 0 else "")


def held_out_loss(task: Task, batch_size: int) -> float | None:
    """The mean loss per held-out target; None if nothing is held out or the loss is not finite."""
    return held_out_scores(task, batch_size)["loss"]


def held_out_scores(task: Task, batch_size: int) -> dict[str, float | None]:
    """That loss, and the means of the batches' other figures."""
    batches, sums = in_batches(task.row_count(held_out=True), batch_size), dict[str, float]()
    if task.baselines and batches:
        task.baselines.survey(task, batches, True)
    total, targets = score(task, batches, held_out=True, sums=sums)
    return {name: _if_finite(each / targets) if targets else None for name, each in {"loss": total, **sums}.items()}


@torch.no_grad()
def score(
    task: Task, batches: Iterable[Sequence[int]], *, held_out: bool = False, sums: dict[str, float] | None = None
) -> tuple[float, int]:
    """The summed loss of these rows, without dropout, and their number of targets. `sums` gets their other figures."""
    task.set_training(False)
    total, targets = 0.0, 0
    with task.precision.computing():
        for rows in (each for batch in batches for each in task.passes.of(batch, held_out=held_out)):
            batch = task.batch(rows, held_out=held_out)
            total += batch.summed_loss().item()
            targets += batch.target_count
            if sums is not None:
                sums |= {name: sums.get(name, 0) + each.item() for name, each in batch.figures.items()}
    return total, targets


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
