"""What the training loop needs from a kind of model and its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from tinsmith.training.memory.fitting import Plan
from tinsmith.training.passes import Passes
from tinsmith.training.precision import Precision


@dataclass(frozen=True)
class Batch:
    """The loss is a sum, so that batches of unequal size can share one division by their total of targets."""

    summed_loss: Callable[[], Tensor]  # runs the forward pass
    target_count: int
    token_count: int


class Task(Protocol):
    @property
    def model(self) -> nn.Module: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def plan(self) -> Plan: ...

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about the data and the model before training starts."""

    @property
    def examples(self) -> Sequence[str]:
        """Notes that quote the data. They are shown, and never saved with a run."""

    @property
    def passes(self) -> Passes: ...

    @property
    def fingerprint(self) -> str:
        """Equal for two tasks only if their rows are, so that a run is never resumed on other data."""

    @property
    def prompting(self) -> Mapping[str, Any]:
        """What the data has decided about the saved model, as JSON. Checkpoints keep it, so as to need no data."""

    @property
    def row_groups(self) -> tuple[int, ...] | None:
        """A number for each training row, if only rows with the same may share a step."""

    def describe_rows(self, rows: Sequence[int]) -> str:
        """Where the user finds these training rows, such as "chat.jsonl, line 3; chat.jsonl, line 17"."""

    def row_count(self, *, held_out: bool = False) -> int: ...

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        """Whatever is random in it follows from the seed, the step and the row alone."""

    def observe(self, folder: Path, step: int, *, last: bool) -> None:
        """Add to the run's folder what shows how the model does. The main process calls it at step 0 and after each."""

    def save(self, folder: Path) -> None:
        """Write the trained model in the format of the library that it came from."""
