"""A whole run: the loop, with its progress, its held-out loss, its checkpoints and its folder."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tinsmith import optim
from tinsmith.devices import release_cache
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.optim.base import Optimizer
from tinsmith.runs.folder import DiskFullError
from tinsmith.runs.optimizers import describe_state, make_optimizer
from tinsmith.runs.resume import Run, save_settings
from tinsmith.sizes import disk_size
from tinsmith.training.loop import held_out_scores, train, trainable_parameters
from tinsmith.training.outcome import Outcome, plot_loss
from tinsmith.training.parallel import DistributedTask
from tinsmith.training.progress import Log, ProgressReport
from tinsmith.training.schedule import Schedule
from tinsmith.training.signals import SIGNAL_STATUS_BASE, StopRequest
from tinsmith.training.storage.best import Best
from tinsmith.training.storage.identity import check_inputs, fingerprints_of
from tinsmith.training.storage.saving import Position, Saver, read_others, restore
from tinsmith.training.storage.space import Space, wait_for_space
from tinsmith.training.task import Task

_MOST_SKIPS_IN_A_ROW = 10
_LEAST_EVALUATIONS = 10
_MOST_STEPS_BETWEEN_EVALUATIONS = 200


def run_training(task: Task, run: Run) -> Outcome:
    """Train and fill the folder. A run that is told to stop ends early, but otherwise like any other."""
    with task.plan.explaining_out_of_memory():
        return _Training(task, run).complete()


class _Training:
    def __init__(self, task: Task, run: Run) -> None:
        """Everything that can be refused is, before anything in the folder changes."""
        self.settings = settings = replace(run.settings, dtype=task.precision.name)
        self.run = run = replace(run, settings=settings)
        self.stop = StopRequest()
        self.rate_scales = task.rate_scales
        self.scores: dict[int, dict[str, float | None]] = {}  # the held-out ones that this command measured, by step
        self.in_backward = task.plan.choice.steps_in_backward
        self.schedule = Schedule(settings, task.row_count(), task.row_groups)
        self.interval = self._evaluation_interval(task)
        fingerprints = fingerprints_of(task, settings) if settings.keep_checkpoints or run.checkpoint else {}
        self.has_other_rows = any(run.processes.each(lambda: check_inputs(run, fingerprints)))
        if len(set(run.processes.each(lambda: task.fingerprint))) > 1:
            raise UsageError(Phrase("{data} {} differs between the machines", settings.data), "give each the same")
        self.position = Position(run.checkpoint.manifest.step if run.checkpoint else 0)
        if (taken := self.position.step) > (asked := self.schedule.steps):
            cause = f"{run.folder.path} has taken {taken:,} steps already, more than the {asked:,} asked for"
            raise UsageError(cause, Phrase("raise {steps} or {epochs}"))
        self.task: Task = DistributedTask(task, run.processes, settings.parallel) if run.processes.joined else task
        self.parameters = trainable_parameters(self.task)
        # An adapter is small enough to be saved twice, unless its base must be written or gathered with it.
        is_sharded = run.processes.joined and settings.parallel == "fsdp"
        is_small = settings.method != "full" and not settings.from_scratch and not is_sharded
        save_model, others = task.save if is_small else None, task.baselines.tensors if task.baselines else None
        self.saver = Saver(run, self.parameters, fingerprints, task.prompting, save_model, others)
        self.space = Space(run, self.parameters.values(), model_in_checkpoints=is_small)

    def _evaluation_interval(self, task: Task) -> int:
        """0 if only the two ends are scored."""
        interval = self.settings.eval_every
        if interval is None:
            interval = min(max(self.schedule.steps // _LEAST_EVALUATIONS, 1), _MOST_STEPS_BETWEEN_EVALUATIONS)
        is_held_out = task.row_count(held_out=True) > 0
        if self.settings.patience and not (interval and is_held_out):
            lack = Phrase("{eval_every:0} measures none" if is_held_out else "nothing of this data is held out")
            cause = Phrase("{patience} goes by the held-out loss, and {}", lack)
            raise UsageError(cause, Phrase("change that, or give {patience:0}"))
        return interval if is_held_out else 0

    def complete(self) -> Outcome:
        """Train, save a checkpoint, free the optimizer, save the model, and only then score it."""
        with ExitStack() as until_the_end:
            with self._optimizer() as optimizer:
                self._begin(optimizer)
                self.log = until_the_end.enter_context(closing(Log(self.run, self.position.step)))
                self.log.add_held_out(0, self.scores.get(0, {}) | {"loss": self.position.held_out_loss_before})
                self.best = self._best_so_far()
                until_the_end.enter_context(self.stop.listening())
                self._take_steps(optimizer)
                unsaved = None if self._diverged else self._save_at_the_end(optimizer)
            if not self._diverged and not unsaved:
                note("saving the model")
                if self.saver.saved_step == self.position.step:  # so nothing is lost if this fails
                    self._save_final()
                else:
                    self._wait_for_space(self._save_final)
            outcome = self._score_and_report()
        self._conclude(outcome, unsaved)
        return outcome

    @contextmanager
    def _optimizer(self) -> Iterator[Optimizer]:
        optimizer = make_optimizer(list(self.parameters.values()), self.settings, self.rate_scales)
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
                raise UsageError(str(error), Phrase("fix that, then add {resume}")) from None

    def _begin(self, optimizer: Optimizer) -> None:
        run, settings = self.run, self.settings
        steps = range(self.position.step, self.schedule.steps)
        # After the optimizer was made, since its files may be on the same disk.
        run.processes.on_main(lambda: self.space.check_run(steps, keeps_best=0 < self.interval < len(steps)))
        self._announce(optimizer, len(steps))
        if baselines := self.task.baselines:
            saved = read_others(run.checkpoint, baselines.tensors) if run.checkpoint and not self.has_other_rows else {}
            baselines.prepare(self.task, self.schedule.first_batches(), settings.batch_size, saved)
            self._evaluate(0)  # of which a checkpoint has only the loss
        if run.checkpoint:
            self.position = restore(run.checkpoint, self.parameters, optimizer)
            if self.has_other_rows:
                self.position.held_out_loss_before = None
            note(f"resuming after step {self.position.step:,}, from {run.checkpoint.path}")
        else:
            self.position.held_out_loss_before = before = self._evaluate(0)["loss"]
            if before is not None:
                note(f"held-out loss at the start: {before:.4f}")
        run.processes.on_main(lambda: save_settings(run.folder, settings))

    def _evaluate(self, step: int) -> dict[str, float | None]:
        """The model must have that step's weights, unless it has been scored already."""
        if step not in self.scores:
            self.scores[step] = held_out_scores(self.task, self.settings.batch_size)
        return self.scores[step]

    def _best_so_far(self) -> Best:
        losses = {}
        if self.position.held_out_loss_before is not None:  # or else the rows have changed since the log began
            losses = self.run.folder.score_if_ended_at(self.position.step) | self.log.held_out_losses
        return Best(self.run, self.task, self.space, losses)

    @property
    def _has_ended(self) -> bool:
        step, patience = self.position.step, self.settings.patience
        return step == self.schedule.steps or 0 < patience <= self.best.evaluations_since(step, self.interval)

    def _write_samples(self, *, last: bool = False) -> None:
        if self.run.processes.is_main:
            try:
                with self.run.folder.writing():
                    self.task.write_samples(self.run.folder.path, self.position.step, last=last)
            except DiskFullError:
                note(f"warning: the samples of step {self.position.step:,} are not saved, since the disk is full")

    def _announce(self, optimizer: Optimizer, steps_left: int) -> None:
        task, settings, steps = self.task, self.settings, self.schedule.steps
        count = sum(parameter.numel() for parameter in self.parameters.values())
        for line in (*task.data_notes, *task.notes):
            note(line)
        note(f"{settings.model}: {count:,} parameters in {task.precision}, {describe_state(settings)}")
        if self.in_backward and (norm := settings.clipping_norm):
            clipping = f"each tensor's gradient is clipped to {norm:g} by itself, not all of them together"
            note(Phrase("stepping in the backward pass, {}; {max_grad_norm:0} turns that off", clipping))
        if (offload := getattr(optimizer, "offload", None)) and offload.bytes_per_step:
            size, total = disk_size(offload.bytes_per_step), disk_size(steps_left * offload.bytes_per_step)
            note(f"at {size} a step, the run will write {total} to {settings.offload_dir}")
        if (warm_up := settings.warmup_steps or 0) > steps:
            cause = Phrase("{warmup_steps} {:,} is more than the run's {:,} steps", warm_up, steps)
            peak = settings.lr * steps / warm_up
            note(Phrase("warning: {}, so the rate only reaches {:.3g}, short of {lr}; lower it", cause, peak))
        rows = settings.batch_size * settings.grad_accum
        note(f"steps: {steps:,}, rows a step: {rows}, folder: {self.run.folder.path}")

    def _take_steps(self, optimizer: Optimizer) -> None:
        position, processes, stop, best = self.position, self.run.processes, self.stop, self.best
        if position.step == 0:
            self._write_samples()
        if self._has_ended:
            return
        best.save_if_best(position.step)  # as when a run that had ended goes on
        # So the first step needs all the memory that a later one does, and the state leaves no holes among gradients.
        optimizer._allocate_state()
        records = train(
            self.task, optimizer, self.schedule, after=position.step, rank=processes.rank, in_backward=self.in_backward
        )
        is_due = False
        with closing(ProgressReport(self.schedule.steps, self.run.swap_before)) as progress:
            for record in records:
                if self.interval and record.step % self.interval == 0:
                    scores: dict[str, Any] = self._evaluate(record.step)
                    record = replace(record, **{f"held_out_{name}": each for name, each in scores.items()})
                    best.add(record.step, record.held_out_loss)
                self._wait_for_space(partial(processes.each, partial(self.log.add, record)))
                progress.update(record)
                position.step = record.step
                position.skips_in_a_row = position.skips_in_a_row + 1 if record.skipped else 0
                # Signals and clocks differ between processes, which must all do the same.
                stops, saves = processes.total(stop.signal_number is not None, self.saver.is_due(record.step))
                if stops:
                    stop.signal_number = max(processes.each(lambda: stop.signal_number or 0))
                if stops or position.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW or self._has_ended:
                    break
                best.save_if_best(record.step)
                # While steps fail, a new checkpoint could only push out a good one.
                is_due = is_due or bool(saves)
                if is_due and not record.skipped:
                    self._wait_for_space(partial(self._save_on_the_way, optimizer))
                    is_due = False
                self._write_samples()

    def _wait_for_space(self, attempt: Callable[[], object]) -> None:
        wait_for_space(attempt, self.run.processes, self.stop)

    def _save_on_the_way(self, optimizer: Optimizer) -> None:
        """Without space for a checkpoint, the run goes on for as long as it could still save its model."""
        try:
            self.saver.save(optimizer, self.position)
        except UsageError as error:
            self.run.processes.on_main(self.space.check_model)
            note(f"warning: step {self.position.step:,} is not saved: {error}. The next checkpoint will try again")

    def _save_at_the_end(self, optimizer: Optimizer) -> UsageError | None:
        """A checkpoint, or failing that the smaller model. Then the reason is returned."""
        unsaved = None

        def attempt() -> None:
            nonlocal unsaved
            try:
                self.saver.save(optimizer, self.position)
            except UsageError as error:
                self._save_final()
                unsaved = error

        self._wait_for_space(attempt)
        if unsaved:
            with suppress(UsageError):  # space may have been freed between the two
                self.saver.save(optimizer, self.position)
                return None
        return unsaved

    def _save_final(self) -> None:
        folder, processes = self.run.folder, self.run.processes
        processes.on_main(self.space.check_model)
        release_cache(self.task.precision.device)
        with self.task.gathered():
            processes.on_main(lambda: folder.write_folder(folder.final, self.task.save))
            processes.on_main(lambda: self.task.save_beside_final(folder.path))

    @property
    def _diverged(self) -> bool:
        return self.position.skips_in_a_row >= min(_MOST_SKIPS_IN_A_ROW, self.position.step)

    def _score_and_report(self) -> Outcome:
        settings, folder, step, number = self.settings, self.run.folder, self.position.step, self.stop.signal_number
        status = 0 if number is None else SIGNAL_STATUS_BASE + number
        before = self.position.held_out_loss_before
        outcome = Outcome(step, self.schedule.steps, before, None, folder.final, status, self.best.saved)
        self.stop.is_needed = False
        try:
            if not self._diverged:
                after = self._evaluate(step)["loss"]
                self.log.add_held_out(step, self.scores[step])
                self.best.compare_with_final(step, after)
                ends = self.scores.get(0, {}), self.scores[step]
                figures = {name: (ends[0].get(name), each) for name, each in ends[1].items() if name != "loss"}
                outcome = replace(outcome, held_out_loss_after=after, best=self.best.saved, figures=figures)
                if self._has_ended:
                    self._write_samples(last=True)
        finally:  # someone who will not wait for the last score still gets the rest
            if self.run.processes.is_main:
                folder.write_text(folder.summary, outcome.summary(self.task, settings))
                title, log = f"{Path(settings.model).name} on {settings.data.name}", self.log
                curves = (log.losses, log.held_out_losses, log.others)
                folder.write_file(folder.plot, lambda path: plot_loss(path, title, *curves))
        return outcome

    def _conclude(self, outcome: Outcome, unsaved: UsageError | None) -> None:
        settings = self.settings
        if unsaved:
            cause = f"the model is saved in {outcome.final}, but its checkpoint is not: {unsaved.cause}"
            raise UsageError(cause, unsaved.remedy)
        if self._diverged:
            raise self._divergence()
        if outcome.steps < outcome.planned_steps and self._has_ended:
            note(Phrase("stopped early: no new best held-out loss within {patience} {} evaluations", settings.patience))
        if warning := outcome.warning(self.best.lowest, settings.lr):
            note(warning)
        if self.saver.saved_step and not self._has_ended:
            note(Phrase("to go on: tinsmith finetune {resume} {out} {}", shlex.quote(str(self.run.folder.path))))

    def _divergence(self) -> UsageError:
        settings, skips, saved = self.settings, self.position.skips_in_a_row, self.saver.saved_step
        remedy = Phrase("lower {lr} from {:g}, or check that the weights of {} are sound", settings.lr, settings.model)
        if saved:
            remedy = Phrase("{}. Step {:,} is saved: go on from it with {resume} {allow_changes}", remedy, saved)
        if saved and saved >= self.position.step - skips:
            remedy = Phrase("{}. It holds the weights that failed; to go back further, delete it first", remedy)
        if best := self.best.saved:
            remedy = Phrase("{}. {} has the model of step {:,}", remedy, self.run.folder.best, best.step)
        cause = f"the loss or its gradient was not finite in each of the last {skips} steps"
        return UsageError(f"{cause}, so no final model was saved", remedy)
