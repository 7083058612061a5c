"""The options that would make a run fit, in the order of what they cost. None is ever taken unasked."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from tinsmith.errors import Setting, UsageError
from tinsmith.planning.dry_run import MemoryUse
from tinsmith.planning.planner import Changes, Fit, Planner
from tinsmith.runs.settings import CHOICES, Settings
from tinsmith.sizes import disk_size, show_size

_MOST_REMEDIES = 5
_LEAST_STATE_BITS = 4
_EXACT = {
    "activation_checkpointing",
    "batch_size",
    "grad_accum",
    "offload_dir",
    "parallel",
    "step_in_backward",
    "stream_weights",
}
_RESUMABLE = _EXACT | {"state_bits"}


class Cost(NamedTuple):
    """The lesser comes first. A disk's wear counts for more than the little that full runs lose by any option."""

    is_cut: bool  # whether rows lose tokens or pixels
    adapter: int  # 0 if every weight trains; else 1, and more for a coarser base
    bytes_written: int  # at each step
    is_inexact: bool
    coarseness: int  # of the update, by the order of their losses in docs/figures.md
    bytes_read: int  # at each step


class Remedy(NamedTuple):
    options: str  # as typed
    needs: MemoryUse
    cost: Cost

    @property
    def is_exact(self) -> bool:
        """Whether the run still learns the same."""
        return not self.cost.is_inexact

    @property
    def costs(self) -> list[str]:
        said = {
            "changes the result": self.cost.is_inexact,
            f"slower, and reads {disk_size(self.cost.bytes_read)} from disk at each step": self.cost.bytes_read,
            f"slower, and writes {disk_size(self.cost.bytes_written)} to disk at each step": self.cost.bytes_written,
        }
        return [words for words, holds in said.items() if holds]

    def __str__(self) -> str:
        return f"{self.options} ({'; '.join([show_size(self.needs.total), *self.costs])})"


def find_remedies(planner: Planner, settings: Settings, size: int) -> list[Remedy]:
    """Each fits in `size` once added to the settings. None has an option more than another, but to read less."""
    ways = list(_ways(planner, settings))
    found: list[tuple[Changes, Remedy]] = []

    def add(tries: Iterator[Changes]) -> None:
        if fitting := _first_that_fits(planner, settings, size, tries):
            changes, fit = fitting
            if not any(
                few.items() <= changes.items() and each.cost.bytes_read <= fit.bytes_read for few, each in found
            ):
                cost = _cost(planner, settings, changes, fit)
                found.append((changes, Remedy(_as_typed(settings, changes), fit.needs, cost)))

    for way in ways:
        add(way | more for more in _economies(planner, settings, way))
    if not found:
        leanest = ways[-1] | list(_economies(planner, settings, ways[-1]))[-1]
        add(leanest | smaller for smaller in planner.workload.smaller_rows())
    remedies = sorted((remedy for _, remedy in found), key=lambda each: each.cost)
    del remedies[_MOST_REMEDIES - 1 : -1]  # the last is the surest
    return remedies


def _cost(planner: Planner, settings: Settings, changes: Changes, fit: Fit) -> Cost:
    changed = replace(settings, **changes)
    is_factored = not changes.keys().isdisjoint(("optimizer", "momentum"))
    coarser = (is_factored, changes.get("state_bits") == _LEAST_STATE_BITS, changed.trains_int8)
    return Cost(
        is_cut=not changes.keys().isdisjoint(next(planner.workload.smaller_rows(), {})),
        adapter=0 if changed.method == "full" else 1 + CHOICES["quantize"].index(changed.quantize or "none"),
        bytes_written=fit.needs.state_on_disk,
        is_inexact=not _is_exact(settings, changes),
        coarseness=sum(is_so << rank for rank, is_so in enumerate(coarser)),
        bytes_read=fit.bytes_read,
    )


def _first_that_fits(
    planner: Planner, settings: Settings, size: int, tries: Iterator[Changes]
) -> tuple[Changes, Fit] | None:
    for tried in tries:
        changes = {name: value for name, value in tried.items() if value != getattr(settings, name)}
        try:
            if settings.resume and not (changes.keys() <= _RESUMABLE and _keeps_rows(settings, changes)):
                continue
            fit = planner.fits(replace(settings, **changes), size) if changes else None
        except UsageError:  # these options do not go with the others, or with this model
            continue
        if fit is not None:
            return changes, fit
    return None


def _ways(planner: Planner, settings: Settings) -> Iterator[Changes]:
    yield {}
    if settings.stream_weights == "off" and not settings.obstacle_to_streaming:
        yield {"stream_weights": "auto"}
    if settings.method == "full":
        releases: Changes = {"step_in_backward": "on"}
        if settings.grad_accum > 1:  # the step's rows in one batch, which `_fewer_rows` cuts only if it must
            releases |= {"batch_size": settings.batch_size * settings.grad_accum, "grad_accum": 1}
        if planner.processes > 1:
            releases = {"parallel": "fsdp"} if planner.workload.can_shard and planner.device.type != "mps" else {}
        states: list[Changes] = [{}]
        if settings.offload_dir is None:
            states += [{"state_bits": bits} for bits in (8, _LEAST_STATE_BITS) if bits < settings.state_bits]
            states.append({"offload_dir": Path("DIR")})
        factored: Changes = {} if settings.optimizer == "adafactor" else {"optimizer": "adafactor"}
        factored |= {"momentum": 0} if settings.momentum else {}
        states += [factored] if factored else []
        states += [] if settings.trains_int8 or settings.from_scratch else [factored | {"quantize": "int8"}]
        is_released = all(getattr(settings, name) == value for name, value in releases.items())
        for state in states:
            if state:
                yield state
            if not is_released:
                yield releases | state
        if settings.from_scratch:
            return
        yield {"method": "lora"}
    adapter = {"method": "lora"} if settings.method == "full" else {}
    if planner.processes > 1 and settings.parallel == "fsdp":  # which cannot shard quantized weights
        adapter["parallel"] = "ddp"
    schemes = CHOICES["quantize"]
    yield from (adapter | {"quantize": scheme} for scheme in schemes[schemes.index(settings.quantize or "none") + 1 :])


def _economies(planner: Planner, settings: Settings, way: Changes) -> Iterator[Changes]:
    """Nothing, and then more and more."""
    changes: Changes = {}
    yield changes
    if settings.activation_checkpointing == "off" and planner.workload.can_checkpoint:
        yield (changes := changes | {"activation_checkpointing": "on"})
    yield from (changes | fewer for fewer in _fewer_rows(planner, settings, way))
    if planner.dtype(settings) == torch.float32:  # last, since it changes what is learned
        yield (changes := changes | {"dtype": "bf16"})
        yield from (changes | fewer for fewer in _fewer_rows(planner, settings, way))


def _fewer_rows(planner: Planner, settings: Settings, way: Changes) -> Iterator[Changes]:
    accumulates = way.get("step_in_backward", settings.step_in_backward) != "on"
    rows = whole = way.get("batch_size", settings.batch_size)
    # Divisors, so that the step keeps its rows; and one for each process at least.
    while rows := next((n for n in range(rows // 2, planner.processes - 1, -1) if whole % n == 0), 0):
        passes = {"grad_accum": settings.grad_accum * settings.batch_size // rows} if accumulates else {}
        yield {"batch_size": rows} | passes


def _is_exact(settings: Settings, changes: Changes) -> bool:
    clips_otherwise = "step_in_backward" in changes and settings.clipping_norm is not None
    return changes.keys() <= _EXACT and _keeps_rows(settings, changes) and not clips_otherwise


def _keeps_rows(settings: Settings, changes: Changes) -> bool:
    changed = replace(settings, **changes)
    return changed.batch_size * changed.grad_accum == settings.batch_size * settings.grad_accum


def _as_typed(settings: Settings, changes: Changes) -> str:
    consent = {"allow_changes": None} if settings.resume and not _is_exact(settings, changes) else {}
    return " ".join(str(Setting(name, value)) for name, value in (changes | consent).items())
