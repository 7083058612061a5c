"""Scores as a table, with a column for each model."""

from collections.abc import Mapping, Sequence
from typing import Any

Scores = Mapping[str, Any]


def table(data_name: str, models: Sequence[Scores]) -> str:
    """With two models, the base and then the run, a last column gives the change."""
    columns = [_figures(data_name, scores) for scores in models]
    compares = len(models) == 2
    names = [f"{models[0]['model']} (base)", models[1]["model"], "change"] if compares else [models[0]["model"]]
    lines = [["", "", *names]]
    for key in columns[-1]:
        figures = [column.get(key, (None, None)) for column in columns]
        cells = [_number(value) + ("" if error is None else f" +- {error:.4f}") for value, error in figures]
        if compares:
            before, after = (value for value, _ in figures)
            cells.append("" if before is None or after is None else _number(after - before, "+"))
        lines.append([*key, *cells])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    aligned = (
        [f"{cell:{'<' if place < 2 else '>'}{widths[place]}}" for place, cell in enumerate(line)] for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in aligned)


def _figures(data_name: str, scores: Scores) -> dict[tuple[str, str], tuple[float | None, float | None]]:
    """For each file or task, and each metric, the value and its standard error."""
    figures = {(data_name, name): (scores[name], None) for name in ("perplexity", "loss", "tokens") if name in scores}
    for task, metrics in scores.get("tasks", {}).items():
        for key, value in metrics.items():
            name, comma, filter_name = key.partition(",")
            if not name.endswith("_stderr"):
                figures[task, key] = (value, metrics.get(f"{name}_stderr{comma}{filter_name}"))
    return dict(figures)


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign}.4f}"
