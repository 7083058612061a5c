"""Turns rows into what a denoiser is shown. The noise is sampled on the host, so it is the same for every device."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tinsmith.diffusion.data.dataset import Row
from tinsmith.diffusion.data.encodings import EncodeRequest, Encodings
from tinsmith.diffusion.model import Inputs, Texts
from tinsmith.diffusion.schedules import NoisedLatents
from tinsmith.diffusion.text import concatenate

# A held-out image is scored at this many levels of noise, evenly spread over those that training samples.
LEVELS = 8


class Batches:
    def __init__(self, encodings: Encodings, trained_encoders: Sequence[str] = ()) -> None:
        """The `trained_encoders` run in each pass, so nothing of theirs is cached."""
        self._encodings, self._encoders = encodings, encodings.pipeline.encoders
        self._frozen = [name for name in self._encoders if name not in trained_encoders]
        self._add_noise = encodings.pipeline.objective()

    def prepare(self, rows: Sequence[Row], prompts: Sequence[str] = ()) -> None:
        """Fill the cache for the rows, and for the prompts of sample grids."""
        prompted = (self._encodings.embedding(name, each, "a prompt") for each in prompts for name in self._frozen)
        self._encodings.prepare([*(request for row in rows for request in self._requests(row)), *prompted])

    def fingerprint(self, rows: Sequence[Row]) -> str:
        """Of the images, their captions and the frozen encoders. Checkpoints keep it, so it must never change."""
        described = [(row.example.caption, [request.key for request in self._requests(row)]) for row in rows]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def for_training(self, rows: Sequence[tuple[Row, int]], seed: int, step: int) -> list[Inputs]:
        """One for each size among the rows, which come with their numbers."""
        return self._inputs([(row, self._noised(row, [seed, step, number])) for row, number in rows])

    def for_scoring(self, rows: Sequence[tuple[Row, int]]) -> list[Inputs]:
        """Likewise, with their levels. The noise follows from the image, so all models and runs are scored alike."""
        noised = [(row, self._noised(row, [int(row.example.digest, 16), n], (n + 0.5) / LEVELS)) for row, n in rows]
        return self._inputs(noised)

    def texts(self, caption: str, owner: object = "a prompt") -> Texts:
        cached = {name: self._encodings.read(self._encodings.embedding(name, caption, owner)) for name in self._frozen}
        return {name: cached.get(name) or encoder.tokenize(caption) for name, encoder in self._encoders.items()}

    def _requests(self, row: Row) -> Iterator[EncodeRequest]:
        yield self._encodings.latents(row)
        yield from (self._encodings.embedding(name, row.example.caption, row.example.path) for name in self._frozen)

    def _noised(self, row: Row, seeds: list[int], quantile: float | None = None) -> NoisedLatents:
        entry, generator = self._encodings.read(self._encodings.latents(row)), np.random.default_rng(seeds)
        quantile = generator.random() if quantile is None else quantile
        spread, noise = torch.from_numpy(generator.standard_normal((2, *entry["mean"].shape), dtype=np.float32))
        return self._add_noise(entry["mean"] + entry["deviation"] * spread, noise, quantile)

    def _inputs(self, noised_rows: Sequence[tuple[Row, NoisedLatents]]) -> list[Inputs]:
        by_size: dict[tuple[int, int], list[tuple[Row, NoisedLatents]]] = {}
        for row, noised in noised_rows:
            by_size.setdefault(row.crop.bucket, []).append((row, noised))
        return [self._stacked(*zip(*alike, strict=True)) for alike in by_size.values()]

    def _stacked(self, rows: Sequence[Row], noised: Sequence[NoisedLatents]) -> Inputs:
        texts = [self.texts(row.example.caption, row.example.path) for row in rows]
        return Inputs(
            noisy=torch.stack([each.noisy for each in noised]),
            timesteps=torch.tensor([each.timestep for each in noised], dtype=torch.float32),
            crops=torch.tensor([row.crop.conditioning for row in rows], dtype=torch.float32),
            texts={name: concatenate([each[name] for each in texts]) for name in self._encoders},
            targets=torch.stack([each.target for each in noised]),
        )
