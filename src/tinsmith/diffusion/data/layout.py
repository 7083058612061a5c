"""What the names in a folder say of its images, by the conventions of kohya's sd-scripts and of OneTrainer."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.data.readers.folders import left_out
from tinsmith.diffusion.data.captions import plain_path
from tinsmith.errors import UsageError
from tinsmith.messages import some_of

HEIC = (".heic", ".heif", ".hif")
READABLE = frozenset((".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", *HEIC))
# Left out in silence, these could be half of a camera's photos.
UNREADABLE = frozenset((".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd"))
# As in "20_sks dog", but not in "2023_holiday", "01_beach", "12_25" or a camera's "100_FUJI".
_REPEATED = re.compile(r"(?![0-9]{3}_[0-9A-Z]{4}$)(0|[1-9][0-9]{0,2})_(.*[^\W\d_].*)")
_OF_CLASS = re.compile(r"reg(ulari[sz]ation)?([ _-]?(images|img|data))?", re.IGNORECASE)
_MASK = "-masklabel"
_NO_PHOTOS = (_MASK, "-condlabel")
_OUTPUTS = ("model", "log")  # kohya's, beside img/


@dataclass(frozen=True)
class Place:
    """What its name and its folders say of one image."""

    repeats: int = 1
    caption: str | None = None
    is_class: bool = False
    mask: Path | None = None


@dataclass
class Layout:
    places: dict[Path, Place]
    notes: list[str] = field(default_factory=list)
    explained: set[Path] = field(default_factory=set)  # files that are masks, or that the notes name


def without_outputs(folder: Path, files: list[Path]) -> list[Path]:
    """A project of kohya's keeps its samples and logs beside its images."""
    parts = {each: each.relative_to(folder).parts for each in files}
    is_project = any(own[0] == "img" and own[2:] and _REPEATED.fullmatch(own[1]) for own in parts.values())
    return [each for each in files if not (is_project and parts[each][0] in _OUTPUTS)]


def read_layout(folder: Path, files: list[Path], *, plain: bool) -> Layout:
    """Say which of the files are photos, in their order. With `plain`, all that can be read are, and are alike."""
    images = [each for each in files if each.suffix.lower() in READABLE]
    stems = {_stem(each) for each in images}
    if lone := [each.name for each in files if each.suffix.lower() in UNREADABLE and _stem(each) not in stems]:
        raise UsageError(f"{folder} has images that cannot be read ({some_of(lone)})", "export them as JPEG or PNG")
    if plain:
        return Layout(dict.fromkeys(images, Place()))
    masks = {_stem(each).removesuffix(_MASK): each for each in images if _stem(each).endswith(_MASK)}
    photos = [each for each in images if not _stem(each).endswith(_NO_PHOTOS)]
    own_name = folder.resolve().name
    places = {each: _place(own_name, each.relative_to(folder), masks.get(_stem(each))) for each in photos}
    layout = Layout(places, explained={each.mask for each in places.values() if each.mask})
    converted = {_stem(each) for each in photos if each.suffix.lower() not in HEIC}
    originals = [each for each in photos if each.suffix.lower() in HEIC and _stem(each) in converted]
    leave_out(layout, folder, originals, "as a copy in another format stands beside them")
    leave_out(layout, folder, [each for each in places if not places[each].repeats], "as their folder has 0 repeats")
    return layout


def leave_out(layout: Layout, folder: Path, images: list[Path], why: str) -> None:
    layout.notes += left_out(folder, images, why)
    layout.explained.update(images)
    for each in images:
        del layout.places[each]


def _stem(path: Path) -> str:
    return plain_path(path.with_suffix("")).lower()


def _place(root: str, relative: Path, mask: Path | None) -> Place:
    """The innermost folder with a number decides."""
    folders = relative.parent.parts
    named = next(filter(None, map(_REPEATED.fullmatch, reversed((root, *folders)))), None)
    is_class = any(map(_OF_CLASS.fullmatch, folders))
    return Place(int(named[1]), named[2].strip(), is_class, mask) if named else Place(is_class=is_class, mask=mask)
