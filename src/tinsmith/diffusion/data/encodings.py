"""A cache of what the frozen encoders make of images and captions. Each is loaded only while it has work to do.

An entry is a file, checked when it is written and each time that it is read. It is whole or absent, so any number of
processes may share the folder.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tinsmith.data.rows.cache import cache_folder, remove_unused
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import Row
from tinsmith.diffusion.data.images import read_image
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.text import Tensors, moved
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note

# Part of every key, so that no other version of Tinsmith's format is ever opened. Checkpoints' fingerprints
# derive from the keys, so a new value also stops runs from resuming.
_FORMAT = 1
_CHECKSUM = "checksum"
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
        """None for an entry that is absent or damaged."""
        try:
            entry = load((path := self._path(request.key)).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (KeyError, OSError, RuntimeError, SafetensorError, ValueError):
            fault = "is cut short or cannot be read"
        else:
            checksum = entry.pop(_CHECKSUM, torch.empty(0)).tolist()
            if _is_finite(entry) and checksum == _checksum(request.key, entry).tolist():
                with suppress(OSError):
                    os.utime(path)
                return entry
            fault = "has changed since it was written" if _is_finite(entry) else "is not finite"
        note(f"warning: in the cache, {request.description} {fault}; it is made again")
        return None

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
        """Returns False, and writes nothing, if a value is not finite."""
        entry = {name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()}
        if not _is_finite(entry):
            return False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(".draft", dir=self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(save(entry | {_CHECKSUM: _checksum(key, entry)}))
                Path(draft).replace(self._path(key))
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            cause = f"cannot write to {self._folder} ({error.strerror or error})"
            raise UsageError(cause, Phrase("make room, or change {cache_dir}")) from None
        return True


def _key(*ingredients: object) -> str:
    return hashlib.sha256(repr((_FORMAT, *ingredients)).encode()).hexdigest()


def _is_finite(entry: Tensors) -> bool:
    return all(tensor.isfinite().all() for tensor in entry.values())


def _checksum(key: str, entry: Tensors) -> torch.Tensor:
    digest = hashlib.sha256(key.encode())
    for name, tensor in sorted(entry.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)
