"""A task spread over processes. Each takes its share of every batch, so a run is the same whatever their number."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from tinsmith import devices
from tinsmith.errors import Setting
from tinsmith.messages import note
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.ops.quantization.trainable import as_stored
from tinsmith.optim.accumulation import reduces_in_fp32
from tinsmith.processes import HAS_COLLECTIVES, Processes
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import trainable_parameters
from tinsmith.training.sharding import gathered, shard
from tinsmith.training.task import Batch, Measure, Task

_STAGED_ELEMENTS = 16 << 20


def take_device(settings: Settings, processes: Processes) -> torch.device:
    """This process's device: among CUDA cards, its own."""
    device = devices.device(settings.device)
    settings.check_distributed(device.type)
    if settings.batch_size < processes.count:
        asked, count = Setting("batch_size", settings.batch_size), processes.count
        note(f"warning: each batch is shared out, so {asked} leaves some of {count} processes no row; raise it")
    if device.type == "cuda":
        device = devices.device(f"cuda:{processes.local_rank}") if device.index is None else device
        torch.cuda.set_device(device)
    return device


class _Root(nn.Module):
    """DDP and FSDP2 hook into one module's `forward`, while a task calls whichever parts of its model it likes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, summed_loss: Callable[[], Tensor]) -> Tensor:
        return summed_loss()


class DistributedTask(Task):
    """Its batches give the loss, the counts and the gradients of all the rows, alike in every process."""

    def __init__(self, task: Task, processes: Processes, mode: str) -> None:
        self.model, self.precision, self.plan, self.data_notes = task.model, task.precision, task.plan, task.data_notes
        self.notes = [*task.notes, f"{processes.count} processes share each batch, under {mode.upper()}"]
        self.fingerprint, self.prompting, self.row_groups = task.fingerprint, task.prompting, task.row_groups
        # Each has planned for its own memory, and all must make the same passes.
        limits = filter(None, processes.each(lambda: task.passes.most_tokens))
        self.passes = replace(task.passes, most_tokens=min(limits, default=None), processes=processes.count)
        self._task, self._processes, self.baselines = task, processes, task.baselines
        self._root: Any = _Root(task.model)
        self._batch_count = 0
        self._unsaved: set[str] = set()
        self._shards = mode == "fsdp"
        self._staged = self.precision.device.type not in HAS_COLLECTIVES
        self._broadcast()
        if self._shards:
            self._unsaved = shard(self._root, self.model, self.precision.device, processes)
        elif not self._staged:
            self._replicate()

    def row_count(self, *, held_out: bool = False) -> int:
        return self._task.row_count(held_out=held_out)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return self._task.describe_rows(rows)

    def save(self, folder: Path) -> None:
        self._task.save(folder)

    def save_beside_final(self, folder: Path) -> None:
        self._task.save_beside_final(folder)

    def write_samples(self, folder: Path, step: int, *, last: bool) -> None:
        self._task.write_samples(folder, step, last=last)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        """Replicas exchange gradients in the backward pass of the batch that was made last."""
        processes = self._processes
        own = rows[processes.rank :: processes.count]
        # With no row left for it, a process still takes part in every exchange, and its loss counts for nothing.
        batch, weight = self._task.batch(own or rows[:1], step=step, held_out=held_out), int(len(own) > 0)
        targets, tokens = processes.total(weight * batch.target_count, weight * batch.token_count)
        self._batch_count = number = self._batch_count + 1
        figures: dict[str, Tensor] = {}

        def summed_loss() -> Tensor:
            is_last = number == self._batch_count
            with nullcontext() if is_last or self._shards or self._staged else self._root.no_sync():
                loss: Tensor = self._root(batch.summed_loss) * weight
            if self._shards and not loss.requires_grad:
                self._root.reshard()  # which is otherwise left to the backward pass
            if self._staged and is_last and loss.requires_grad:
                loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self._average))
            total, *others = processes.total(loss.item(), *(weight * each.item() for each in batch.figures.values()))
            figures.update(zip(batch.figures, map(torch.tensor, others), strict=True))
            # The value is everyone's. The gradient is this process's, scaled since gradients are averaged.
            return (loss - loss.detach()) * processes.count + total

        return Batch(summed_loss, int(targets), int(tokens), figures)

    def _measured_pass(self, measure: Measure, rows: Sequence[int]) -> Tensor:
        rank, count = self._processes.rank, self._processes.count
        own = self._root(lambda: measure(rows[rank::count] or rows[:1])).tolist()
        if self._shards:
            self._root.reshard()
        shares = self._processes.each(lambda: own)
        return torch.tensor([shares[place % count][place // count] for place in range(len(rows))])

    def gathered(self) -> AbstractContextManager[None]:
        return gathered(self.model, self._processes, self._unsaved)

    def _broadcast(self) -> None:
        """New weights are sampled by each device's own generator, and those of unlike devices differ."""
        for parameter in trainable_parameters(self).values():
            if not isinstance(parameter, DeferredParameter):
                _through_host(as_stored(parameter).detach(), lambda values: distributed.broadcast(values, 0))

    def _replicate(self) -> None:
        # Some models leave parameters unused, such as experts. If none is, DDP gives advice that no user could take.
        self._root.unused = nn.Parameter(torch.zeros(1, device=self.precision.device))
        # Later versions of torch warn of `broadcast_buffers`, and earlier ones do not know its successor.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._root = nn.parallel.DistributedDataParallel(
                self._root,
                init_sync=False,
                broadcast_buffers=False,
                find_unused_parameters=True,  # which also fixes the buckets, and so the order in which sums are formed
                gradient_as_bucket_view=True,
            )
        if reduces_in_fp32(self._processes.count):
            self._root.register_comm_hook([], _average_in_fp32)

    def _average(self) -> None:
        """What DDP does, for a device that has no collectives."""
        parameters = trainable_parameters(self).values()
        users = self._processes.total(*(parameter.grad is not None for parameter in parameters))
        for parameter in (parameter for parameter, used in zip(parameters, users, strict=True) if used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            _through_host(parameter.grad, self._average_on_host)

    def _average_on_host(self, values: Tensor) -> None:
        count = self._processes.count
        wide = values.float() if reduces_in_fp32(count) else values
        distributed.all_reduce(wide.div_(count))
        values.copy_(wide)


def _average_in_fp32(pending: list[Any], bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """DDP's hook. A bucket waits for the one before it, so that only two have a wide copy at once."""
    narrow: Tensor = bucket.buffer()
    wide = narrow.float().div_(distributed.get_world_size())
    while pending:
        pending.pop().wait()
    work: Any = distributed.all_reduce(wide, async_op=True)
    if not bucket.is_last():
        pending.append(work)

    def finish(_: object) -> Tensor:
        narrow.copy_(wide)
        return narrow

    future: torch.futures.Future[Tensor] = work.get_future().then(finish)
    return future


def _through_host(tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
    rows = torch.atleast_1d(tensor)
    for part in rows.split(max(1, _STAGED_ELEMENTS * len(rows) // max(1, rows.numel()))):
        staged = part.cpu().contiguous()
        collective(staged)
        part.copy_(staged)
