"""Finds a folder's images and their captions."""

import os
import unicodedata
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path

from tinsmith.data.readers.files import FORMATS, suffix_of
from tinsmith.data.readers.folders import walk
from tinsmith.data.readers.small_files import read_text, read_values
from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.messages import some_of

_SUFFIXES = frozenset((".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"))
# Left out in silence, these would be half of a phone's photos.
_UNREADABLE = frozenset((".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd"))
_ABOUT = ("readme", "licen")
_METADATA = "metadata.jsonl"
_CAPTION_SUFFIXES = (".txt", ".caption")
_CAPTION_FIELDS = ("text", "caption", "prompt")


@dataclass(frozen=True)
class Example:
    path: Path
    caption: str
    digest: str  # of the file
    size: tuple[int, int]  # upright


def is_image_folder(path: Path) -> bool:
    """Whether a folder has images, and no text but what describes them or a few that are gone."""
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        return False
    files = list(walk(path))
    images = [each for each in files if each.suffix.lower() in _SUFFIXES | _UNREADABLE]
    if not images:
        return False
    describing = _describing(files, images)
    texts = (each for each in files if suffix_of(each) in FORMATS and not each.name.lower().startswith(_ABOUT))
    others = [each for each in texts if each not in describing and not os.path.isdir(each)]  # noqa: PTH112
    return not others or (len(others) < len(describing) and all(map(_could_be_caption, others)))


def read_examples(folder: Path, caption: str | None, field: str | None = None) -> tuple[list[Example], list[str]]:
    """List the images in the same order on every system, with notes. `caption` is for those that have none."""
    if not os.path.isdir(folder):  # noqa: PTH112
        raise UsageError(f"{folder} is not a folder", Phrase("a diffusion model needs {data} to be a folder of images"))
    files = sorted(walk(folder), key=_plain)
    if unreadable := [each.name for each in files if each.suffix.lower() in _UNREADABLE]:
        cause = f"{folder} has images that cannot be read ({some_of(unreadable)})"
        raise UsageError(cause, "export them as JPEG or PNG")
    images = [each for each in files if each.suffix.lower() in _SUFFIXES]
    if not images:
        raise UsageError(f"{folder} has no images", "a diffusion model needs JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF")
    captions = _captions(files, images, field)
    bare = [image.relative_to(folder).as_posix() for image in images if image not in captions]
    if bare and caption is None:
        remedy = Phrase("put each in a .txt file of the same name or in {}, or give one {caption} for all", _METADATA)
        raise UsageError(f"{len(bare):,} of the images in {folder} have no caption ({some_of(bare)})", remedy)
    notes = []
    if caption is not None and len(bare) < len(images):
        notes.append(str(Phrase("{caption} is for {:,} of the images; the others have their own", len(bare))))
    if others := set(files) - set(images) - _describing(files, images):
        names = some_of(each.relative_to(folder).as_posix() for each in others)
        notes.append(f"left out {len(others):,} of the folder's files, as neither images nor their captions: {names}")
    try:
        from tinsmith.diffusion.data.images import inspect_image
    except ImportError:
        raise missing_extra("a folder of images", "pillow", "diffusion") from None
    return [Example(image, captions.get(image, caption or ""), *inspect_image(image)) for image in images], notes


def _plain(path: Path) -> str:
    """macOS may store an accent as a character of its own."""
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _could_be_caption(path: Path) -> bool:
    return path.suffix.lower() in _CAPTION_SUFFIXES


def _caption_files(files: list[Path], images: list[Path]) -> dict[Path, list[Path]]:
    """Of dog.jpg they are dog.jpg.txt and then dog.txt."""
    texts = {(_plain(each.with_suffix("")), each.suffix.lower()): each for each in filter(_could_be_caption, files)}
    keys = {image: product((_plain(image), _plain(image.with_suffix(""))), _CAPTION_SUFFIXES) for image in images}
    return {image: [texts[key] for key in own if key in texts] for image, own in keys.items()}


def _describing(files: list[Path], images: list[Path]) -> set[Path]:
    return {*chain(*_caption_files(files, images).values()), *_metadata_files(files)}


def _metadata_files(files: list[Path]) -> list[Path]:
    return [each for each in files if each.name.lower() == _METADATA]


def _captions(files: list[Path], images: list[Path], field: str | None) -> dict[Path, str]:
    """A blank caption counts as none."""
    captions = {
        image: next(filter(None, (read_text(file).strip() for file in own)), "")
        for image, own in _caption_files(files, images).items()
    }
    by_name, listed = {_plain(image): image for image in images}, set[Path]()
    for metadata in _metadata_files(files):
        for line, record in read_values(metadata):
            try:
                image, text = _entry(record, metadata.parent, by_name, (field,) if field else _CAPTION_FIELDS)
                if image in listed:
                    raise UsageError(f"{image.name} is listed again", "keep one of its lines")
            except UsageError as error:
                raise UsageError(Phrase("{}, line {}: {}", metadata, line, error.cause), error.remedy) from None
            listed.add(image)
            captions[image] = text or captions[image]
    return {image: text for image, text in captions.items() if text}


def _entry(record: object, folder: Path, images: dict[str, Path], fields: tuple[str, ...]) -> tuple[Path, str]:
    values = {name.lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
    name, field = values.get("file_name"), next((each for each in fields if each.lower() in values), None)
    if not isinstance(name, str):
        raise UsageError('there is no "file_name"', 'write lines such as {"file_name": "1.jpg", "text": "a dog"}')
    if (image := images.get(_plain(folder / name.replace("\\", "/")))) is None:
        raise UsageError(f"the folder has no image {name}", "correct the name, or remove the line")
    if field is None:
        raise UsageError(f"there is no {' or '.join(fields)}", Phrase("name the caption's field with {text_field}"))
    if not isinstance(text := values[field.lower()], str | None):
        raise UsageError(f"its {field} is not text", "give each image one caption, in quotes")
    return image, (text or "").strip()
