"""Turns rows into what a denoiser is shown. The noise is drawn on the host, so it is the same for every device."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tinsmith.diffusion import text
from tinsmith.diffusion.data.dataset import Row
from tinsmith.diffusion.data.encodings import Encodings, Job
from tinsmith.diffusion.model import TOKENS, Inputs, Texts
from tinsmith.diffusion.objective import Exercise, objective_of

# A held-out picture is scored at this many levels of noise, evenly spread over those that training draws.
LEVELS = 8


class Batches:
    def __init__(self, encodings: Encodings, held_encoders: Sequence[str]) -> None:
        """The `held_encoders` run in each pass, so nothing of theirs is cached."""
        self._encodings, self._held_encoders = encodings, held_encoders
        self._objective = objective_of(encodings.loader.pipeline)

    def prepare(self, rows: Sequence[Row], prompts: Sequence[str] = ()) -> None:
        prompted = (job for prompt in prompts for job in self._text_jobs(prompt, "a prompt").values())
        self._encodings.prepare([*(job for row in rows for job in self._jobs(row)), *prompted])

    def fingerprint(self, rows: Sequence[Row]) -> str:
        """Of the pictures, their captions, and the frozen encoders too."""
        described = [(row.example.caption, [job.key for job in self._jobs(row)]) for row in rows]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def for_training(self, row: Row, seed: int, step: int, number: int) -> Exercise:
        generator = np.random.default_rng([seed, step, number])
        return self._exercise(row, generator, generator.random())

    def for_scoring(self, row: Row, level: int) -> Exercise:
        """It depends on the picture alone, so that any two models and runs are scored on the same noise."""
        generator = np.random.default_rng([int(row.example.digest, 16), level])
        return self._exercise(row, generator, (level + 0.5) / LEVELS)

    def inputs(self, exercises: Sequence[tuple[Row, Exercise]]) -> list[Inputs]:
        """One for each size among the rows."""
        by_size: dict[tuple[int, int], list[tuple[Row, Exercise]]] = {}
        for row, exercise in exercises:
            by_size.setdefault(row.framing.bucket, []).append((row, exercise))
        return [self._stacked(*zip(*alike, strict=True)) for alike in by_size.values()]

    def texts(self, caption: str, owner: object) -> Texts:
        jobs = self._text_jobs(caption, owner)
        return {
            name: self._encodings.read(jobs[name]) if name in jobs else {TOKENS: torch.tensor([tokenizer(caption)])}
            for name, tokenizer in self._encodings.tokenizers.items()
        }

    def _jobs(self, row: Row) -> Iterator[Job]:
        yield self._encodings.latents(row.example, row.framing)
        yield from self._text_jobs(row.example.caption, row.example.path).values()

    def _text_jobs(self, caption: str, owner: object) -> dict[str, Job]:
        frozen = (name for name in self._encodings.tokenizers if name not in self._held_encoders)
        return {name: self._encodings.embedding(name, caption, owner) for name in frozen}

    def _exercise(self, row: Row, generator: np.random.Generator, quantile: float) -> Exercise:
        entry = self._encodings.read(self._encodings.latents(row.example, row.framing))
        spread, noise = torch.from_numpy(generator.standard_normal((2, *entry["mean"].shape), dtype=np.float32))
        return self._objective(entry["mean"] + entry["deviation"] * spread, noise, quantile)

    def _stacked(self, rows: Sequence[Row], exercises: Sequence[Exercise]) -> Inputs:
        texts = [self.texts(row.example.caption, row.example.path) for row in rows]
        return Inputs(
            noisy=torch.stack([each.noisy for each in exercises]),
            timesteps=torch.tensor([each.timestep for each in exercises], dtype=torch.float32),
            frames=torch.tensor([row.framing.frame for row in rows], dtype=torch.float32),
            texts={name: text.stack([each[name] for each in texts]) for name in texts[0]},
            targets=torch.stack([each.target for each in exercises]),
        )
