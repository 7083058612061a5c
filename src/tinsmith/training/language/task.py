"""The task of a causal language model: predict each trained token from those before it."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tinsmith import devices
from tinsmith.data.dataset import HELD_OUT_TOKENS, Dataset, load_dataset
from tinsmith.data.encoder import ChatEncoder, Encoder
from tinsmith.data.rows import IGNORED, TokenBatch, padded_size
from tinsmith.data.sources import Source
from tinsmith.generation.generator import Generator, Request
from tinsmith.integrations import causal_lm
from tinsmith.integrations.logits import PositionLogits
from tinsmith.integrations.patching import keeps_samples_apart, patch
from tinsmith.integrations.patching.loss import has_fused_loss, loss_at
from tinsmith.training.adapters import describe_start
from tinsmith.training.language.model import build_model, open_configuration, open_files, save_trained
from tinsmith.training.language.stand_in import LanguageSubject
from tinsmith.training.memory.fitting import Plan, fit
from tinsmith.training.memory.planner import planner_here
from tinsmith.training.precision import Precision, choose_precision
from tinsmith.training.settings import Settings, row_length
from tinsmith.training.task import Batch


class LanguageTask:
    plan: Plan
    row_groups = None

    def __init__(
        self, model: PreTrainedModel, encoder: Encoder, dataset: Dataset, precision: Precision, base: str | None = None
    ) -> None:
        """`base` names the model under the adapter, if there is an adapter and that model has files."""
        self._base = base
        self.fingerprint = dataset.fingerprint
        self.model = model
        self.encoder = encoder
        self.precision = precision
        self._dataset = dataset
        report = patch(model)
        self.notes = [*dataset.notes, *str(report).splitlines()]
        self._packs = keeps_samples_apart(model)

    def row_count(self, *, held_out: bool = False) -> int:
        return len(self._dataset.held_out if held_out else self._dataset.train)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return "; ".join(self._dataset.train.origin(row) for row in rows)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        store = self._dataset.held_out if held_out else self._dataset.train
        packed = self._packs and has_fused_loss(self.model)
        batch = store.batch(rows, packed=packed, fine=self.precision.device.type == "cpu")
        return Batch(functools.partial(self._summed_loss, batch), batch.target_count, batch.token_count)

    def observe(self, folder: Path, step: int, *, last: bool) -> None:
        """The held-out loss says enough."""

    def save(self, folder: Path) -> None:
        save_trained(self.model, self._base, self.encoder.tokenizer, self.encoder.stop_ids, folder)

    def answer(self, question: str, max_new_tokens: int) -> str:
        """The model's greedy answer, prompted exactly as in training on conversations."""
        encoder = ChatEncoder(self.encoder.tokenizer, self.encoder.stop_ids)
        prompt = encoder.prompt([{"role": "user", "content": question}])
        request = Request(prompt.tolist(), max_new_tokens, encoder.stop_ids)
        with self.precision.computing():
            (answer,) = Generator(self.model, encoder.tokenizer).answers([request])
        return answer.text.strip() + ("" if answer.ending == "stop_token" else " [...]")

    def _summed_loss(self, batch: TokenBatch) -> Tensor:
        inputs, chosen, labels = (
            torch.from_numpy(array).to(self.precision.device) for array in (batch.inputs, batch.places, batch.labels)
        )
        if not has_fused_loss(self.model):
            logits = self._logits(inputs, chosen)
            return functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")
        restarts = None if batch.positions is None else torch.from_numpy(batch.positions).to(self.precision.device)
        return loss_at(self.model, inputs, restarts, chosen, labels)

    @functools.cached_property
    def _logits(self) -> PositionLogits:
        return PositionLogits(self.model)


def load_language_task(settings: Settings, source: Source, held_out_tokens: int = HELD_OUT_TOKENS) -> LanguageTask:
    """The weights come last, so that nobody waits for gigabytes to be told of a mistake in the data."""
    precision = choose_precision(devices.device(settings.device), settings.dtype)
    files = open_files(settings)
    length = row_length(settings.seq_len, files.context_length, settings.model)
    encoder, dataset = load_dataset(source, files.tokenizer, files.stop_ids, length, held_out_tokens)
    files.check_token(dataset.largest_token)
    plan = fit(planner_here(_subject(files, length, dataset), settings, precision.device), settings)
    with plan.explaining_out_of_memory():
        model = build_model(settings, files, precision.dtype, precision.device)
    base = None if settings.from_scratch else files.base or files.location
    task = LanguageTask(model, encoder, dataset, precision, base)
    task.plan = plan
    task.notes += [*describe_start(settings, files.adapter, model), plan.verdict, *plan.notes]
    if plan.checkpoints:
        causal_lm.checkpoint_activations(model)
    return task


def language_subject(settings: Settings, source: Source | None) -> LanguageSubject:
    """Without data, every row is as long as it may be, and the model's configuration is enough."""
    files = open_files(settings) if source else open_configuration(settings)
    length = row_length(settings.seq_len, files.context_length, settings.model)
    if source is None:
        return LanguageSubject(files, length)
    return _subject(files, length, load_dataset(source, files.tokenizer, files.stop_ids, length)[1])


def _subject(files: causal_lm.ModelFiles, length: int, dataset: Dataset) -> LanguageSubject:
    return LanguageSubject(files, min(padded_size(dataset.train.longest), length), dataset.train)
