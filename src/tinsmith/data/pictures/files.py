"""Image files. They are read as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from tinsmith.data.pictures.colours import in_srgb, is_hdr
from tinsmith.errors import UsageError, missing_extra

with suppress(ImportError):  # which is told when a file needs it
    import pi_heif

    pi_heif.register_heif_opener()

MOST_PIXELS = 80_000_000
# Pillow knows many more, and would run Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")  # from a file's fifth byte
_SIDEWAYS = (5, 6, 7, 8)  # of EXIF's orientations
_NO_PAGE = 0b101  # of TIFF's subfile types: a smaller copy, or a mask
_WHITE_OF_WIDE_GREY = {"I": 65535, "I;16": 65535, "I;16L": 65535, "I;16B": 65535, "I;16N": 65535, "F": 1}


class Header(NamedTuple):
    digest: str  # of the file
    size: tuple[int, int]  # upright
    prompt: str | None  # if `generate` made it


def inspect_image(file: Path | bytes, *, decodes: bool = False, whole: bool = False) -> Header:
    """Unless it `decodes` them, which finds any damage, this reads no pixels where it can.

    Only a file's first page is ever read, so one that is wanted `whole` may have no other.
    """
    with _opened(file) as (digest, image):
        if is_hdr(image.info):
            raise UsageError(f"{_name(file)} holds only an HDR picture", "export it as JPEG")
        if image.format == "TIFF":
            image.load()  # which turns it upright
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        size = (image.height, image.width) if sideways else image.size
        if decodes:
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()
        if whole and (pages := _page_count(image)) > 1:
            cause = f"{_name(file)} has {pages:,} pages, and the model would see only the first"
            raise UsageError(cause, "save each page as a picture of its own")
        return Header(digest, size, prompt_of(image))


def _page_count(image: Image.Image) -> int:
    """Of a scan in TIFF. A thumbnail is no page, nor is a further frame in another format."""
    if image.format != "TIFF":
        return 1
    kinds = (page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image))
    return sum(not kind & _NO_PAGE for kind in kinds)


def read_image(file: Path | bytes, digest: str | None = None, background: str = "white") -> Image.Image:
    """In the mode RGB. With a `digest`, the file must still be the one that was inspected."""
    with _opened(file) as (present, stored):
        if digest not in (None, present):
            raise UsageError(f"{_name(file)} has changed since the command began", "put it back, or start again")
        image = _narrowed(ImageOps.exif_transpose(stored))
        opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colours = in_srgb(image, stored.info)
        return (
            colours if opacity is None else Image.composite(colours, Image.new("RGB", image.size, background), opacity)
        )


def media_type(file: bytes) -> str | None:
    with _opened(file) as (_, image):
        return image.get_format_mimetype()


def prompt_of(image: Image.Image) -> str | None:
    """ComfyUI has a "prompt" too, but no "seed"."""
    return str(image.info["prompt"]) if image.format == "PNG" and {"prompt", "seed"} <= image.info.keys() else None


def _name(file: Path | bytes) -> str:
    return "the embedded picture" if isinstance(file, bytes) else str(file)


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[str, ImageFile.ImageFile]]:
    name = _name(source)
    too_large = UsageError(f"{name} has more than the limit of {MOST_PIXELS:,} pixels", "scale it down")
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {name} ({error.strerror})", "check the file and its permissions") from None
    Image.init()
    with file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large sizes, which are refused here, and of odd metadata
        try:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            image = Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN])
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield digest, image
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            file.seek(4)
            if file.read(7) in _HEIF_BRANDS and "HEIF" not in Image.OPEN:
                raise missing_extra(name, "pi-heif", "pictures") from None
            raise UsageError(f"{name} is no image that can be read", "save it as JPEG or PNG, or remove it") from None
        except (MemoryError, UsageError):
            raise
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise UsageError(f"{name} is damaged or cut short ({error})", "replace it, or remove it") from None


def _narrowed(image: Image.Image) -> Image.Image:
    """To eight bits. Pillow's own conversion of wider greys would clip them, and leave nearly all white."""
    if (white := _WHITE_OF_WIDE_GREY.get(image.mode)) is None:
        return image
    values = np.asarray(image)
    grey = Image.fromarray(np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey
