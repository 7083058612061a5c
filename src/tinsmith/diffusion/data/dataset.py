"""A folder's images, each in its bucket, and split into those to train on and those to score.

Buckets are a few sizes of about one area, so that images lose little to their crops and batches have few shapes.
"""

import functools
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from tinsmith.diffusion.data.folder import Example
from tinsmith.errors import Phrase, Setting, UsageError

Size = tuple[int, int]  # width and height

_STEP = 64
_STEPS_IN_A_SMALL_SIDE = 16
_HELD_OUT_ONE_IN = 20
_FEWEST_TO_HOLD_OUT_FROM = 5
_MOST_HELD_OUT = 16


@dataclass(frozen=True)
class Crop:
    """An image is scaled until it covers its bucket, and then cropped about its centre."""

    original: Size
    bucket: Size

    @property
    def scale(self) -> float:
        return max(new / old for new, old in zip(self.bucket, self.original, strict=True))

    @property
    def conditioning(self) -> tuple[int, ...]:
        """The original's height and width, the crop's top and left, and its height and width."""
        left, top = (round((old * self.scale - new) / 2) for new, old in zip(self.bucket, self.original, strict=True))
        return (*self.original[::-1], top, left, *self.bucket[::-1])

    def apply(self, image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, self.bucket, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Row:
    example: Example
    crop: Crop

    def record(self, folder: Path) -> dict[str, object]:
        """Its line for a metadata.jsonl in `folder`, with its sizes."""
        name = Path(os.path.relpath(self.example.path, folder)).as_posix()
        return {"file_name": name, "text": self.example.caption, "size": self.example.size, "bucket": self.crop.bucket}


@dataclass(frozen=True)
class ImageSet:
    resolution: int
    train: list[Row]
    held_out: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [*self.train, *self.held_out]

    @property
    def notes(self) -> list[str]:
        sizes = Counter(row.crop.bucket for row in self.rows).most_common()
        counts = ", ".join(f"{count:,} at {width} x {height}" for (width, height), count in sizes)
        notes = [Phrase("{:,} images: {}", len(self.rows), counts)]
        if self.train and self.held_out:
            first = self.held_out[0].example.path.name + ", ..." * (len(self.held_out) > 1)
            notes.append(Phrase("held out: {:,} ({}); {held_out_images:0} trains on all", len(self.held_out), first))
        if enlarged := sum(row.crop.scale > 1 for row in self.rows):
            blurred = f"{enlarged:,} of the images are enlarged, which blurs them"
            notes.append(Phrase("{}; a lower {resolution} would not", blurred))
        return list(map(str, notes))


def crop_of(size: Size, resolution: int, multiple: int) -> Crop:
    ratio = math.log(size[0] / size[1])
    return Crop(size, min(buckets(resolution, multiple), key=lambda each: abs(math.log(each[0] / each[1]) - ratio)))


@functools.cache
def buckets(resolution: int, multiple: int) -> tuple[Size, ...]:
    """From a square to 4:1 each way. None has more pixels than the square, and each side is a `multiple`."""
    step = multiple * max(1, min(_STEP, resolution // _STEPS_IN_A_SMALL_SIDE) // multiple)
    sizes: list[Size] = []
    for short in range(resolution, (resolution - 1) // 2, -step):
        long = resolution + (resolution**2 // short - resolution) // step * step
        sizes += [(long, short), (short, long)]
    return tuple(dict.fromkeys(sizes))


def crop_examples(examples: list[Example], resolution: int, multiple: int) -> list[Row]:
    """Give each image the bucket that is nearest to its proportions."""
    return [Row(example, crop_of(example.size, resolution, multiple)) for example in examples]


def split(rows: list[Row], resolution: int, held_out_count: int | None) -> ImageSet:
    """By the files' digests, so that neither names nor the seed matter, and a copy goes where its original does."""
    digests = sorted({row.example.digest for row in rows})
    if held_out_count is None:
        usual = min(max(1, len(digests) // _HELD_OUT_ONE_IN), _MOST_HELD_OUT)
        held_out_count = usual if len(digests) >= _FEWEST_TO_HOLD_OUT_FROM else 0
    if held_out_count >= len(digests):
        asked = Setting("held_out_images", held_out_count)
        raise UsageError(Phrase("{} leaves none of {:,} to train on", asked, len(digests)), "lower it")
    held = set(digests[:held_out_count])
    train = [row for row in rows if row.example.digest not in held]
    return ImageSet(resolution, train, [row for row in rows if row.example.digest in held])
