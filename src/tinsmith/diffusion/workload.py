"""A diffusion model's run, as the planner sees it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tinsmith.diffusion import text
from tinsmith.diffusion.latents import Geometry
from tinsmith.diffusion.model import TOKENS, Inputs, Texts, hold_for_training, loader_for
from tinsmith.diffusion.pipeline import Pipeline
from tinsmith.planning.planner import Changes, MetaStep
from tinsmith.runs.settings import Settings

_SMALLER_RESOLUTIONS = (1024, 768, 512, 384, 256)
_FRAME_VALUES = 6


@dataclass(frozen=True)
class DiffusionWorkload:
    pipeline: Pipeline
    geometry: Geometry
    resolution: int
    row_count: int | None = None  # of the fullest bucket
    can_checkpoint = True
    can_shard = splits = False
    length = 0

    def meta_step(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> MetaStep:
        held = hold_for_training(settings, loader_for(settings, self.pipeline, torch.device("meta"), dtype))
        held.models.train()
        if checkpoints:
            held.checkpoint_activations()
        rows, side = self._shape(settings, rows)
        latents = torch.empty(rows, *self.geometry.latent_shape((side, side)), device="meta")
        texts: Texts = {}
        for name in self.pipeline.family.text_encoders:
            tokens = latents.new_empty(rows, text.text_length(self.pipeline, name), dtype=torch.int64)
            texts[name] = {TOKENS: tokens} if name in held.models else text.empty_embedding(self.pipeline, name, tokens)
        inputs = Inputs(latents, latents.new_empty(rows), latents.new_empty(rows, _FRAME_VALUES), texts, latents)
        return MetaStep(held.models, lambda: held.summed_loss(inputs))

    def describe_batch(self, settings: Settings) -> str:
        return "batches of {0:,} at {1} x {1} pixels".format(*self._shape(settings, settings.batch_size))

    def smaller_rows(self) -> Iterator[Changes]:
        return ({"resolution": side} for side in _SMALLER_RESOLUTIONS if side < self.resolution)

    def _shape(self, settings: Settings, rows: int) -> tuple[int, int]:
        """No bucket has more pixels than the square one."""
        return min(rows, self.row_count or rows), settings.resolution or self.resolution
