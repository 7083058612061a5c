"""A run's plan: what was picked, whether it fits, and the options that would make it fit if it does not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from tinsmith.allocators import LIFT_THE_LIMIT
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.planning.planner import Choice, Planner
from tinsmith.planning.remedies import Remedy, find_remedies
from tinsmith.runs.optimizers import momentum_of
from tinsmith.runs.settings import Settings
from tinsmith.sizes import disk_size, show_size

NO_REMEDY = "no option makes this model fit"

_TIGHT_SHARE = 0.9
# After running out of memory, options are only worth trying if they save this share of the tensors.
_CLEARLY_LESS = 0.2
_ANY_REMEDY = Phrase(
    "lower {batch_size} (and raise {grad_accum} to match) or {seq_len}, or use "
    "{activation_checkpointing:on}, {step_in_backward:on}, {optimizer:adafactor}, "
    "{dtype:bf16}, {method:lora} {quantize:nf4} or a smaller model"
)
# Only CUDA has an exception of its own for this. The last is MPS's for a tensor beyond its largest buffer.
_LACKS_OF_MEMORY = ("out of memory", "can't allocate memory", "Invalid buffer size")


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
            notes.append(f"a batch takes as many passes of up to {tokens:,} tokens as it needs; only rounding differs")
        elif self.choice.steps_in_backward:
            notes.append("step-in-backward is on: each gradient is used and freed as soon as it is complete")
        elif obstacle := self.planner.obstacle_to_stepping_in_backward(self.settings):
            freeing = self.planner.estimate(
                self.settings, self.choice.checkpoints, True, kept_layers=self.choice.kept_layers
            )
            cost = self.choice.needs.peak - freeing.needs.peak
            added = show_size(cost) if cost > 0 else "nothing"
            notes.append(f"gradients are kept until the step, since {obstacle}; that adds {added} to the peak")
        idle = [str(Setting(name)) for name in ("state_bits", "offload_dir") if self.settings.is_given(name)]
        if idle and momentum_of(self.settings) == 0:
            notes.append(f"this optimizer keeps no momentum, so nothing is saved by {' or '.join(idle)}")
        if (stream := self.choice.stream).layers:
            read = disk_size(self.planner.bytes_read_per_step(self.settings, self.choice))
            notes.append(f"{stream.layers} of the {stream.of} frozen layers stream from disk: each step reads {read}")
        if self.choice.replays and self.choice.layer.layers:
            notes.append(f"layers are recorded once for each shape, and replayed{' as graphs' * self.choice.graphs}")
        elif self.settings.replay == "auto" and self.choice.layer.layers and not self.settings.trains_int8:
            notes.append("layers are not replayed: here the arithmetic or the memory is the limit, not the host")
        if not self.choice.knows_activations:
            notes.append("this model cannot run without its weights, so its activations are not counted")
        return notes

    def remedies(self, size: int | None = None) -> list[Remedy]:
        return find_remedies(self.planner, self.settings, size or self.planner.budget.size)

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
