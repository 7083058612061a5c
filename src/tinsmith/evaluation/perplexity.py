"""Perplexity: e to the mean loss over a file's tokens, in the rows and with the loss that training uses."""

import math
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tinsmith.data.dataset import load_dataset, model_encoder
from tinsmith.data.rows.lengths import Lengths
from tinsmith.data.sources import Source
from tinsmith.generation.generator import overflow_error
from tinsmith.language.pictures import FeatureCache, cached_features
from tinsmith.language.task import LanguageTask
from tinsmith.models.opening import ModelFiles
from tinsmith.precision import Precision
from tinsmith.training.loop import score
from tinsmith.training.task import Passes

_LARGEST_LOSS = 700  # whose exponential is still a number


class Perplexity:
    """Made before the weights are read, so that nobody waits for gigabytes to be told of a mistake in the data."""

    def __init__(self, source: Source, files: ModelFiles, lengths: Lengths, resolution: int | None = None) -> None:
        self._lengths = lengths
        self._files, self._encoder = files, model_encoder(source, files, resolution)
        self._features: FeatureCache | None = None
        self._dataset = load_dataset(source, self._encoder, lengths, held_out=0, closes_text=False)
        self.notes = [*self._dataset.source_notes, *self._dataset.examples]
        files.check_token(self._dataset.largest_token)

    def see(self, precision: Precision, cache_dir: Path | None) -> None:
        """Has the tower encode the pictures, if there are any, before the text model takes the memory."""
        self._features = cached_features(self._encoder, self._dataset, self._files, precision, cache_dir)

    @torch.no_grad()
    def of(self, model: Any, precision: Precision, batch_size: int) -> dict[str, Any]:
        """The model's scores. This patches it, so that it holds no logits."""
        task = LanguageTask(model.eval(), self._encoder, self._dataset, precision, features=self._features)
        if self._dataset.longest > self._lengths.text:  # long examples take no more memory than full rows of text
            task.passes = Passes(batch_size * self._lengths.text, lambda row, _: len(self._dataset.train.example(row)))
        rows = range(task.row_count())
        starts = tqdm(rows[::batch_size], desc="perplexity", unit="batch", leave=False, disable=None)
        total, count = score(task, (rows[start : start + batch_size] for start in starts))
        loss = total / count
        if not loss < _LARGEST_LOSS:
            raise overflow_error(f"the model's loss is {loss}")
        return {"perplexity": math.exp(loss), "loss": loss, "tokens": count, "seq_len": self._lengths.text}
