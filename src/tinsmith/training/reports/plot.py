"""The plot of a run's loss."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_SIZE_INCHES = (8, 4.5)
_DOTS_PER_INCH = 120
_STEPS_PER_SMOOTHED_STEP = 20
_TRAINING_COLOUR = "#2a6fb0"
_HELD_OUT_COLOUR = "#c8501e"


def plot_loss(path: Path, title: str, losses: Mapping[int, float | None], scores: Mapping[int, float | None]) -> None:
    """Draw each step's loss (None leaves a gap), and the held-out loss wherever it was measured."""
    # A bare Figure, since pyplot would pick a window system and keep global state.
    figure = Figure(figsize=_SIZE_INCHES, dpi=_DOTS_PER_INCH, layout="constrained")
    axes = figure.subplots()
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
    for step in {min(held_out), min(held_out, key=held_out.__getitem__), max(held_out)} if held_out else ():
        loss = held_out[step]
        axes.annotate(
            f"{loss:.3f}", (step, loss), (0, 7), textcoords="offset points", ha="center", color=_HELD_OUT_COLOUR
        )

    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="loss")
    axes.margins(y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, format="png")
