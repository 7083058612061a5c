"""Aspect-ratio buckets: a few sizes of about one area, so that pictures lose little and batches have few shapes."""

import functools
import math
from dataclasses import dataclass

from PIL import Image, ImageOps

Size = tuple[int, int]  # width and height

_STEP = 64
_STEPS_IN_A_SMALL_SIDE = 16


@dataclass(frozen=True)
class Framing:
    """A picture is scaled until it covers its bucket, and then cropped about its centre."""

    original: Size
    bucket: Size

    @property
    def scale(self) -> float:
        return max(new / old for new, old in zip(self.bucket, self.original, strict=True))

    @property
    def frame(self) -> tuple[int, ...]:
        """What SDXL is told: the original's height and width, the crop's top and left, and its height and width."""
        left, top = (round((old * self.scale - new) / 2) for new, old in zip(self.bucket, self.original, strict=True))
        return (*self.original[::-1], top, left, *self.bucket[::-1])

    def apply(self, picture: Image.Image) -> Image.Image:
        return ImageOps.fit(picture, self.bucket, Image.Resampling.LANCZOS)


def framing_of(size: Size, resolution: int, multiple: int) -> Framing:
    ratio = math.log(size[0] / size[1])
    return Framing(size, min(buckets(resolution, multiple), key=lambda each: abs(math.log(each[0] / each[1]) - ratio)))


@functools.cache
def buckets(resolution: int, multiple: int) -> tuple[Size, ...]:
    """From a square to 4:1 each way. None has more pixels than the square, and each side is a `multiple`."""
    step = multiple * max(1, min(_STEP, resolution // _STEPS_IN_A_SMALL_SIDE) // multiple)
    sizes: list[Size] = []
    for short in range(resolution, (resolution - 1) // 2, -step):
        long = resolution + (resolution**2 // short - resolution) // step * step
        sizes += [(long, short), (short, long)]
    return tuple(dict.fromkeys(sizes))
