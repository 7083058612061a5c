"""A run's plan: what was picked, whether it fits, and what to tell the user if it does not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from tinsmith.errors import Phrase, UsageError
from tinsmith.planning.planner import Choice, Planner
from tinsmith.planning.remedies import Remedy, find_remedies
from tinsmith.runs.settings import Settings
from tinsmith.sizes import show_size

NO_REMEDY = "no option makes this model fit"

_TIGHT_SHARE = 0.9
# After running out of memory, options are only worth trying if they need clearly less.
_CLEARLY_LESS = 0.8
_ANY_REMEDY = Phrase(
    "lower {batch_size} (and raise {grad_accum} to match) or {seq_len}, or use "
    "{activation_checkpointing:on}, {step_in_backward:on}, {state_bits:4}, {offload_dir}, "
    "{dtype:bf16}, {method:lora} {quantize:nf4} or a smaller model"
)


@dataclass(frozen=True)
class Plan:
    planner: Planner
    settings: Settings
    choice: Choice
    obstacle: Phrase | None = None  # why shorter rows are no way out

    @property
    def checkpoints(self) -> bool:
        return self.choice.checkpoints

    @property
    def steps_in_backward(self) -> bool:
        return self.choice.steps_in_backward

    @property
    def fits(self) -> bool:
        return self.choice.needs.peak <= self.planner.budget.size

    @property
    def verdict(self) -> str:
        peak, budget = self.choice.needs.peak, self.planner.budget
        amount = f"{'about' if self.choice.knows_activations else 'at least'} {show_size(peak)}"
        budgeted = f"the {show_size(budget.size)} {budget.source}"
        if not self.fits:
            return f"this run needs {amount}, more than {budgeted}" + (f"; {self.obstacle}" if self.obstacle else "")
        remark = ", but barely: close other programs" if peak > _TIGHT_SHARE * budget.size else ""
        return f"this run needs {amount}, which fits in {budgeted}{remark}"

    @property
    def notes(self) -> list[str]:
        """What was picked, and what that costs."""
        notes = []
        if self.checkpoints:
            notes.append("activation checkpointing is on: each layer runs again in the backward pass")
        if rows := self.choice.pass_rows:
            tokens = rows * self.planner.workload.length
            notes.append(
                f"a batch takes as many passes of up to {tokens:,} tokens as it needs, which changes no result"
            )
        elif self.steps_in_backward:
            notes.append("step-in-backward is on: each gradient is used and freed as soon as it is complete")
        elif obstacle := self.planner.obstacle_to_stepping_in_backward(self.settings):
            cost = self.choice.needs.peak - self.planner.estimate(self.settings, self.checkpoints, True).needs.peak
            added = show_size(cost) if cost > 0 else "nothing"
            notes.append(f"gradients are kept until the step, since {obstacle}; that adds {added} to the peak")
        if not self.choice.knows_activations:
            notes.append("this model cannot run without its weights, so its activations are not counted")
        return notes

    def remedies(self, size: int | None = None) -> list[Remedy]:
        return find_remedies(self.planner, self.settings, size or self.planner.budget.size)

    def explaining_out_of_memory(self) -> AbstractContextManager[None]:
        def advice() -> str | Phrase:
            less = int(_CLEARLY_LESS * min(self.choice.needs.peak, self.planner.budget.size))
            remedies = self.remedies(less)
            if not remedies:
                return _ANY_REMEDY
            planned = show_size(self.choice.needs.peak)
            return f"the plan was {planned}. Close other programs, or add {_either(remedies)}"

        return explain_out_of_memory(advice)


def make_plan(planner: Planner, settings: Settings) -> Plan:
    if settings.activation_checkpointing == "on" and not planner.workload.can_checkpoint:
        raise UsageError(
            f"the layers of {settings.model} cannot be checkpointed", Phrase("leave out {activation_checkpointing}")
        )
    return Plan(planner, settings, planner.choose(settings))


def fit(plan: Plan) -> Plan:
    """For a run that is about to start. One that would swap is refused."""
    if plan.fits:
        return plan
    remedies = plan.remedies()
    advice = f"add {_either(remedies)}" if remedies else NO_REMEDY
    raise UsageError(plan.verdict, Phrase("{}. To try all the same, give a larger {memory_limit}", advice))


def _either(remedies: list[Remedy]) -> str:
    return ", or ".join(map(str, remedies))


@contextmanager
def explain_out_of_memory(advice: Callable[[], str | Phrase] = lambda: _ANY_REMEDY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an exception of its own for this; MPS and the CPU's allocator say it in words.
        in_words = "out of memory" in str(error) or "can't allocate memory" in str(error)
        if not (in_words or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise UsageError("out of memory", advice()) from None
