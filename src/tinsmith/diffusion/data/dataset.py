"""A folder's images, each in its bucket, and split into those to train on and those to score.

Buckets are a few sizes of about one area, so that images lose little to their crops and batches have few shapes.
"""

import functools
import math
import os
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tinsmith.data.pictures.files import read_image
from tinsmith.diffusion.data.folder import Example
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import some_of

Size = tuple[int, int]  # width and height

_STEP = 64
_STEPS_IN_A_SMALL_SIDE = 16
_HELD_OUT_ONE_IN = 20
_FEWEST_TO_HOLD_OUT_FROM = 5
_MOST_HELD_OUT = 16
_NOTABLE_CROP = 0.2


@dataclass(frozen=True)
class Crop:
    """An image is scaled until it covers its bucket, and then cropped about its centre."""

    original: Size
    bucket: Size

    @property
    def scale(self) -> float:
        return max(new / old for new, old in zip(self.bucket, self.original, strict=True))

    @property
    def lost(self) -> float:
        """The share of the image that is cut off."""
        return 1 - math.prod(self.bucket) / (math.prod(self.original) * self.scale**2)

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
        """Its line for a metadata.jsonl in `folder`, with its sizes and whatever else sets it apart."""
        example = self.example
        name, mask = (each and Path(os.path.relpath(each.path, folder)).as_posix() for each in (example, example.mask))
        special = {"repeats": example.repeats > 1 and example.repeats, "class": example.is_class, "mask": mask}
        usual = {"file_name": name, "text": example.caption, "size": example.size, "bucket": self.crop.bucket}
        return usual | {key: value for key, value in special.items() if value}

    def loss_weights(self, size: Size) -> NDArray[np.float32]:
        """[height, width] for latents of this size: the mask's mean brightness over each one's pixels, from 0 to 1."""
        if (mask := self.example.mask) is None:
            return np.ones(size[::-1], np.float32)
        cropped = self.crop.apply(read_image(mask.path, mask.digest, background="black").convert("L"))
        if not cropped.getbbox():
            cause = f"{mask.path} is black wherever its image is trained on"
            raise UsageError(cause, "paint the subject white, or remove the mask")
        return np.asarray(np.asarray(cropped.convert("F").resize(size, Image.Resampling.BOX)) / 255, np.float32)


@dataclass(frozen=True)
class ImageSet:
    resolution: int
    train: list[Row]
    held_out: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [*self.train, *self.held_out]

    @property
    def subject(self) -> list[Row]:
        return [row for row in self.train if not row.example.is_class]

    @functools.cached_property
    def epoch(self) -> list[Row]:
        """Each training row as often as an epoch shows it. With class images, the fewer kind fills up to one half."""
        kinds = [_repeated(self.subject), _repeated([row for row in self.train if row.example.is_class])]
        return [row for rows in kinds for row in islice(cycle(rows), max(map(len, kinds)))]

    @property
    def notes(self) -> list[str]:
        sizes = Counter(row.crop.bucket for row in self.rows).most_common()
        counts = ", ".join(f"{count:,} at {width} x {height}" for (width, height), count in sizes)
        notes = [Phrase("{:,} images: {}", len(self.rows), counts)]
        if self.train and self.held_out:
            first = self.held_out[0].example.path.name + ", ..." * (len(self.held_out) > 1)
            notes.append(Phrase("held out: {:,} ({}); {held_out_images:0} trains on all", len(self.held_out), first))
        if classes := len(self.train) - len(self.subject):
            notes.append(Phrase("class images: {:,}, which fill half of each epoch", classes))
        if repeats := {
            f"{row.example.repeats} for {row.example.path.parent}" for row in self.train if row.example.repeats > 1
        }:
            notes.append(Phrase("repeats: {}; an epoch has {:,} rows", some_of(repeats), len(self.epoch)))
        if masked := sum(row.example.mask is not None for row in self.rows):
            notes.append(Phrase("{:,} of the images have a mask, and count only where it is white", masked))
        if cut := [
            f"{row.example.path.name} ({row.crop.lost:.0%})" for row in self.rows if row.crop.lost > _NOTABLE_CROP
        ]:
            cause = f"{len(cut):,} of the images are longer than 4:1, and lose their ends to the crop"
            notes.append(Phrase("warning: {}: {}; cut them into pieces", cause, some_of(cut)))
        if enlarged := sum(row.crop.scale > 1 for row in self.rows):
            blurred = f"{enlarged:,} of the images are enlarged, which blurs them"
            notes.append(Phrase("{}; a lower {resolution} would not", blurred))
        return list(map(str, notes))


def _repeated(rows: list[Row]) -> list[Row]:
    """In rounds, so that any beginning of the list is a fair share of it."""
    rounds = range(max((row.example.repeats for row in rows), default=0))
    return [row for done in rounds for row in rows if row.example.repeats > done]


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
    """By the files' digests, so that neither names nor the seed matter, and a copy goes where its original does.

    Only the subject's images are scored.
    """
    digests = sorted({row.example.digest for row in rows if not row.example.is_class})
    if held_out_count is None:
        usual = min(max(1, len(digests) // _HELD_OUT_ONE_IN), _MOST_HELD_OUT)
        held_out_count = usual if len(digests) >= _FEWEST_TO_HOLD_OUT_FROM else 0
    if held_out_count >= len(digests):
        asked = Setting("held_out_images", held_out_count)
        raise UsageError(Phrase("{} leaves none of {:,} to train on", asked, len(digests)), "lower it")
    held = set(digests[:held_out_count])
    train = [row for row in rows if row.example.digest not in held]
    return ImageSet(resolution, train, [row for row in rows if row.example.digest in held and not row.example.is_class])
