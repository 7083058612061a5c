"""Searches for the options that would make a run fit, starting with those that change least of what is learned."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from tinsmith.errors import Setting, UsageError
from tinsmith.planning.planner import Changes, Planner
from tinsmith.runs.settings import CHOICES, Settings
from tinsmith.sizes import show_size

_MOST_REMEDIES = 5
_LEAST_STATE_BITS = 4
_EXACT = {"activation_checkpointing", "batch_size", "grad_accum", "offload_dir", "parallel", "step_in_backward"}


class Remedy(NamedTuple):
    options: str  # as typed
    peak: int
    is_exact: bool  # whether the run still learns the same

    def __str__(self) -> str:
        return f"{self.options} ({show_size(self.peak)}{'' if self.is_exact else '; changes the result'})"


def find_remedies(planner: Planner, settings: Settings, size: int) -> list[Remedy]:
    """Each fits in `size` if it is added to the settings, and none has an option more than it needs."""
    ways = list(_ways(planner, settings))
    found: list[tuple[Changes, int]] = []
    for way in ways:
        tries = (way | more for more in _economies(planner, settings, way))
        if (fitting := _first_that_fits(planner, settings, size, tries)) is None:
            continue
        if not any(earlier.items() <= fitting[0].items() for earlier, _ in found):
            found.append(fitting)
    if not found:
        leanest = ways[-1] | list(_economies(planner, settings, ways[-1]))[-1]
        tries = (leanest | smaller for smaller in planner.workload.smaller_rows())
        found = [fitting] if (fitting := _first_that_fits(planner, settings, size, tries)) else []
    found.sort(key=lambda each: not _is_exact(settings, each[0]))
    del found[_MOST_REMEDIES - 1 : -1]  # the last is the surest
    return [Remedy(_as_typed(settings, changes), peak, _is_exact(settings, changes)) for changes, peak in found]


def _first_that_fits(
    planner: Planner, settings: Settings, size: int, tries: Iterator[Changes]
) -> tuple[Changes, int] | None:
    for changes in tries:
        try:
            if settings.resume and not _can_resume(settings, changes):
                continue
            peak = planner.fits(replace(settings, **changes), size) if changes else None
        except UsageError:  # these options do not go with the others, or with this model
            continue
        if peak is not None:
            return changes, peak
    return None


def _ways(planner: Planner, settings: Settings) -> Iterator[Changes]:
    yield {}
    if settings.method == "full":
        releases: Changes = {"step_in_backward": "on"} | ({"grad_accum": 1} if settings.grad_accum > 1 else {})
        if planner.processes > 1:
            releases = {"parallel": "fsdp"} if planner.workload.can_shard and planner.device.type != "mps" else {}
        states: list[Changes] = [{}]
        if settings.offload_dir is None:
            states += [{"state_bits": bits} for bits in (8, _LEAST_STATE_BITS) if bits < settings.state_bits]
            states.append({"offload_dir": Path("DIR")})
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
    rows = settings.batch_size
    # Divisors, so that the step keeps its rows; and one for each process at least.
    while rows := next((n for n in range(rows // 2, planner.processes - 1, -1) if settings.batch_size % n == 0), 0):
        passes = {"grad_accum": settings.grad_accum * settings.batch_size // rows} if accumulates else {}
        yield {"batch_size": rows} | passes


def _is_exact(settings: Settings, changes: Changes) -> bool:
    clips_otherwise = "step_in_backward" in changes and settings.clipping_norm is not None
    return changes.keys() <= _EXACT and _keeps_rows(settings, changes) and not clips_otherwise


def _can_resume(settings: Settings, changes: Changes) -> bool:
    return changes.keys() <= _EXACT | {"state_bits"} and _keeps_rows(settings, changes)


def _keeps_rows(settings: Settings, changes: Changes) -> bool:
    changed = replace(settings, **changes)
    return changed.batch_size * changed.grad_accum == settings.batch_size * settings.grad_accum


def _as_typed(settings: Settings, changes: Changes) -> str:
    consent = {"allow_changes": None} if settings.resume and not _is_exact(settings, changes) else {}
    return " ".join(str(Setting(name, value)) for name, value in (changes | consent).items())
