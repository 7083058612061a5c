"""What a run came to: for the terminal, for summary.json and as the plot of its loss."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import tinsmith
from tinsmith.errors import Phrase
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.resume import portable_options
from tinsmith.runs.settings import Settings
from tinsmith.training.storage.best import Score
from tinsmith.training.task import Task

_NOISE = 1.01  # a loss that ends within this factor of its lowest is no reason to train otherwise
_SIZE_INCHES = (8, 4.5)
_DOTS_PER_INCH = 120
_STEPS_PER_SMOOTHED_STEP = 20
_TRAINING_COLOUR = "#2a6fb0"
_HELD_OUT_COLOUR = "#c8501e"
_HELD_OUT = "held_out_"

Curve = Mapping[int, float | None]  # by step


@dataclass(frozen=True)
class Outcome:
    steps: int
    planned_steps: int
    held_out_loss_before: float | None
    held_out_loss_after: float | None
    final: Path
    exit_status: int
    best: Score | None = None  # of the model in best/
    figures: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)  # held-out, at both ends

    def __str__(self) -> str:
        losses = (self.held_out_loss_before, self.held_out_loss_after)
        before, after = ("not available" if loss is None else f"{loss:.4f}" for loss in losses)
        lines = [f"held-out loss before: {before}", f"held-out loss after:  {after}", f"model: {self.final}"]
        for name, ends in self.figures.items():
            before, after = ("not available" if each is None else f"{each:.4f}" for each in ends)
            lines.insert(-1, f"held-out {name}: {before} before, {after} after")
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
        least, step = lowest or (0.0, 0)
        if step and (after is None or after > least):
            change = "is no longer finite" if after is None else f"rose to {after:.4f}"
            kept = f"; {RunFolder(self.final.parent).best} has that step's weights" if self.best == lowest else ""
            remark = f"the held-out loss {change} from its lowest, {least:.4f} after step {step:,}"
            is_noise = after is not None and after <= _NOISE * least
            return remark + kept if is_noise else f"warning: {remark}{kept}{advice}"
        if before is not None and (after is None or after > before):
            return f"warning: the held-out loss {'is no longer finite' if after is None else 'rose'}{advice}"
        return None

    def summary(self, task: Task, settings: Settings) -> str:
        summary = {
            "steps": self.steps,
            "planned_steps": self.planned_steps,
            "held_out_loss_before": self.held_out_loss_before,
            "held_out_loss_after": self.held_out_loss_after,
            **{f"held_out_{name}_before": ends[0] for name, ends in self.figures.items()},
            **{f"held_out_{name}_after": ends[1] for name, ends in self.figures.items()},
            "best": self.best and self.best._asdict(),
            "device": str(task.precision.device),
            "dtype": str(task.precision.dtype).removeprefix("torch."),
            "base": None if settings.from_scratch else portable_options(settings)["model"],
            "saw_pictures": "processor" in task.prompting,
            "notes": list(task.notes),
            "settings": asdict(replace(settings, max_grad_norm=settings.clipping_norm or 0.0)),
            "versions": {"tinsmith": tinsmith.__version__, "torch": torch.__version__},
        }
        return json.dumps(summary, indent=2, allow_nan=False, default=str) + "\n"


def plot_loss(path: Path, title: str, losses: Curve, scores: Curve, others: Mapping[str, Curve] | None = None) -> None:
    """Plot each step's loss (None leaves a gap), and the held-out loss wherever it was measured.

    Of the `others`, each that is not held out gets a panel below.
    """
    others = others or {}
    panels = {"loss": (losses, scores)}
    panels |= {name: (each, others.get(_HELD_OUT + name, {})) for name, each in others.items() if _HELD_OUT not in name}
    width, height = _SIZE_INCHES
    # A bare Figure, since pyplot would pick a window system and keep global state.
    figure = Figure(figsize=(width, height * (len(panels) + 1) / 2), dpi=_DOTS_PER_INCH, layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, curves) in zip(column, panels.items(), strict=True):
        _draw(axes, name, *curves)
    column[0].set_title(title, parse_math=False)
    column[0].legend(frameon=False)
    column[-1].set(xlabel="step")
    figure.savefig(path, format="png")


def _draw(axes: Axes, name: str, losses: Curve, scores: Curve) -> None:
    steps = np.array(list(losses))
    values = np.array([math.nan if loss is None else loss for loss in losses.values()])
    window = len(losses) // _STEPS_PER_SMOOTHED_STEP
    if window > 1:
        axes.plot(steps, values, color=_TRAINING_COLOUR, alpha=0.3, linewidth=1, label="training")
        kernel = np.ones(window) / window
        middles, means = (np.convolve(series, kernel, "valid") for series in (steps, values))
        axes.plot(middles, means, color=_TRAINING_COLOUR, label=f"training, mean of {window} steps")
    else:
        axes.plot(steps, values, color=_TRAINING_COLOUR, marker=".", label="training")

    held_out = {step: loss for step, loss in sorted(scores.items()) if loss is not None}
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o", color=_HELD_OUT_COLOUR, label="held-out")
    best = min if name == "loss" else max
    for step in {min(held_out), best(held_out, key=held_out.__getitem__), max(held_out)} if held_out else ():
        text, point = f"{held_out[step]:.3f}", (step, held_out[step])
        axes.annotate(text, point, (0, 7), textcoords="offset points", ha="center", color=_HELD_OUT_COLOUR)

    axes.set(ylabel=name)
    axes.margins(y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
