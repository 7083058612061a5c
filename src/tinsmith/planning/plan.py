"""A run's plan: what was picked, whether it fits, and the options that would make it fit if it does not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from tinsmith.allocators import LIFT_THE_LIMIT
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.planning.dry_run import MemoryUse
from tinsmith.planning.planner import Changes, Choice, Planner
from tinsmith.runs.settings import CHOICES, Settings
from tinsmith.sizes import show_size

NO_REMEDY = "no option makes this model fit"

_TIGHT_SHARE = 0.9
# After running out of memory, options are only worth trying if they save this share of the tensors.
_CLEARLY_LESS = 0.2
_ANY_REMEDY = Phrase(
    "lower {batch_size} (and raise {grad_accum} to match) or {seq_len}, or use "
    "{activation_checkpointing:on}, {step_in_backward:on}, {state_bits:4}, {offload_dir}, "
    "{dtype:bf16}, {method:lora} {quantize:nf4} or a smaller model"
)
# Only CUDA has an exception of its own for this. The last is MPS's for a tensor beyond its largest buffer.
_LACKS_OF_MEMORY = ("out of memory", "can't allocate memory", "Invalid buffer size")
_MOST_REMEDIES = 5
_LEAST_STATE_BITS = 4
_EXACT = {"activation_checkpointing", "batch_size", "grad_accum", "offload_dir", "parallel", "step_in_backward"}
_RESUMABLE = _EXACT | {"state_bits"}


class Remedy(NamedTuple):
    options: str  # as typed
    needs: MemoryUse
    is_exact: bool  # whether the run still learns the same

    def __str__(self) -> str:
        return f"{self.options} ({show_size(self.needs.total)}{'' if self.is_exact else '; changes the result'})"


def _find_remedies(planner: Planner, settings: Settings, size: int) -> list[Remedy]:
    """Each fits in `size` once added to the settings, with no needless option. Those that change least come first."""
    ways = list(_ways(planner, settings))
    found: list[tuple[Changes, MemoryUse]] = []
    for way in ways:
        tries = (way | more for more in _economies(planner, settings, way))
        fitting = _first_that_fits(planner, settings, size, tries)
        if fitting and not any(earlier.items() <= fitting[0].items() for earlier, _ in found):
            found.append(fitting)
    if not found:
        leanest = ways[-1] | list(_economies(planner, settings, ways[-1]))[-1]
        tries = (leanest | smaller for smaller in planner.workload.smaller_rows())
        found = [fitting] if (fitting := _first_that_fits(planner, settings, size, tries)) else []
    found.sort(key=lambda each: not _is_exact(settings, each[0]))
    del found[_MOST_REMEDIES - 1 : -1]  # the last is the surest
    return [Remedy(_as_typed(settings, changes), needs, _is_exact(settings, changes)) for changes, needs in found]


def _first_that_fits(
    planner: Planner, settings: Settings, size: int, tries: Iterator[Changes]
) -> tuple[Changes, MemoryUse] | None:
    for changes in tries:
        try:
            if settings.resume and not (changes.keys() <= _RESUMABLE and _keeps_rows(settings, changes)):
                continue
            needs = planner.fits(replace(settings, **changes), size) if changes else None
        except UsageError:  # these options do not go with the others, or with this model
            continue
        if needs is not None:
            return changes, needs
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


def _keeps_rows(settings: Settings, changes: Changes) -> bool:
    changed = replace(settings, **changes)
    return changed.batch_size * changed.grad_accum == settings.batch_size * settings.grad_accum


def _as_typed(settings: Settings, changes: Changes) -> str:
    consent = {"allow_changes": None} if settings.resume and not _is_exact(settings, changes) else {}
    return " ".join(str(Setting(name, value)) for name, value in (changes | consent).items())


@dataclass(frozen=True)
class Plan:
    planner: Planner
    settings: Settings
    choice: Choice
    obstacle: Phrase | None = None  # why shorter rows are no way out

    @property
    def _charge(self) -> int:
        return self.planner.budget.charge(self.choice.needs)

    @property
    def fits(self) -> bool:
        return self._charge <= self.planner.budget.size

    @property
    def verdict(self) -> str:
        budget = self.planner.budget
        amount = f"{'about' if self.choice.knows_activations else 'at least'} {show_size(self._charge)}"
        amount += " on the card" * budget.is_a_card
        budgeted = f"the {show_size(budget.size)} {budget.source}"
        if not self.fits:
            return f"this run needs {amount}, more than {budgeted}" + (f"; {self.obstacle}" if self.obstacle else "")
        remark = ", but barely: close other programs" if self._charge > _TIGHT_SHARE * budget.size else ""
        return f"this run needs {amount}, which fits in {budgeted}{remark}"

    @property
    def notes(self) -> list[str]:
        """What was picked, and what that costs."""
        notes = []
        if self.choice.checkpoints:
            layers, kept = self.choice.layer.layers, self.choice.kept_layers
            again = f"{layers - kept} of the {layers} layers run" if kept else "each layer runs"
            notes.append(f"activation checkpointing is on: {again} again in the backward pass")
        if rows := self.choice.pass_rows:
            tokens = rows * self.planner.workload.length
            notes.append(f"a batch takes as many passes of up to {tokens:,} tokens as it needs, with the same result")
        elif self.choice.steps_in_backward:
            notes.append("step-in-backward is on: each gradient is used and freed as soon as it is complete")
        elif obstacle := self.planner.obstacle_to_stepping_in_backward(self.settings):
            freeing = self.planner.estimate(
                self.settings, self.choice.checkpoints, True, kept_layers=self.choice.kept_layers
            )
            cost = self.choice.needs.peak - freeing.needs.peak
            added = show_size(cost) if cost > 0 else "nothing"
            notes.append(f"gradients are kept until the step, since {obstacle}; that adds {added} to the peak")
        if self.choice.replays and self.choice.layer.layers:
            notes.append(f"layers are recorded once for each shape, and replayed{' as graphs' * self.choice.graphs}")
        elif self.settings.replay == "auto" and self.choice.layer.layers:
            notes.append("layers are not replayed: here the arithmetic or the memory is the limit, not the host")
        if not self.choice.knows_activations:
            notes.append("this model cannot run without its weights, so its activations are not counted")
        return notes

    def remedies(self, size: int | None = None) -> list[Remedy]:
        return _find_remedies(self.planner, self.settings, size or self.planner.budget.size)

    def explaining_out_of_memory(self) -> AbstractContextManager[None]:
        def advice() -> str | Phrase:
            less = int(min(self._charge, self.planner.budget.size) - _CLEARLY_LESS * self.choice.needs.peak)
            remedies, planned = ", or ".join(map(str, self.remedies(max(less, 1)))), show_size(self._charge)
            return f"the plan was {planned}. Close other programs, or add {remedies}" if remedies else _ANY_REMEDY

        return explain_out_of_memory(advice)


def make_plan(planner: Planner, settings: Settings) -> Plan:
    if settings.activation_checkpointing == "on" and not planner.workload.can_checkpoint:
        cause = f"the layers of {settings.model} cannot be checkpointed"
        raise UsageError(cause, Phrase("leave out {activation_checkpointing}"))
    return Plan(planner, settings, planner.choose(settings))


def fit(plan: Plan) -> Plan:
    """For a run that is about to start. One that would swap is refused."""
    if plan.fits:
        return plan
    remedies = ", or ".join(map(str, plan.remedies()))
    advice = f"add {remedies}" if remedies else NO_REMEDY
    raise UsageError(plan.verdict, Phrase("{}. To try all the same, give a larger {memory_limit}", advice))


@contextmanager
def explain_out_of_memory(advice: Callable[[], str | Phrase] = lambda: _ANY_REMEDY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_said = any(words in str(error) for words in _LACKS_OF_MEMORY)
        if not (is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        remedy = Phrase("{}. {}", advice(), LIFT_THE_LIMIT) if "max allowed" in str(error) else advice()
        raise UsageError("out of memory", remedy) from None
