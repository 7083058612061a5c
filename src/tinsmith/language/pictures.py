"""The features of a run's pictures. The frozen tower makes them before the text model loads, and then leaves."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tinsmith.data.dataset import Dataset
from tinsmith.data.entries import read_entry, write_entry
from tinsmith.data.errors import located
from tinsmith.data.rows.cache import cache_folder, remove_unused
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.data.tokens.pictures import PictureTokens
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.models.opening import ModelFiles
from tinsmith.models.sight import FIRST_PICTURE
from tinsmith.models.sight.inputs import Features
from tinsmith.models.sight.tower import Tower
from tinsmith.planning.plan import explain_out_of_memory
from tinsmith.precision import Precision
from tinsmith.processes import launched

_FORMAT = 1  # part of every key


class FeatureCache:
    def __init__(self, pictures: PictureTokens, files: ModelFiles, precision: Precision, folder: Path | None) -> None:
        self._pictures, self._folder = pictures, folder or cache_folder("pictures")
        self._tower = Tower(files, pictures.processor, precision.device, precision.dtype)
        self._identity = self._tower.identity()
        if folder is None:  # the user's own may hold anything
            remove_unused(self._folder)

    def prepare(self, numbers: Iterable[int]) -> None:
        """Checks the entries that there are, and makes the others."""
        if not (lacking := [number for number in numbers if self._cached(number) is None]):
            return
        note(f"encoding {len(lacking):,} picture{'s' * (len(lacking) > 1)} with the vision tower")
        processes = launched()
        # Each process starts with a share of its own, and so finds most of the others' done.
        start = len(lacking) * processes.rank // processes.count
        with explain_out_of_memory(lambda: Phrase("lower {resolution}")), self._tower.loaded():
            order = lacking[start:] + lacking[:start]
            for number in tqdm(order, "pictures", unit="picture", leave=False, disable=not processes.is_main or None):
                if processes.count == 1 or self._cached(number) is None:
                    self._make(number)

    def read(self, number: int) -> Features:
        """An entry that has been damaged or deleted in mid-run is made again, which is better than losing the run."""
        if (features := self._cached(number)) is None:
            self.prepare([number])
        if (features := features or self._cached(number)) is None:
            raise UsageError(f"{self._folder} does not keep what is written to it", Phrase("change {cache_dir}"))
        return features

    def _make(self, number: int) -> None:
        album, digest = self._pictures.album, self._pictures.digests[number]
        try:
            features = self._tower.features(album.image(digest))
        except UsageError as error:
            raise located(album.pictures[digest].origin, error) from None
        write_entry(*self._place(number), features._asdict())

    def _cached(self, number: int) -> Features | None:
        origin = self._pictures.album.pictures[self._pictures.digests[number]].origin
        entry = read_entry(*self._place(number), f"the picture of {origin}")
        return None if entry is None else Features(**entry)

    def _place(self, number: int) -> tuple[Path, str]:
        key = hashlib.sha256(repr((_FORMAT, self._identity, self._pictures.digests[number])).encode()).hexdigest()
        return self._folder / f"{key}.entry", key


def cached_features(
    encoder: Encoder, dataset: Dataset, files: ModelFiles, precision: Precision, folder: Path | None = None
) -> FeatureCache | None:
    """With every picture that a row holds; None if the data has none."""
    if encoder.pictures is None:
        return None
    cache, numbers = FeatureCache(encoder.pictures, files, precision, folder), set[int]()
    for rows in (dataset.train, dataset.held_out):
        for tokens in (rows.example(row).tokens for row in range(len(rows))):
            numbers.update((np.unique(tokens[tokens >= FIRST_PICTURE]) - FIRST_PICTURE).tolist())
    cache.prepare(sorted(number for number in numbers if number < len(encoder.pictures.digests)))  # not a pair's mark
    return cache
