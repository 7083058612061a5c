"""What `forks.as_torchrun` may prepare in each process, to see what it holds and what it sums."""

import os
import weakref
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.tiny_model import VOCABULARY_SIZE


class HeldBytes(TorchDispatchMode):
    """Of the storages on the CPU that ops have made."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._seen = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and (held := tensor.untyped_storage()) not in self._seen:
                self._seen.add(held)
                self.now += held.nbytes()
                weakref.finalize(held, self._free, held.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size):
        self.now -= size


def skip_the_dry_run():
    from tinsmith.planning import dry_run, planner

    planner.dry_run = lambda *arguments: dry_run.ActivationPeaks(0, 0, 0)


def keep_tables_on_disk():
    """Even tiny ones. The run fails if one is brought in."""
    from tinsmith.models import deferring
    from tinsmith.nn.deferred import DeferredParameter

    fill, deferring.LEAST_TABLE_ELEMENTS = DeferredParameter.fill, 0
    skip_the_dry_run()

    def fill_unless_a_table(parameter, *values):
        assert not parameter.is_table
        fill(parameter, *values)

    DeferredParameter.fill = fill_unless_a_table


def measure_loading():
    """Leaves in held-RANK.txt the most bytes from the start of loading until the model is sharded, and those then."""
    from tinsmith.language import task
    from tinsmith.training import parallel

    held, build, shard = HeldBytes(), task.build_model, parallel.shard
    keep_tables_on_disk()

    def build_model(*arguments, **options):
        held.__enter__()
        return build(*arguments, **options)

    def shard_and_report(*arguments):
        unsaved = shard(*arguments)
        held.__exit__(None, None, None)
        Path(f"held-{os.environ['RANK']}.txt").write_text(f"{held.peak} {held.now}")
        return unsaved

    task.build_model, parallel.shard = build_model, shard_and_report


def known_terms(rows):
    """One bf16 gradient of the tiny model's head for each row of the data."""
    generators = (torch.Generator().manual_seed(row) for row in rows)
    return [(1 + torch.randn(VOCABULARY_SIZE, 64, generator=each)).bfloat16() for each in generators]


def sum_known_terms(*, through_host=False):
    """Each row's loss has a known gradient for the head. The first step's sum is left in sum-RANK.safetensors."""
    from tinsmith.language.task import LanguageTask
    from tinsmith.optim.base import Optimizer
    from tinsmith.training import parallel, sharding
    from tinsmith.training.task import Batch

    skip_the_dry_run()
    if through_host:
        parallel.HAS_COLLECTIVES = ()
    tasks, step = [], Optimizer._step

    def batch(task, rows, **options):
        tasks.append(task)
        (term,) = known_terms(rows)
        # With one target a step, each process scales its loss by their number alone.
        is_first = len(tasks) == 1 and os.environ["RANK"] == "0"
        scale = 1 / int(os.environ["WORLD_SIZE"])
        return Batch(lambda: (task.model.lm_head.weight.float() * term).sum() * scale, int(is_first), 1)

    def report_and_step(optimizer):
        gradient = tasks[0].model.lm_head.weight.grad
        whole = gradient.full_tensor() if sharding.is_sharded(gradient) else gradient
        save_file({"sum": whole.clone()}, f"sum-{os.environ['RANK']}.safetensors")
        step(optimizer)

    LanguageTask.batch, Optimizer._step = batch, report_and_step
