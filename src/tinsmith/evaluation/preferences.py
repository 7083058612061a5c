"""How well a model's likelihoods agree with a file's verdicts, by themselves and against another model's."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tinsmith.data.dataset import load_dataset, model_encoder
from tinsmith.data.rows.judged import JudgedRows
from tinsmith.data.rows.lengths import Lengths
from tinsmith.data.sources import Source
from tinsmith.generation.generator import overflow_error
from tinsmith.language.pictures import FeatureCache, cached_features
from tinsmith.language.task import LanguageTask
from tinsmith.models.opening import ModelFiles
from tinsmith.objectives import DEFAULT_BETA
from tinsmith.precision import Precision
from tinsmith.training.task import Passes, in_batches


class Agreement:
    """Made before the weights are read, so that nobody waits for gigabytes to be told of a mistake in the data."""

    def __init__(self, source: Source, files: ModelFiles, lengths: Lengths, resolution: int | None = None) -> None:
        self._lengths, self._objective = lengths, "kto" if source.objective == "kto" else "dpo"
        self._files, self._encoder = files, model_encoder(source, files, resolution)
        self._features: FeatureCache | None = None
        self._dataset = load_dataset(source, self._encoder, lengths, held_out=0)
        assert isinstance(self._dataset.train, JudgedRows)
        self._rows, self._log_probs = self._dataset.train, torch.empty(0)
        self.notes = [*self._dataset.source_notes, *self._dataset.examples]
        files.check_token(self._dataset.largest_token)

    def see(self, precision: Precision, cache_dir: Path | None) -> None:
        """Has the tower encode the pictures, if there are any, before the text model takes the memory."""
        self._features = cached_features(self._encoder, self._dataset, self._files, precision, cache_dir)

    def of(self, model: Any, precision: Precision, batch_size: int) -> dict[str, Any]:
        """By the mean log-probability of an answer's tokens. This patches the model, so that it holds no logits."""
        task = LanguageTask(
            model.eval(), self._encoder, self._dataset, precision, objective=self._objective, features=self._features
        )
        preferences = task.baselines
        assert preferences is not None
        task.passes = Passes(batch_size * self._lengths.text, preferences.width)
        batches = tqdm(in_batches(len(self._rows), batch_size), "preferences", unit="batch", leave=False, disable=None)
        self._log_probs = torch.cat([preferences.log_probs(task, rows, False) for rows in batches]).double()
        if not self._log_probs.isfinite().all():
            raise overflow_error("some of the model's log-probabilities are not finite")
        samples = (each for row in range(len(self._rows)) for each in self._rows.samples(row).values())
        targets = torch.tensor([int(each.trained.sum()) for each in samples]).view_as(self._log_probs)
        accuracy, margin = self._compared(self._log_probs / targets)
        good = torch.from_numpy(self._rows.is_good)
        loss = -float(self._log_probs[good, 0].sum() / targets[good, 0].sum()) if good.any() else None
        return {"loss": loss, "accuracy": accuracy, "margin": margin, "rows": len(self._rows)}

    def against(self, base: "Agreement", beta: float | None) -> dict[str, Any]:
        """By the reward that training raises, once both have been scored. Nothing, if their rows differ."""
        if base._dataset.fingerprint != self._dataset.fingerprint:
            return {}
        accuracy, margin = self._compared((beta or DEFAULT_BETA) * (self._log_probs - base._log_probs))
        return {"reward_accuracy": accuracy, "reward_margin": margin}

    def _compared(self, scores: Tensor) -> tuple[float | None, float | None]:
        """Without pairs, each good answer is compared with each bad one. A tie counts as half."""
        values = scores.numpy()
        if values.shape[1] == 2:
            margins = values[:, 0] - values[:, 1]
            return float(np.sign(margins).mean() + 1) / 2, float(margins.mean())
        good, bad = values[self._rows.is_good, 0], np.sort(values[~self._rows.is_good, 0])
        if not (len(good) and len(bad)):
            return None, None
        beaten = np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")
        return float(beaten.mean()) / (2 * len(bad)), float(good.mean() - bad.mean())
