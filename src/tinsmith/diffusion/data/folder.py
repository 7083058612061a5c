"""Finds a folder's images, each with its caption, its repeats and its mask."""

import os
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tinsmith.data.readers.files import FORMATS, suffix_of
from tinsmith.data.readers.folders import walk
from tinsmith.diffusion.data import captions as captioning
from tinsmith.diffusion.data.layout import READABLE, UNREADABLE, Layout, leave_out, read_layout, without_outputs
from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.messages import some_of

if TYPE_CHECKING:  # which imports Pillow
    from tinsmith.data.pictures.files import Header

_ABOUT = ("readme", "licen")
_LEAST_SIDE = 8  # pixels: what one latent stands for
# A thumbnail is below this size, and so many times smaller than the usual image of its folder.
_THUMBNAIL_SIDE, _THUMBNAIL_RATIO = 256, 8
_SHAPE_TOLERANCE = 0.02


class Mask(NamedTuple):
    path: Path
    digest: str


@dataclass(frozen=True)
class Example:
    path: Path
    caption: str
    digest: str  # of the file
    size: tuple[int, int]  # upright
    repeats: int = 1  # in each epoch
    is_class: bool = False  # it shows the subject's kind, which the model must not forget, and not the subject
    mask: Mask | None = None


@dataclass(frozen=True)
class Reading:
    """The options that say how a folder of images is read, under the names that a run's have."""

    caption: str | None = None
    trigger: str | None = None
    class_data: Path | None = None
    plain_images: bool | None = None
    text_field: str | None = None


def is_image_folder(path: Path) -> bool:
    """Whether a folder has images, and no text but what describes them or a few that are gone."""
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        return False
    files = without_outputs(path, list(walk(path)))
    images = [each for each in files if each.suffix.lower() in READABLE | UNREADABLE]
    if not images:
        return False
    describing = captioning.describing(files, images)
    texts = (each for each in files if suffix_of(each) in FORMATS and not each.name.lower().startswith(_ABOUT))
    others = [each for each in texts if each not in describing and not os.path.isdir(each)]  # noqa: PTH112
    return not others or (len(others) < len(describing) and all(map(captioning.could_be_caption, others)))


def read_examples(folder: Path, reading: Reading) -> tuple[list[Example], list[str]]:
    """List the images in the same order on every system, with notes."""
    if not os.path.isdir(folder):  # noqa: PTH112
        raise UsageError(f"{folder} is not a folder", Phrase("a diffusion model needs {data} to be a folder of images"))
    if reading.trigger is not None and not reading.trigger.strip():
        raise UsageError(Phrase("{trigger} is blank"), "give a word, such as sks")
    files, classes = list(walk(folder)), reading.class_data
    if classes is not None:
        if not os.path.isdir(classes):  # noqa: PTH112
            raise UsageError(f"{classes} is not a folder", Phrase("give {class_data} a folder of images"))
        root, inner = folder.resolve(), classes.resolve()
        if root.is_relative_to(inner):
            raise UsageError(Phrase("{class_data} holds the images of {data}"), "give it a folder of other images")
        files = [each for each in files if not (root / each.relative_to(folder)).is_relative_to(inner)]
    examples, notes = _read(folder, files, reading, of_class=False)
    if all(each.is_class for each in examples):
        remedy = Phrase("add the subject's, or give {data} the folder that holds these")
        raise UsageError(f"{folder} has only class images", remedy)
    if classes is not None:
        more, more_notes = _read(classes, list(walk(classes)), reading, of_class=True)
        examples, notes = examples + more, notes + more_notes
    return examples, notes


def check_pixels(examples: list[Example]) -> None:
    """Find the damage that no header shows. A run finds it as it fills its cache, and then never decodes again."""
    from tinsmith.data.pictures.files import inspect_image

    for each in examples:
        for path in filter(None, (each.path, each.mask and each.mask.path)):
            inspect_image(path, decodes=True)


def _read(folder: Path, files: list[Path], reading: Reading, *, of_class: bool) -> tuple[list[Example], list[str]]:
    try:
        from tinsmith.data.pictures.files import inspect_image
    except ImportError:
        raise missing_extra("a folder of images", "pillow", "diffusion") from None
    plain = bool(reading.plain_images)
    taken = (
        [each for each in files if each.name.lower() != captioning.TABLE] if plain else without_outputs(folder, files)
    )
    taken.sort(key=captioning.plain_path)
    layout = read_layout(folder, taken, plain=plain)
    if of_class:
        layout.places = {image: replace(place, is_class=True) for image, place in layout.places.items()}
    images = [each for each in taken if each.suffix.lower() in READABLE | UNREADABLE]
    own = captioning.read_captions(taken, images, reading.text_field, layout.notes.append)
    headers = {image: inspect_image(image) for image in layout.places}
    if headers and not plain:
        _leave_out_strays(layout, folder, headers, own)
    if not layout.places:
        kinds = "a diffusion model needs JPEG, HEIC, PNG, WebP, TIFF, BMP, GIF or AVIF"
        raise UsageError("; ".join([f"{folder} has no images", *layout.notes]), kinds)
    captions, examples = _captions(layout, folder, headers, own, reading), []
    for image, place in layout.places.items():
        digest, size, _ = headers[image]
        mask = None if place.mask is None else _mask(place.mask, inspect_image(place.mask), size)
        examples.append(Example(image, captions[image], digest, size, place.repeats, place.is_class, mask))
    if others := set(files) - layout.places.keys() - layout.explained - captioning.describing(taken, images):
        names = some_of(each.relative_to(folder).as_posix() for each in others)
        why = "as neither images nor their captions"
        layout.notes.append(f"left out {len(others):,} of the folder's files, {why}: {names}")
    return examples, layout.notes


def _leave_out_strays(layout: Layout, folder: Path, headers: dict[Path, "Header"], own: dict[Path, str]) -> None:
    """What no one meant to teach: icons and thumbnails, and the model's own pictures among the subject's."""
    least = min(_THUMBNAIL_SIDE, statistics.median(max(each.size) for each in headers.values()) / _THUMBNAIL_RATIO)
    tiny = [image for image, each in headers.items() if min(each.size) < _LEAST_SIDE or max(each.size) < least]
    leave_out(layout, folder, tiny, "as too small to learn from")
    subject = [image for image, place in layout.places.items() if not place.is_class]
    generated = [image for image in subject if headers[image].prompt is not None and image not in own]
    if len(generated) < len(subject):
        leave_out(layout, folder, generated, "as Tinsmith generated them and they have no caption")


def _captions(
    layout: Layout, folder: Path, headers: dict[Path, "Header"], own: dict[Path, str], reading: Reading
) -> dict[Path, str]:
    """Each image's first caption that is not blank. A class image never gets the subject's, nor the trigger."""
    shared, trigger = reading.caption, (reading.trigger or "").strip()
    of_class = captioning.without_trigger(shared, trigger) if shared and trigger else None
    captions: dict[Path, str] = {}
    for image, place in layout.places.items():
        if place.is_class:
            caption = own.get(image) or headers[image].prompt or place.caption or of_class or ""
            captions[image] = captioning.without_trigger(caption, captioning.PLACEHOLDER)
        else:
            caption = own.get(image) or shared or place.caption or ""
            if captioning.PLACEHOLDER in caption and not trigger and not reading.plain_images:
                raise UsageError(f"the caption of {image} has {captioning.PLACEHOLDER}", Phrase("give {trigger}"))
            captions[image] = captioning.with_trigger(caption, trigger) if trigger else caption
    if shared != "" and (bare := [image for image, caption in captions.items() if not caption]):
        names = some_of(image.relative_to(folder).as_posix() for image in bare)
        for_all = Phrase("give one {caption} for all")
        if all(layout.places[image].is_class for image in bare):
            for_all = Phrase("put these class images in a folder named for their kind, such as 1_dog")
        remedy = Phrase("put each in a .txt file of the same name or in metadata.jsonl or .csv, or {}", for_all)
        raise UsageError(f"{len(bare):,} of the images in {folder} have no caption ({names})", remedy)
    has_own = [image in own for image, place in layout.places.items() if not place.is_class]
    if shared is not None and any(has_own):
        note = Phrase("{caption} is for {:,} of the images; the others have their own", has_own.count(False))
        layout.notes.append(str(note))
    elif not shared and trigger and (alone := [image.name for image, text in captions.items() if text == trigger]):
        layout.notes.append(f"{len(alone):,} of the images have no caption but the trigger: {some_of(alone)}")
    return captions


def _mask(path: Path, header: "Header", size: tuple[int, int]) -> Mask:
    (width, height), (across, down) = header.size, size
    if abs(width * down / (height * across) - 1) > _SHAPE_TOLERANCE:
        cause = f"{path} is {width} x {height}, but its image is {across} x {down} when upright"
        raise UsageError(cause, "give the mask its image's proportions")
    return Mask(path, header.digest)
