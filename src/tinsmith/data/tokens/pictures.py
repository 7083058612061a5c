"""The tokens of pictures. A row has a picture's number at each of its places, so rows with other pictures differ."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tinsmith.data.errors import RecordError, located
from tinsmith.data.pictures.album import Album
from tinsmith.data.records.types import PICTURE
from tinsmith.errors import Setting, UsageError
from tinsmith.messages import first_line
from tinsmith.models.sight import FIRST_PICTURE

if TYPE_CHECKING:
    from tinsmith.models.opening import ModelFiles
    from tinsmith.models.sight.processor import Footprint

Texts = list[tuple[str, str]]
Encoded = tuple[NDArray[np.int32], list[int]]


class PictureTokens:
    """Of these pictures in the album, which are numbered in this order."""

    def __init__(self, album: Album, digests: Sequence[str], files: "ModelFiles", resolution: int | None) -> None:
        from tinsmith.models.sight.processor import Processor

        self.album, self.digests = album, list(digests)
        self._numbers = {digest: number for number, digest in enumerate(digests)}
        try:
            self.processor = Processor(files, resolution)
        except UsageError as error:
            raise located(album.pictures[digests[0]].origin, error) from None

    def digest(self) -> str:
        return hashlib.sha256(repr((self.processor.identity, self.digests)).encode()).hexdigest()

    def footprint(self, digest: str) -> "Footprint":
        width, height = size = self.album.pictures[digest].size
        try:
            return self.processor.footprint(size)
        except (ValueError, ZeroDivisionError) as error:
            cause = f"the model's processor refuses a picture of {width} x {height} pixels ({first_line(error)})"
            raise RecordError(cause, "crop it, or pad it") from None

    def check(self, text: str) -> None:
        """Raises `RecordError` unless the model takes every picture in it."""
        for digest in PICTURE.findall(text):
            self.footprint(digest)

    def encoded(self, texts: Texts, encode: Callable[[Texts], Encoded]) -> Encoded:
        """What `encode` gives, where each picture has had one token, and then gets all its places."""
        found = [(owner, digest) for owner, (_, text) in enumerate(texts) for digest in PICTURE.findall(text)]
        tokens, counts = encode([(before, PICTURE.sub(self._around_one_slot, text)) for before, text in texts])
        if not found:
            return tokens, counts
        places, repeats, tokens = np.flatnonzero(tokens == self.processor.slot_id), np.ones_like(tokens), tokens.copy()
        for place, (owner, digest) in zip(places, found, strict=True):
            tokens[place], repeats[place] = FIRST_PICTURE + self._numbers[digest], self.footprint(digest).length
            counts[owner] += int(repeats[place]) - 1
        return tokens.repeat(repeats), counts

    def most_pixel_values(self) -> int:
        """That the tower reads for one picture."""
        counts = [0]
        for digest in self.digests:
            with suppress(RecordError):  # its record is skipped
                counts.append(self.footprint(digest).pixel_values)
        return max(counts)

    def notes(self) -> list[str]:
        sizes = (self.album.pictures[digest].size for digest in self.digests)
        scaled, side = sum(self.processor.scaled(size) != size for size in sizes), self.processor.side
        more = f"to the area of {side} x {side} pixels; for finer detail, raise {Setting('resolution')}"
        return [f"scaled {scaled:,} of the pictures down {more}"] * bool(scaled)

    def _around_one_slot(self, mark: re.Match[str]) -> str:
        footprint = self.footprint(mark[1])
        return footprint.before + self.processor.slot + footprint.after
