"""A language model's run, as the planner sees it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tinsmith import objectives
from tinsmith.data.rows.store import Rows
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.model import build_model
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.opening import ModelFiles
from tinsmith.models.patching import patch
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.planning.planner import Changes, MetaStep
from tinsmith.runs.settings import Settings

_SHORTEST_USEFUL_ROW = 128
_SAMPLED_BATCHES = 32
_MOST_TOKENS = 1 << 26  # beyond these, the dry run itself would fill the memory


@dataclass(frozen=True)
class LanguageWorkload:
    files: ModelFiles
    length: int  # of the longest row
    rows: Rows | None = None
    splits: bool = False
    can_shard = True

    @property
    def can_checkpoint(self) -> bool:
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.files.config)]
        return bool(kind.supports_gradient_checkpointing)

    def meta_step(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> MetaStep:
        model = build_model(settings, self.files, dtype, torch.device("meta")).train()
        patch(model)
        if checkpoints:
            checkpoint_activations(model)
        scorer, objective = Scorer(model), objectives.load(settings.objective)
        ids = torch.empty(self._shape(settings, rows, scorer.packs), dtype=torch.int64, device="meta")
        tokens = Tokens(ids, None, ids.flatten(), ids.flatten())  # at worst, every input has a target
        return MetaStep(model, lambda: objective.summed_loss(scorer, tokens))

    def describe_batch(self, settings: Settings) -> str:
        return "batches of up to {:,} x {:,} tokens".format(*self._shape(settings, settings.batch_size, packs=False))

    def smaller_rows(self) -> Iterator[Changes]:
        length = self.length
        while (length := length // 2) >= _SHORTEST_USEFUL_ROW:
            yield {"seq_len": length}

    def _shape(self, settings: Settings, count: int, packs: bool) -> tuple[int, int]:
        length = min(self.length, settings.seq_len or self.length)
        if self.rows is None:
            if count * length > _MOST_TOKENS:
                raise UsageError(
                    f"no device holds {count:,} x {length:,} tokens", Phrase("lower {batch_size} or {seq_len}")
                )
            return count, length
        count = min(count, len(self.rows))
        if packs and length == self.length:
            # One long row among short ones must not count as a batch of long ones.
            samples = (random.Random(seed).sample(range(len(self.rows)), count) for seed in range(_SAMPLED_BATCHES))
            fullest = max(self.rows.batch(rows, packed=True).inputs.size for rows in samples)
            count = min(count, -(-fullest // length) + 1)
        return count, length
