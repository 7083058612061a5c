"""What a run came to, for the terminal and for summary.json."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

import tinsmith
from tinsmith.errors import Phrase
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.resume import portable_options
from tinsmith.runs.settings import Settings
from tinsmith.training.storage.best import Score
from tinsmith.training.task import Task

_NOISE = 1.01  # a loss that ends within this factor of its lowest is no reason to train otherwise


@dataclass(frozen=True)
class Outcome:
    steps: int
    planned_steps: int
    held_out_loss_before: float | None
    held_out_loss_after: float | None
    final: Path
    exit_status: int
    best: Score | None = None  # of the model in best/

    def __str__(self) -> str:
        losses = (self.held_out_loss_before, self.held_out_loss_after)
        before, after = ("not available" if loss is None else f"{loss:.4f}" for loss in losses)
        lines = [f"held-out loss before: {before}", f"held-out loss after:  {after}", f"model: {self.final}"]
        if self.best:
            loss, step = self.best
            lines.append(f"best model: {RunFolder(self.final.parent).best} (step {step}, held-out loss {loss:.4f})")
        if self.steps < self.planned_steps:
            lines.insert(0, f"stopped after step {self.steps} of {self.planned_steps}")
        return "\n".join(lines)

    def warning(self, lowest: Score | None, rate: float) -> str | None:
        """If training did harm, from its start or from some step on."""
        before, after = self.held_out_loss_before, self.held_out_loss_after
        advice = Phrase("; try a lower {lr} than {:g}, fewer steps or more data", rate)
        if lowest and lowest.step and (after is None or after > lowest.held_out_loss):
            change = "is no longer finite" if after is None else f"rose to {after:.4f}"
            kept = f"; {RunFolder(self.final.parent).best} has that step's weights" if self.best == lowest else ""
            remark = (
                f"the held-out loss {change} from its lowest, {lowest.held_out_loss:.4f} after step {lowest.step:,}"
            )
            is_noise = after is not None and after <= _NOISE * lowest.held_out_loss
            return remark + kept if is_noise else f"warning: {remark}{kept}{advice}"
        if before is not None and (after is None or after > before):
            return f"warning: the held-out loss {'is no longer finite' if after is None else 'rose'}{advice}"
        return None

    def summary(self, task: Task, settings: Settings) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "planned_steps": self.planned_steps,
            "held_out_loss_before": self.held_out_loss_before,
            "held_out_loss_after": self.held_out_loss_after,
            "best": self.best and self.best._asdict(),
            "device": str(task.precision.device),
            "dtype": str(task.precision.dtype).removeprefix("torch."),
            "base": None if settings.from_scratch else portable_options(settings)["model"],
            "notes": list(task.notes),
            "settings": asdict(replace(settings, max_grad_norm=settings.clipping_norm or 0.0)),
            "versions": {"tinsmith": tinsmith.__version__, "torch": torch.__version__},
        }
