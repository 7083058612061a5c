"""What the frozen encoders make of pictures and captions. Each is in memory only while it has something to make."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tinsmith.diffusion import latents, text
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.buckets import Framing
from tinsmith.diffusion.data.entries import BadEntryError, Entry, EntryCache, key_of
from tinsmith.diffusion.data.folder import Example
from tinsmith.diffusion.data.images import read_picture
from tinsmith.diffusion.pipeline import VAE
from tinsmith.errors import UsageError


@dataclass(frozen=True)
class Job:
    component: str
    key: str
    subject: str  # for messages
    make: Callable[[Any], Entry]  # given the component


class Encodings:
    def __init__(self, loader: Loader, cache: EntryCache, note: Callable[[str], None]) -> None:
        self.loader, self._cache, self._note = loader, cache, note
        self.tokenizers = text.open_tokenizers(loader.pipeline)
        self._identity = functools.cache(loader.identity)

    def latents(self, example: Example, framing: Framing) -> Job:
        def make(vae: Any) -> Entry:
            return latents.encode(vae, framing.apply(read_picture(example.path, example.digest)))

        key = key_of(self._identity(VAE), example.digest, framing.bucket)
        return Job(VAE, key, f"the latent of {example.path}", make)

    def embedding(self, encoder: str, caption: str, owner: object) -> Job:
        """`owner` is whose caption it is."""
        family, tokens = self.loader.pipeline.family, self.tokenizers[encoder](caption)

        def make(model: Any) -> Entry:
            return text.embed(family, encoder, model, torch.tensor([tokens], device=self.loader.device))

        key = key_of(self._identity(encoder), family.title, encoder, tokens)
        return Job(encoder, key, f"the text embedding for {owner}", make)

    def prepare(self, jobs: Iterable[Job]) -> None:
        """Checks the entries that there are, and makes the others."""
        undone: dict[str, list[Job]] = {}
        for job in {job.key: job for job in jobs}.values():
            if self._cached(job) is None:
                undone.setdefault(job.component, []).append(job)
        for component, own in undone.items():
            self._note(f"encoding {len(own):,} {'images' if component == VAE else 'texts'} with the {component}")
            self._make(component, own)

    def read(self, job: Job) -> Entry:
        """An entry that has been damaged or deleted in mid-run is made again, which is better than losing the run."""
        if (entry := self._cached(job)) is None:
            self._make(job.component, [job])
        if (entry := entry or self._cached(job)) is None:
            raise UsageError(f"{self._cache.folder} does not keep what is written to it; change --cache-dir")
        return entry

    def _cached(self, job: Job) -> Entry | None:
        try:
            return self._cache.read(job.key)
        except FileNotFoundError:
            return None
        except BadEntryError as error:
            self._note(f"warning: in the cache, {job.subject} {error}; it is made again")
            return None

    def _make(self, component: str, jobs: list[Job]) -> None:
        for dtype in dict.fromkeys((self.loader.dtype_of(component), torch.float32)):
            with self.loader.borrowed(component, dtype) as model:
                jobs = [job for job in jobs if not self._keep(job, job.make(model))]
            if not jobs:
                return
            if dtype != torch.float32:
                others = f" (nor are {len(jobs) - 1:,} more)" if jobs[1:] else ""
                self._note(f"warning: {jobs[0].subject} is not finite in 16 bits{others}; trying again in fp32")
        raise UsageError(
            f"{jobs[0].subject} is not finite, even in fp32; leave it out, or check that the {component} of "
            f"{self.loader.pipeline.name} is sound"
        )

    def _keep(self, job: Job, entry: Entry) -> bool:
        try:
            self._cache.write(job.key, entry)
        except BadEntryError:
            return False
        return True
