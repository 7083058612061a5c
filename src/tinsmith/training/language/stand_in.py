"""A language model's run, as the planner sees it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tinsmith.data.store import Rows
from tinsmith.errors import UsageError
from tinsmith.integrations.causal_lm import ModelFiles, checkpoint_activations
from tinsmith.integrations.patching import keeps_samples_apart, patch
from tinsmith.integrations.patching.loss import has_fused_loss, loss_at
from tinsmith.training.language.model import build_model
from tinsmith.training.memory.planner import Changes, StandIn
from tinsmith.training.settings import Settings

_SHORTEST_USEFUL_ROW = 128
_SAMPLED_BATCHES = 32
_MOST_TOKENS = 1 << 26  # beyond these, the rehearsal itself would fill the memory


@dataclass(frozen=True)
class LanguageSubject:
    files: ModelFiles
    length: int  # of the longest row
    rows: Rows | None = None
    splits: bool = False
    can_shard = True

    @property
    def can_checkpoint(self) -> bool:
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.files.config)]
        return bool(kind.supports_gradient_checkpointing)

    def stand_in(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> StandIn:
        model = build_model(settings, self.files, dtype, torch.device("meta")).train()
        patch(model)
        if checkpoints:
            checkpoint_activations(model)
        tokens = torch.empty(self._shape(settings, rows, keeps_samples_apart(model)), dtype=torch.int64, device="meta")
        if has_fused_loss(model):
            return StandIn(model, lambda: loss_at(model, tokens, None, tokens.flatten(), tokens.flatten()))
        return StandIn(model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss)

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
                raise UsageError(f"no device holds {count:,} x {length:,} tokens; lower --batch-size or --seq-len")
            return count, length
        count = min(count, len(self.rows))
        if packs and length == self.length:
            # One long row among short ones must not count as a batch of long ones.
            draws = (random.Random(seed).sample(range(len(self.rows)), count) for seed in range(_SAMPLED_BATCHES))
            fullest = max(self.rows.batch(rows, packed=True).inputs.size for rows in draws)
            count = min(count, -(-fullest // length) + 1)
        return count, length
