"""A language model's run, as the planner sees it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import transformers

from tinsmith.integrations.causal_lm import ModelFiles, checkpoint_activations
from tinsmith.integrations.patching import patch
from tinsmith.training.planner import Changes, StandIn
from tinsmith.training.settings import Settings
from tinsmith.training.trainable import build_model

_SHORTEST_USEFUL_ROW = 128


@dataclass(frozen=True)
class LanguageSubject:
    files: ModelFiles
    length: int  # of the longest row
    row_count: int | None = None

    @property
    def can_checkpoint(self) -> bool:
        return bool(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.files.config)].supports_gradient_checkpointing)

    def stand_in(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> StandIn:
        model = build_model(settings, self.files, dtype, torch.device("meta")).train()
        patch(model)
        if checkpoints:
            checkpoint_activations(model)
        tokens = torch.empty(self._shape(settings, rows), dtype=torch.int64, device="meta")
        return StandIn(model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss)

    def describe_batch(self, settings: Settings) -> str:
        return "batches of {:,} x {:,} tokens".format(*self._shape(settings, settings.batch_size))

    def smaller_rows(self) -> Iterator[Changes]:
        length = self.length
        while (length := length // 2) >= _SHORTEST_USEFUL_ROW:
            yield {"seq_len": length}

    def _shape(self, settings: Settings, rows: int) -> tuple[int, int]:
        return min(rows, self.row_count or rows), min(self.length, settings.seq_len or self.length)
