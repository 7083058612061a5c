"""A folder's images, each in its bucket, and split into those to train on and those to score."""

from collections import Counter
from dataclasses import dataclass

from tinsmith.diffusion.data.buckets import Framing, framing_of
from tinsmith.diffusion.data.folder import Example
from tinsmith.errors import UsageError

_HELD_OUT_ONE_IN = 20
_FEWEST_TO_HOLD_OUT_FROM = 5
_MOST_HELD_OUT = 16


@dataclass(frozen=True)
class Row:
    example: Example
    framing: Framing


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
        sizes = Counter(row.framing.bucket for row in self.rows).most_common()
        notes = [f"{len(self.rows):,} images: " + ", ".join(f"{count:,} at {w} x {h}" for (w, h), count in sizes)]
        if self.train and self.held_out:
            first = self.held_out[0].example.path.name + ", ..." * (len(self.held_out) > 1)
            notes.append(f"held out: {len(self.held_out):,} ({first}); --held-out-images 0 trains on all")
        if enlarged := sum(row.framing.scale > 1 for row in self.rows):
            notes.append(f"{enlarged:,} of the images are enlarged, which blurs them; a lower --resolution would not")
        return notes


def frame_examples(examples: list[Example], resolution: int, multiple: int) -> list[Row]:
    return [Row(example, framing_of(example.size, resolution, multiple)) for example in examples]


def split(rows: list[Row], resolution: int, held_out_count: int | None) -> ImageSet:
    """By the files' digests, so that neither names nor the seed matter, and a copy goes where its original does."""
    digests = sorted({row.example.digest for row in rows})
    if held_out_count is None:
        usual = min(max(1, len(digests) // _HELD_OUT_ONE_IN), _MOST_HELD_OUT)
        held_out_count = usual if len(digests) >= _FEWEST_TO_HOLD_OUT_FROM else 0
    if held_out_count >= len(digests):
        raise UsageError(f"--held-out-images {held_out_count} leaves none of {len(digests):,} to train on; lower it")
    held = set(digests[:held_out_count])
    train = [row for row in rows if row.example.digest not in held]
    return ImageSet(resolution, train, [row for row in rows if row.example.digest in held])
