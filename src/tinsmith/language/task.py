"""The task of a causal language model: predict each trained token from those before it."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tinsmith import devices, objectives
from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.dataset import HELD_OUT_TOKENS, Dataset, model_encoder
from tinsmith.data.rows.lengths import padded_size, row_lengths
from tinsmith.data.rows.store import TokenBatch
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.errors import Phrase, UsageError
from tinsmith.export.gguf import describe_missing_gguf, describe_missing_projector
from tinsmith.generation.generator import Generator, Request
from tinsmith.language.model import asked_scheme, build_model, open_configuration, open_files, save_trained
from tinsmith.language.pictures import FeatureCache, cached_features
from tinsmith.language.preferences import Preferences, silence_dropout
from tinsmith.language.workload import LanguageWorkload, plan_rows
from tinsmith.messages import note, some_of
from tinsmith.models.adapters.token_rows import train_rows, untrained_tokens
from tinsmith.models.loading import checkpoint_activations, keep_activations
from tinsmith.models.opening import ModelFiles
from tinsmith.models.patching import patch
from tinsmith.models.patching.replaying import replay_layers, replayable_layers
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.models.sight.inputs import lay_out
from tinsmith.planning.plan import Plan, fit, make_plan
from tinsmith.planning.planner import Planner, Workload, planner_here
from tinsmith.precision import Precision, choose_precision
from tinsmith.processes import launched
from tinsmith.runs.adapters import describe_start, quantization_scheme
from tinsmith.runs.checkpoint import Manifest
from tinsmith.runs.settings import Settings
from tinsmith.training.task import Batch, Passes, Task


class LanguageTask(Task):
    model: PreTrainedModel
    baselines: Preferences | None

    def __init__(
        self,
        model: PreTrainedModel,
        encoder: Encoder,
        dataset: Dataset,
        precision: Precision,
        base: str | None = None,
        objective: str = "sft",
        beta: float | None = None,
        features: FeatureCache | None = None,
    ) -> None:
        """`base` names the model under the adapter, if there is an adapter and that model has files."""
        self._base = base
        self.fingerprint = dataset.fingerprint
        self.model = model
        self.encoder = encoder
        self.prompting = {"chat_template": encoder.tokenizer.chat_template, "stop_ids": encoder.stop_ids}
        if encoder.pictures:
            self.prompting = {**self.prompting, "processor": encoder.pictures.processor.files}
        self.precision = precision
        self._dataset, self._features = dataset, features
        report = patch(model)
        self.notes = [*dataset.split_notes, *str(report).splitlines()]
        self.data_notes = [*dataset.source_notes, *dataset.examples]
        self._scorer, self._objective = (
            Scorer(model, has_pictures=features is not None),
            objectives.load(objective, beta),
        )
        if isinstance(self._objective, objectives.Preference):
            silence_dropout(model)
            self.baselines = Preferences(dataset, self._scorer, self._objective, precision.device, features)
            self.notes += self.baselines.notes

    def row_count(self, *, held_out: bool = False) -> int:
        return len(self._dataset.held_out if held_out else self._dataset.train)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return "; ".join(self._dataset.train.origin(row) for row in rows)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        if self.baselines:
            return self.baselines.batch(rows, held_out)
        store = self._dataset.held_out if held_out else self._dataset.train
        batch = store.batch(rows, packed=self._scorer.packs, fine=self.precision.device.type == "cpu")
        return Batch(functools.partial(self._summed_loss, batch), batch.target_count, batch.token_count)

    def save(self, folder: Path) -> None:
        encoder, processor = self.encoder, self.prompting.get("processor")
        save_trained(self.model, self._base, encoder.tokenizer, encoder.stop_ids, folder, processor)

    def answer(self, question: str, max_new_tokens: int) -> str:
        """The model's greedy answer, prompted exactly as in training on conversations."""
        encoder = ChatEncoder(self.encoder.tokenizer, self.encoder.stop_ids)
        prompt = encoder.prompt([{"role": "user", "content": question}])
        request = Request(prompt.tolist(), max_new_tokens, encoder.stop_ids)
        with self.precision.computing():
            (answer,) = Generator(self.model, encoder.tokenizer).answers([request])
        return answer.text.strip() + ("" if answer.ending == "stop_token" else " [...]")

    def follow(self, plan: Plan) -> None:
        self.plan, longest, dataset = plan, plan.planner.workload.length, self._dataset
        self.notes += [plan.verdict, *plan.notes]
        if plan.choice.replays:
            replay_layers(self.model, graphs=plan.choice.graphs)
        if plan.choice.checkpoints:
            checkpoint_activations(self.model)
            keep_activations(list(replayable_layers(self.model).values()), plan.choice.kept_layers)

        def width_of(row: int, held_out: bool) -> int:
            rows = dataset.held_out if held_out else dataset.train
            return min(padded_size(len(rows.example(row)) - 1), longest)

        widest, width = (self.baselines.widest, self.baselines.width) if self.baselines else (longest, width_of)
        self.passes = Passes(plan.choice.pass_rows and plan.choice.pass_rows * widest, width)

    def _summed_loss(self, batch: TokenBatch) -> Tensor:
        arrays, device = (batch.inputs, batch.positions, batch.places, batch.labels), self.precision.device
        tensors: list[Any] = [each if each is None else torch.from_numpy(each) for each in arrays]
        seen = None
        if self._features:
            tensors[0], seen = lay_out(tensors[0], tensors[1], self._features.read)
        tensors = [each if each is None else each.to(device) for each in tensors]
        tokens = Tokens(*tensors)._replace(pictures=seen and seen.to(device))
        return self._objective.summed_loss(self._scorer, tokens)


def load_language_task(
    settings: Settings, source: Source, held_out_tokens: int = HELD_OUT_TOKENS, resumed: Manifest | None = None
) -> LanguageTask:
    """The weights come last, so that nobody waits for gigabytes to be told of a mistake in the data.

    A run that is `resumed` trains what its checkpoint holds.
    """
    precision = choose_precision(devices.device(settings.device), settings.dtype)
    files = open_files(settings, resumed)
    encoder = _encoder(settings, source, files)
    planner_for = functools.partial(planner_here, settings=settings, device=precision.device)
    fingerprint = resumed.fingerprints.get("data") if resumed else None
    dataset, plan = plan_rows(settings, files, source, encoder, planner_for, held_out_tokens, fingerprint)
    if fingerprint not in (None, dataset.fingerprint) and settings.stream_weights == "auto":
        with suppress(UsageError):  # the run may have begun by cutting its rows to fit, and not by streaming
            cut = plan_rows(
                replace(settings, stream_weights="off"),
                files,
                source,
                encoder,
                planner_for,
                held_out_tokens,
                fingerprint,
            )
            dataset, plan = cut if cut[0].fingerprint == fingerprint else (dataset, plan)
    with fit(plan).explaining_out_of_memory():
        features = cached_features(encoder, dataset, files, precision, settings.cache_dir)
        sharded = settings.parallel == "fsdp" and launched().joined
        model = build_model(
            settings, files, precision.dtype, precision.device, sharded=sharded, streaming=plan.choice.stream.request
        )
    notes, untrained = [], []
    has_rows = resumed is None or any("token_adapter" in name for name in resumed.tensors)
    if settings.method != "full" and not settings.from_scratch and has_rows:
        untrained = untrained_tokens(model, dataset.stats.added_tokens)
    if untrained:
        train_rows(model, untrained)
        names = some_of(files.tokenizer.convert_ids_to_tokens(untrained))
        notes.append(f"the model has never learned some tokens that the data uses, so their rows train too: {names}")
    thinks = dataset.stats.thinking[0] if len(dataset.stats.thinking) == 1 else None  # if all answers agree
    if isinstance(encoder, ChatEncoder) and (kept := encoder.template.keep_as_defaults(thinks)):
        options = ", ".join(f"{name}={json.dumps(value)}" for name, value in kept.items())
        notes.append(f"the chat template is saved with {options} as its default, so prompts match the training")
    base = None if settings.from_scratch else files.base or files.location
    task = LanguageTask(model, encoder, dataset, precision, base, settings.objective, settings.beta, features)
    task.notes += files.describe_format(quantization_scheme(model))
    task.notes += [*describe_start(settings, files.adapter, model), *notes]
    task.notes += describe_missing_gguf(files.config, files.tokenizer)
    task.notes += describe_missing_projector(files.config) if features else []
    task.prompting = {**task.prompting, "trained_tokens": untrained}
    task.follow(plan)
    return task


def _encoder(settings: Settings, source: Source, files: ModelFiles) -> Encoder:
    if source.pictures and settings.from_scratch:
        cause = Phrase("{} has pictures, and a model {from_scratch} has no trained vision tower", source.path)
        raise UsageError(cause, "leave that option out")
    return model_encoder(source, files, settings.resolution)


def plan_language(settings: Settings, source: Source | None, planner_for: Callable[[Workload], Planner]) -> Plan:
    """Without data, every row is as long as one of text, and the model's configuration is enough."""
    files = open_configuration(settings) if source is None else open_files(settings)
    for text in files.describe_format(files.scheme(asked_scheme(settings, files))):
        note(text)
    if source is None:
        length = row_lengths(settings.seq_len, files.context_length, settings.model).text
        return make_plan(planner_for(LanguageWorkload(files, length)), settings)
    encoder = _encoder(settings, source, files)
    return plan_rows(
        replace(settings, objective=source.objective), files, source, encoder, planner_for, HELD_OUT_TOKENS
    )[1]
