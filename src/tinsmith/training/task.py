"""What the training loop needs from a kind of model and its data."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.planning.plan import Plan
from tinsmith.precision import Precision

Measure = Callable[[Sequence[int]], Tensor]  # runs the model on some rows, and gives [rows, values]


def in_batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


@dataclass(frozen=True)
class Passes:
    """Splits a batch of long rows into as many forward passes as the memory needs. Their gradients add up."""

    most_tokens: int | None = None  # in one process, padding included; None for no limit
    width_of: Callable[[int, bool], int] = lambda row, held_out: 1  # of a pass whose longest row is this one
    processes: int = 1

    def of(self, rows: Sequence[int], *, held_out: bool = False) -> list[Sequence[int]]:
        """Rows of like length share a pass."""
        if self.most_tokens is None:
            return [rows]
        widths = {row: self.width_of(row, held_out) for row in rows}
        rest, passes = sorted(rows, key=lambda row: -widths[row]), list[Sequence[int]]()
        while rest:
            count = max(self.most_tokens // widths[rest[0]], 1) * self.processes
            passes.append(rest[:count])
            rest = rest[count:]
        return passes if len(passes) > 1 else [rows]


@dataclass(frozen=True)
class Batch:
    """The loss is a sum, so that batches of unequal size can share one division by their total of targets."""

    summed_loss: Callable[[], Tensor]  # runs the forward pass
    target_count: int
    token_count: int
    figures: Mapping[str, Tensor] = field(default_factory=dict)  # other sums for the log, once the loss is known


class Baselines(ABC):
    """What a loss is measured against, where its own forward pass does not tell. All processes call it together."""

    tensors: Mapping[str, Tensor]  # which checkpoints keep

    @abstractmethod
    def prepare(self, task: "Task", batches: Iterable[Sequence[int]], size: int, saved: Mapping[str, Tensor]) -> None:
        """Called while the model has the run's first weights, with the batches to come and a checkpoint's `tensors`.

        Held-out rows will come in batches of `size`.
        """

    @abstractmethod
    def survey(self, task: "Task", batches: Sequence[Sequence[int]], held_out: bool) -> None:
        """Called with the rows of a whole step, or with all that are held out, before their losses."""


class Task(ABC):
    """A model and its rows. A row is whatever a batch is made of: a sequence of tokens, or an image."""

    model: nn.Module
    precision: Precision
    plan: Plan
    notes: list[str]  # what the user should know about the data and the model before training starts
    fingerprint: str  # equal for two tasks only if their rows are, so that a run is never resumed on other data
    data_notes: Sequence[str] = ()  # those that may quote the data: shown first, and never saved with a run
    passes = Passes()
    baselines: Baselines | None = None
    row_groups: tuple[int, ...] | None = None  # a number for each training row, if only equal ones may share a step
    rate_scales: Mapping[nn.Parameter, float] = MappingProxyType({})  # of those that learn at another rate
    # What the data has decided about the saved model, as JSON. Checkpoints keep it, so as to need no data.
    prompting: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def row_count(self, *, held_out: bool = False) -> int: ...

    @abstractmethod
    def describe_rows(self, rows: Sequence[int]) -> str:
        """Say where the user finds these training rows, such as "chat.jsonl, line 3; chat.jsonl, line 17"."""

    @abstractmethod
    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        """Make a batch. Whatever is random in it follows from the seed, the step and the row alone."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained model in the format of the library that it came from."""

    def set_training(self, mode: bool) -> None:
        """torch's `train` takes an 8B model with adapters over 10 ms, even when it changes nothing."""
        if any(each.training != mode for each in self._modules):
            self.model.train(mode)

    @functools.cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @torch.no_grad()
    def measured(self, measure: Measure, rows: Sequence[int], *, held_out: bool = False) -> Tensor:
        """A batch's values on the CPU, without dropout, in as many passes as its loss would take."""
        self.set_training(False)
        passes = self.passes.of(rows, held_out=held_out)
        with self.precision.computing():
            values = torch.cat([self._measured_pass(measure, each) for each in passes]).cpu()
        places = {row: place for place, row in enumerate(row for each in passes for row in each)}
        return values[[places[row] for row in rows]]

    def _measured_pass(self, measure: Measure, rows: Sequence[int]) -> Tensor:
        return measure(rows)

    def gathered(self) -> AbstractContextManager[None]:
        """Within it, the main process's model has whole weights, and can be saved."""
        return nullcontext()

    def save_beside_final(self, folder: Path) -> None:  # noqa: B027 (optional)
        """Write the result for other programs into the run's folder. The main process calls it after `save`."""

    def write_samples(self, folder: Path, step: int, *, last: bool) -> None:  # noqa: B027 (optional)
        """Show in the run's folder how the model does. The main process calls it at step 0 and after each step."""
