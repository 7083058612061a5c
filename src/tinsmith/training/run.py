"""A whole run: the loop, with its progress, its held-out loss, its checkpoints and its folder."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.optim import Optimizer

import tinsmith
from tinsmith import optim
from tinsmith.devices import release_cache
from tinsmith.errors import UsageError
from tinsmith.sizes import disk_size
from tinsmith.training.loop import held_out_loss, train, trainable_parameters
from tinsmith.training.notes import note
from tinsmith.training.optimizers import make_optimizer
from tinsmith.training.parallel import SpreadTask, save_model
from tinsmith.training.reports.log import Log
from tinsmith.training.reports.plot import plot_loss
from tinsmith.training.reports.progress import ProgressReport
from tinsmith.training.schedule import Schedule
from tinsmith.training.signals import StopRequest, stop_on_signal
from tinsmith.training.storage.identity import check_inputs, fingerprints_of
from tinsmith.training.storage.resume import Run, portable_options, save_settings
from tinsmith.training.storage.saving import Position, Saver, restore
from tinsmith.training.storage.space import check_space, check_space_for_model
from tinsmith.training.task import Task

_MOST_SKIPS_IN_A_ROW = 10
_SIGNAL_STATUS_BASE = 128  # shells report death by signal N as 128 + N


@dataclass(frozen=True)
class Outcome:
    steps: int
    planned_steps: int
    held_out_loss_before: float | None
    held_out_loss_after: float | None
    final: Path
    exit_status: int

    def __str__(self) -> str:
        losses = (self.held_out_loss_before, self.held_out_loss_after)
        before, after = ("not available" if loss is None else f"{loss:.4f}" for loss in losses)
        lines = [f"held-out loss before: {before}", f"held-out loss after:  {after}", f"model: {self.final}"]
        if self.steps < self.planned_steps:
            lines.insert(0, f"stopped after step {self.steps} of {self.planned_steps}")
        return "\n".join(lines)


def run_training(task: Task, run: Run) -> Outcome:
    """Train and fill the folder. A run that is told to stop ends early, but otherwise like any other."""
    with task.plan.explaining_out_of_memory():
        return _Training(task, run).complete()


class _Training:
    def __init__(self, task: Task, run: Run) -> None:
        """Everything that can be refused is, before anything in the folder changes."""
        self.settings = replace(run.settings, dtype=task.precision.name)
        self.run = run = replace(run, settings=self.settings)
        self.in_backward = task.plan.steps_in_backward
        self.schedule = Schedule(self.settings, task.row_count(), task.row_groups)
        fingerprints = fingerprints_of(task, self.settings) if self.settings.keep_checkpoints or run.checkpoint else {}
        self.has_other_rows = any(run.processes.each(lambda: check_inputs(run, fingerprints)))
        if len(set(run.processes.each(lambda: task.fingerprint))) > 1:
            raise UsageError(f"--data {self.settings.data} differs between the machines; give each the same")
        self.position = Position(run.checkpoint.manifest.step if run.checkpoint else 0)
        if self.position.step > self.schedule.steps:
            raise UsageError(
                f"{run.folder.path} has taken {self.position.step:,} steps already, more than the "
                f"{self.schedule.steps:,} asked for; raise --steps or --epochs"
            )
        self.task: Task = SpreadTask(task, run.processes, self.settings.parallel) if run.processes.joined else task
        self.parameters = trainable_parameters(self.task)
        self.saver = Saver(run, self.parameters, fingerprints)

    def complete(self) -> Outcome:
        run, settings = self.run, self.settings
        unsaved = None
        with ExitStack() as until_the_end:
            with self._optimizer() as optimizer:
                self._begin(optimizer)
                log = until_the_end.enter_context(closing(Log(run, self.position.step)))
                log.add_held_out(0, before := self.position.held_out_loss_before)
                stop = until_the_end.enter_context(stop_on_signal())
                if self.position.step == 0:
                    self._observe()
                self._take_steps(optimizer, log, stop)
                if not self._diverged:
                    unsaved = self.saver.save(optimizer, self.position)  # the smaller model may fit all the same
            if not self._diverged:
                note("saving the model")
                release_cache(self.task.precision.device)
                save_model(self.task, run.processes, partial(run.folder.write_folder, run.folder.final))
            status = 0 if stop.signal_number is None else _SIGNAL_STATUS_BASE + stop.signal_number
            outcome = Outcome(self.position.step, self.schedule.steps, before, None, run.folder.final, status)
            stop.allow_interrupt()
            try:
                if not self._diverged:
                    outcome = replace(outcome, held_out_loss_after=held_out_loss(self.task, settings.batch_size))
                    log.add_held_out(outcome.steps, outcome.held_out_loss_after)
                    if outcome.steps == outcome.planned_steps:
                        self._observe(last=True)
            finally:  # someone who will not wait for the last score still gets the rest
                if run.processes.is_main:
                    self._write_reports(outcome, log)
        if unsaved:
            raise UsageError(f"the model is saved in {outcome.final}, but its checkpoint is not: {unsaved}")
        self._judge(outcome)
        return outcome

    @contextmanager
    def _optimizer(self) -> Iterator[Optimizer]:
        optimizer = make_optimizer(list(self.parameters.values()), self.settings)
        with ExitStack() as stack:
            if offload := getattr(optimizer, "offload", None):
                stack.callback(offload.close)
            stack.callback(optimizer.state.clear)  # saving the model copies weights to the host: on a Mac, one memory
            if self.in_backward:
                stack.callback(optim.step_in_backward(optimizer).remove)
            try:
                yield optimizer
            except OSError as error:
                if offload is None:
                    raise
                raise UsageError(f"{error}; mend that, then add --resume") from None

    def _begin(self, optimizer: Optimizer) -> None:
        run, settings = self.run, self.settings
        steps = range(self.position.step, self.schedule.steps)
        # After the optimizer was made, since its files may be on the same disk.
        run.processes.on_main(lambda: check_space(run, self.parameters.values(), steps))
        self._announce(optimizer, len(steps))
        if run.checkpoint:
            self.position = restore(run.checkpoint, self.parameters, optimizer)
            if self.has_other_rows:
                self.position.held_out_loss_before = None
            note(f"resuming after step {self.position.step:,}, from {run.checkpoint.path}")
        else:
            self.position.held_out_loss_before = before = held_out_loss(self.task, settings.batch_size)
            if before is not None:
                note(f"held-out loss at the start: {before:.4f}")
        run.processes.on_main(lambda: save_settings(run.folder, settings))

    def _observe(self, *, last: bool = False) -> None:
        if self.run.processes.is_main:
            with self.run.folder.writing():
                self.task.observe(self.run.folder.path, self.position.step, last=last)

    def _announce(self, optimizer: Optimizer, steps_left: int) -> None:
        task, settings = self.task, self.settings
        count = sum(parameter.numel() for parameter in self.parameters.values())
        for line in task.notes:
            note(line)
        note(f"{settings.model}: {count:,} parameters in {task.precision}, {settings.state_bits}-bit optimizer state")
        if self.in_backward and (norm := settings.clipping_norm):
            note(
                f"stepping in the backward pass, each tensor's gradient is clipped to {norm:g} by itself, "
                "not all of them together; --max-grad-norm 0 turns that off"
            )
        if offload := getattr(optimizer, "offload", None):
            size, total = disk_size(offload.bytes_per_step), disk_size(steps_left * offload.bytes_per_step)
            note(f"at {size} a step, the run will write {total} to {settings.offload_dir}")
        rows = settings.batch_size * settings.grad_accum
        note(f"steps: {self.schedule.steps:,}, rows a step: {rows}, folder: {self.run.folder.path}")

    def _take_steps(self, optimizer: Optimizer, log: Log, stop: StopRequest) -> None:
        task, settings, position, processes = self.task, self.settings, self.position, self.run.processes
        records = train(
            task, optimizer, self.schedule, after=position.step, rank=processes.rank, in_backward=self.in_backward
        )
        is_due = False
        with ProgressReport(self.schedule.steps) as progress:
            for record in records:
                if settings.eval_every and record.step % settings.eval_every == 0:
                    record = replace(record, held_out_loss=held_out_loss(task, settings.batch_size))
                log.add(record)
                progress.update(record)
                position.step = record.step
                position.skips_in_a_row = position.skips_in_a_row + 1 if record.skipped else 0
                # Signals and clocks differ between processes, which must all do the same.
                stops, saves = processes.total(stop.signal_number is not None, self.saver.is_due(record.step))
                if stops:
                    stop.signal_number = max(processes.each(lambda: stop.signal_number or 0))
                if stops or position.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                    break
                # While steps fail, a new checkpoint could only push out a good one.
                is_due = is_due or bool(saves)
                if is_due and not record.skipped:
                    self._save_on_the_way(optimizer)
                    is_due = False
                if record.step < self.schedule.steps:
                    self._observe()

    def _save_on_the_way(self, optimizer: Optimizer) -> None:
        """Stopping would throw away the very steps that could not be saved, so the run goes on while it can end."""
        run, step = self.run, self.position.step
        if unsaved := self.saver.save(optimizer, self.position):
            note(f"warning: step {step:,} is not saved: {unsaved}. The next checkpoint will try again")
            run.processes.on_main(lambda: check_space_for_model(run, self.parameters.values(), "then add --resume"))

    @property
    def _diverged(self) -> bool:
        return self.position.skips_in_a_row >= min(_MOST_SKIPS_IN_A_ROW, self.position.step)

    def _judge(self, outcome: Outcome) -> None:
        settings, saved = self.settings, self.saver.saved_step
        if self._diverged:
            way_back = f". Step {saved:,} is saved: go on from it with --resume --allow-changes" if saved else ""
            if saved and saved >= self.position.step - self.position.skips_in_a_row:
                way_back += ". It holds the weights that failed; to go back further, delete it first"
            raise UsageError(
                f"the loss or its gradient was not finite in each of the last {self.position.skips_in_a_row} steps, "
                f"so no model was saved; lower --lr from {settings.lr:g}, or check that the weights of "
                f"{settings.model} are sound{way_back}"
            )
        before, after = outcome.held_out_loss_before, outcome.held_out_loss_after
        if before is not None and (after is None or after > before):
            change = "is no longer finite" if after is None else "rose"
            note(
                f"warning: the held-out loss {change}; try a lower --lr than {settings.lr:g}, fewer steps or more data"
            )
        if saved and outcome.steps < outcome.planned_steps:
            note(f"to go on: tinsmith finetune --resume --out {shlex.quote(str(self.run.folder.path))}")

    def _write_reports(self, outcome: Outcome, log: Log) -> None:
        task, settings, folder = self.task, self.settings, self.run.folder
        folder.write_summary(
            {
                "steps": outcome.steps,
                "planned_steps": outcome.planned_steps,
                "held_out_loss_before": outcome.held_out_loss_before,
                "held_out_loss_after": outcome.held_out_loss_after,
                "device": str(task.precision.device),
                "dtype": str(task.precision.dtype).removeprefix("torch."),
                "base": None if settings.from_scratch else portable_options(settings)["model"],
                "notes": list(task.notes),
                "settings": asdict(replace(settings, max_grad_norm=settings.clipping_norm or 0.0)),
                "versions": {"tinsmith": tinsmith.__version__, "torch": torch.__version__},
            }
        )
        title = f"{Path(settings.model).name} on {settings.data.name}"
        folder.write_file(folder.plot, lambda path: plot_loss(path, title, log.losses, log.held_out_losses))
