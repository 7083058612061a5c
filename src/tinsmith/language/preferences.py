"""Batches of preference data, with what their loss needs of the reference and of the rest of the step."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tinsmith.data.dataset import Dataset
from tinsmith.data.rows.judged import AnswerBatch, JudgedRows
from tinsmith.language.pictures import FeatureCache
from tinsmith.messages import note
from tinsmith.models.patching.head_maths import IGNORED
from tinsmith.models.patching.packing import SharedPrompts
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.models.sight import FIRST_PICTURE
from tinsmith.models.sight.inputs import lay_out
from tinsmith.objectives import Preference, Verdicts
from tinsmith.processes import launched
from tinsmith.training.task import Baselines, Batch, Task, in_batches

_REFERENCE = "reference/1"  # in a checkpoint, with its format's version
# How far through the rows a mismatched answer is taken from. Neighbours, and rows half way round, may share a prompt.
_MISMATCH_SHARE = 0.382


class Preferences(Baselines):
    def __init__(
        self,
        dataset: Dataset,
        scorer: Scorer,
        objective: Preference,
        device: torch.device,
        features: FeatureCache | None = None,
    ) -> None:
        assert isinstance(dataset.train, JudgedRows)
        assert isinstance(dataset.held_out, JudgedRows)
        self._parts = (dataset.train, dataset.held_out)
        self._scorer, self._objective, self._device = scorer, objective, device
        self._features = features
        self._shared = objective.takes_pairs and scorer.shares_prompts
        self.widest = max(part.widest(shared=self._shared) for part in self._parts)
        sizes = [*map(len, self._parts)]
        # NaN until it is known. Of a pair's two answers, or else of a row's own answer and of its mismatched one.
        reference = torch.full((sum(sizes), 2), torch.nan)
        self._references = reference.split(sizes)
        self.tensors = {_REFERENCE: reference} if objective.has_reference else {}
        self._divergence, self._chosen_targets = 0.0, 1.0

    @property
    def notes(self) -> list[str]:
        why = "the data has pictures" if self._features else "this model's layers cannot share it"
        how = "once" if self._shared else f"for each answer, since {why}"
        return [f"a pair's prompt is computed {how}"] * self._objective.takes_pairs

    def width(self, row: int, held_out: bool) -> int:
        return self._parts[held_out].width(row, shared=self._shared)

    def prepare(self, task: Task, batches: Iterable[Sequence[int]], size: int, saved: Mapping[str, Tensor]) -> None:
        """In the batches that training takes, so the values are the same wherever a run was stopped."""
        if not self._objective.has_reference:
            return
        if _REFERENCE in saved:
            self.tensors[_REFERENCE].copy_(saved[_REFERENCE])
        lacking = [each[:, 0].isnan().numpy() for each in self._references]
        wanted = chain(
            ((False, rows) for rows in batches), ((True, rows) for rows in in_batches(len(lacking[1]), size))
        )
        work = [(held_out, rows) for held_out, rows in wanted if lacking[held_out][rows].any()]
        if work:
            note(f"scoring {sum(len(rows) for _, rows in work):,} rows with the starting weights, as the reference")
        for held_out, rows in tqdm(
            work, "reference", unit="batch", leave=False, disable=not launched().is_main or None
        ):
            values = self.log_probs(task, rows, held_out)
            if not self._objective.takes_pairs:
                values = torch.cat((values, self.log_probs(task, rows, held_out, mismatched=True)), 1)
            self._references[held_out][list(rows)] = values

    def survey(self, task: Task, batches: Sequence[Sequence[int]], held_out: bool) -> None:
        rows = [row for batch in batches for row in batch]
        part = self._parts[held_out]
        targets = part.sizes[rows, 0]
        if self._features and self._objective.scores_prompts:
            targets = targets - [(part.samples(row)["good"].tokens[1:] >= FIRST_PICTURE).sum() for row in rows]
        self._chosen_targets = float(targets.mean())
        if not self._objective.takes_pairs:
            now = torch.cat([self.log_probs(task, batch, held_out, mismatched=True) for batch in batches])
            self._divergence = float((now[:, 0] - self._references[held_out][rows, 1]).mean().clamp(min=0))

    def log_probs(self, task: Task, rows: Sequence[int], held_out: bool, *, mismatched: bool = False) -> Tensor:
        """Of each row's answers, as [rows, answers] on the CPU, without gradients."""

        def measure(own: Sequence[int]) -> Tensor:
            tokens = self._on_device(self._answers(own, held_out, mismatched=mismatched))
            return self._scorer.sample_log_probs(tokens)[:-1].view(len(own), -1)

        return task.measured(measure, rows, held_out=held_out)

    def batch(self, rows: Sequence[int], held_out: bool) -> Batch:
        """Its loss is a sum over rows."""
        answers, figures, rows = self._answers(rows, held_out), dict[str, Tensor](), list(rows)

        def summed_loss() -> Tensor:
            reference, is_good = self._references[held_out][rows], self._parts[held_out].sizes[rows, 0] > 0
            known = (each.to(self._device) for each in (reference, torch.from_numpy(is_good)))
            verdicts = Verdicts(next(known), next(known), self._divergence, self._chosen_targets)
            loss, margins = self._objective.judge(self._scorer, self._on_device(answers), verdicts)
            margins = margins.detach()
            figures.update(margin=margins.sum(), accuracy=(margins.sign() + 1).sum() / 2)
            return loss

        return Batch(summed_loss, len(rows), answers.token_count, figures)

    def _answers(self, rows: Sequence[int], held_out: bool, *, mismatched: bool = False) -> AnswerBatch:
        part = self._parts[held_out]
        laid_out = functools.partial(part.answers, rows, packed=self._scorer.packs, fine=self._device.type == "cpu")
        if mismatched:
            distance = max(round(_MISMATCH_SHARE * len(part)), 1)
            return laid_out(answers_of=[(row - distance) % len(part) for row in rows])
        return laid_out(shared=self._shared, scores_prompts=self._objective.scores_prompts)

    def _on_device(self, batch: AnswerBatch) -> Tokens:
        seen = None
        if self._features:
            tokens, seen = lay_out(batch.inputs, batch.positions, self._features.read)
            labels = batch.targets[1]
            labels.masked_fill_(labels >= FIRST_PICTURE, IGNORED)  # a scored prompt's pictures cannot be predicted
            batch, seen = batch._replace(inputs=tokens), seen and seen.to(self._device)
        moved = (each if each is None else each.to(self._device) for each in batch[:6] if not isinstance(each, int))
        inputs, positions, targets, spread, segments, gather = moved
        assert inputs is not None
        assert targets is not None
        shared = None if spread is None or gather is None else SharedPrompts(spread, segments, gather)
        return Tokens(inputs, positions, targets[0], targets[1], targets[2], batch.samples, shared, seen)


def silence_dropout(model: nn.Module) -> None:
    """Its noise would count as a difference from the reference. An adapter's own is the user's choice, and stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
