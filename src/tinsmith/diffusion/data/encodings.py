"""A cache of what the frozen encoders make of images and captions. Each is loaded only while it has work to do."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tinsmith.data.entries import read_entry, write_entry
from tinsmith.data.pictures.files import read_image
from tinsmith.data.rows.cache import cache_folder, remove_unused
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import Row
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.text import Tensors, moved
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note

# Part of every key, so that no other version of Tinsmith's format is ever opened. Checkpoints' fingerprints
# derive from the keys, so a new value also stops runs from resuming.
_FORMAT = 1
_EDITION = 2  # a new one passes over all entries, and keeps the keys. In the first, T5 could be NF4.


@dataclass(frozen=True)
class EncodeRequest:
    component: str
    key: str
    description: str  # for messages
    make: Callable[[Any], Tensors]  # given the component


class Encodings:
    def __init__(self, loader: Loader, cache_dir: Path | None) -> None:
        self.pipeline, self._loader, self._identity = loader.pipeline, loader, functools.cache(loader.identity)
        self._folder = cache_dir or cache_folder("images")
        if cache_dir is None:  # the user's own may hold anything
            remove_unused(self._folder)

    def latents(self, row: Row) -> EncodeRequest:
        path, digest, encode = row.example.path, row.example.digest, self.pipeline.autoencoder.encode_image
        key, description = _key(self._identity(VAE), digest, row.crop.bucket), f"the latent of {path}"
        return EncodeRequest(VAE, key, description, lambda vae: encode(vae, row.crop.apply(read_image(path, digest))))

    def embedding(self, name: str, tokens: Tensors, owner: object) -> EncodeRequest:
        """`name` is the text encoder's, and `owner` is whose caption the tokens are."""
        encoder, device = self.pipeline.encoders[name], self._loader.device
        key = _key(self._identity(name), self.pipeline.title, name, *(each[0].tolist() for each in tokens.values()))
        description = f"the text embedding for {owner}"
        return EncodeRequest(name, key, description, lambda model: encoder.encode(model, moved(tokens, device)))

    def prepare(self, requests: Iterable[EncodeRequest]) -> None:
        """Checks the entries that there are, and makes the others."""
        undone: dict[str, list[EncodeRequest]] = {}
        for request in {request.key: request for request in requests}.values():
            if self._cached(request) is None:
                undone.setdefault(request.component, []).append(request)
        for component, own in undone.items():
            note(f"encoding {len(own):,} {'images' if component == VAE else 'texts'} with the {component}")
            self._make(component, own)

    def read(self, request: EncodeRequest) -> Tensors:
        """An entry that has been damaged or deleted in mid-run is made again, which is better than losing the run."""
        if (entry := self._cached(request)) is None:
            self._make(request.component, [request])
        if (entry := entry or self._cached(request)) is None:
            raise UsageError(f"{self._folder} does not keep what is written to it", Phrase("change {cache_dir}"))
        return entry

    def _path(self, key: str) -> Path:
        return self._folder / f"{_key(_EDITION, key)}.entry"

    def _cached(self, request: EncodeRequest) -> Tensors | None:
        return read_entry(self._path(request.key), request.key, request.description)

    def _make(self, component: str, requests: list[EncodeRequest]) -> None:
        for dtype in dict.fromkeys((self._loader.dtype_of(component), torch.float32)):
            with self._loader.borrowed(component, dtype) as model:
                requests = [each for each in requests if not self._write(each.key, each.make(model))]
            if not requests:
                return
            if dtype != torch.float32:
                others = f" (nor are {len(requests) - 1:,} more)" if requests[1:] else ""
                note(f"warning: {requests[0].description} is not finite in 16 bits{others}; trying again in fp32")
        remedy = f"leave it out, or check that the {component} of {self.pipeline.name} is sound"
        raise UsageError(f"{requests[0].description} is not finite, even in fp32", remedy)

    def _write(self, key: str, entry: Tensors) -> bool:
        return write_entry(self._path(key), key, entry)


def _key(*ingredients: object) -> str:
    return hashlib.sha256(repr((_FORMAT, *ingredients)).encode()).hexdigest()
