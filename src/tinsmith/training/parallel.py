"""A task spread over processes. Each takes its share of every batch, so a run is the same whatever their number."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, distributed, nn

from tinsmith import devices
from tinsmith.errors import Setting
from tinsmith.messages import note
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.optim.accumulation import reduces_in_fp32
from tinsmith.processes import HAS_COLLECTIVES, Processes
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import trainable_parameters
from tinsmith.training.task import Batch, Task

_STAGED_ELEMENTS = 16 << 20


def is_sharded(tensor: Tensor) -> bool:
    """FSDP2's tensors are cut along their first axis, as `torch.chunk` cuts. Their module is slow to import."""
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """The part of `whole` that this process holds of `like`."""
    if not is_sharded(like):
        return whole
    rows = -(-len(whole) // like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * rows :][:rows]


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
        self._task, self._processes = task, processes
        self._root: Any = _Root(task.model)
        self._batch_count = 0
        self._left_sharded: set[str] = set()  # the names of the weights that saving does not need
        self._shards = mode == "fsdp"
        self._staged = self.precision.device.type not in HAS_COLLECTIVES
        self._broadcast()
        if self._shards:
            self._shard()
        elif not self._staged:
            self._replicate()

    def row_count(self, *, held_out: bool = False) -> int:
        return self._task.row_count(held_out=held_out)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return self._task.describe_rows(rows)

    def save(self, folder: Path) -> None:
        self._task.save(folder)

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

        def summed_loss() -> Tensor:
            is_last = number == self._batch_count
            with nullcontext() if is_last or self._shards or self._staged else self._root.no_sync():
                loss: Tensor = self._root(batch.summed_loss) * weight
            if self._shards and not loss.requires_grad:
                self._root.reshard()  # which is otherwise left to the backward pass
            if self._staged and is_last and loss.requires_grad:
                loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self._average))
            (total,) = processes.total(loss.item())
            # The value is everyone's. The gradient is this process's, scaled since gradients are averaged.
            return (loss - loss.detach()) * processes.count + total

        return Batch(summed_loss, int(targets), int(tokens))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The whole weights are on the host, but for the layers under an adapter that came from the base's files."""
        wholes: dict[Tensor, nn.Parameter] = {}
        needed = (each for name, each in self.model.named_parameters() if name not in self._left_sharded)
        for parameter in filter(is_sharded, needed):
            whole = parameter.detach().full_tensor()  # type: ignore[attr-defined]
            if self._processes.is_main:
                wholes[parameter] = nn.Parameter(whole.cpu(), parameter.requires_grad)
        places = [
            (module, name, parameter)
            for module in self.model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in wholes
        ]
        for module, name, parameter in places:
            setattr(module, name, wholes[parameter])
        try:
            yield
        finally:
            for module, name, parameter in places:
                setattr(module, name, parameter)

    def _broadcast(self) -> None:
        """New weights are sampled by each device's own generator, and those of unlike devices differ."""
        for parameter in trainable_parameters(self).values():
            if not isinstance(parameter, DeferredParameter):
                _through_host(parameter.detach(), lambda values: distributed.broadcast(values, 0))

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

    def _shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.precision.device.type, (self._processes.count,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if reduces_in_fp32(mesh.size()) else None)
        blocks = list(_blocks(self.model))
        if hasattr(self.model, "peft_config"):
            in_blocks = {id(each) for block in blocks for each in block.parameters() if _is_unread_base(each)}
            self._left_sharded = {name for name, each in self.model.named_parameters() if id(each) in in_blocks}
        on_disk: set[nn.Parameter] = {
            each for each in self.model.parameters() if _is_unread_base(each) and each.is_table
        }
        for module in (*blocks, self._root):
            _read_own_rows(module, on_disk, self._processes)
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=on_disk)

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


def _is_unread_base(parameter: Tensor) -> TypeGuard[DeferredParameter]:
    return isinstance(parameter, DeferredParameter) and not parameter.requires_grad


def _read_own_rows(module: nn.Module, left: Collection[Tensor], processes: Processes) -> None:
    """Fills the deferred weights with the rows that FSDP2 keeps. It drops the others, which are never set."""
    for parameter in module.parameters():
        if isinstance(parameter, DeferredParameter) and parameter not in left:
            count = -(-len(parameter) // processes.count)
            own, values = (
                slice(processes.rank * count, (processes.rank + 1) * count),
                parameter.new_empty(parameter.shape),
            )
            values[own] = parameter.read(own)
            parameter.fill(values)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules: a model's layers."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from (child,) if is_block else _blocks(child)


def _through_host(tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
    rows = torch.atleast_1d(tensor)
    for part in rows.split(max(1, _STAGED_ELEMENTS * len(rows) // max(1, rows.numel()))):
        staged = part.cpu().contiguous()
        collective(staged)
        part.copy_(staged)
