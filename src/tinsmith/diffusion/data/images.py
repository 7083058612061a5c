"""Image files. They are read as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from tinsmith.data.readers.folders import walk
from tinsmith.diffusion.data.colours import in_srgb, is_hdr
from tinsmith.diffusion.data.layout import HEIC
from tinsmith.errors import Phrase, UsageError, missing_extra

with suppress(ImportError):  # which is told when a file needs it
    import pi_heif

    pi_heif.register_heif_opener()

MOST_PIXELS = 80_000_000
# Pillow knows many more, and would run Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
_SIDEWAYS = (5, 6, 7, 8)  # of EXIF's orientations
_WHITE_OF_WIDE_GREY = {"I": 65535, "I;16": 65535, "I;16L": 65535, "I;16B": 65535, "I;16N": 65535, "F": 1}


class Header(NamedTuple):
    digest: str  # of the file
    size: tuple[int, int]  # upright
    prompt: str | None  # if `generate` made it


def inspect_image(path: Path) -> Header:
    """Where it can, this reads no pixels."""
    with _opened(path) as (digest, image):
        if is_hdr(image.info):
            raise UsageError(f"{path} holds only an HDR picture", "export it as JPEG")
        if image.format == "TIFF":
            image.load()  # which turns it upright
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return Header(digest, (image.height, image.width) if sideways else image.size, _prompt_of(image))


def read_image(path: Path, digest: str | None = None, background: str = "white") -> Image.Image:
    """In the mode RGB. With a `digest`, the file must still be the one that was inspected."""
    with _opened(path) as (present, stored):
        if digest not in (None, present):
            raise UsageError(f"{path} has changed since the command began", "put it back, or start again")
        image = _narrowed(ImageOps.exif_transpose(stored))
        opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colours = in_srgb(image, stored.info)
        return (
            colours if opacity is None else Image.composite(colours, Image.new("RGB", image.size, background), opacity)
        )


def free_folder(usual: Path) -> Path:
    """The first of NAME, NAME-2 and so on that holds nothing but generated images, and so is no set to train on."""
    folders = (usual.with_name(f"{usual.name}-{number}") if number > 1 else usual for number in itertools.count(1))
    return next(each for each in folders if not os.path.lexists(each) or _is_all_generated(each))


def check_destination(out: Path, count: int) -> None:
    """Refuse an `out` that `save_image` could not put so many images in, before minutes are spent on sampling them."""
    if out.suffix.lower() == ".png" and (count > 1 or os.path.lexists(out)):
        problem = f"is one file, for {count} images" if count > 1 else "exists, and is never overwritten"
        raise UsageError(f"{out} {problem}", Phrase("give {out} a folder"))
    existing = next(each for each in (out, *out.parents) if os.path.lexists(each))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"cannot write to {existing}", Phrase("give {out} a folder you can write"))


def save_image(image: Image.Image, out: Path, **metadata: object) -> Path:
    """Write a new PNG file and return its path: `out` if that ends in .png, or else the first free number in it."""
    info = PngImagePlugin.PngInfo()
    for name, value in metadata.items():
        info.add_itxt(name, str(value))
    for path in [out] if out.suffix.lower() == ".png" else (out / f"{number:04d}.png" for number in itertools.count(1)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                with path.open("xb") as file:
                    image.save(file, "PNG", pnginfo=info)
                return path
        except OSError as error:
            remedy = Phrase("make room, or change {out}")
            raise UsageError(f"cannot write {path} ({error.strerror or error})", remedy) from None
    raise UsageError(f"{out} has appeared meanwhile, and is never overwritten", Phrase("change {out}"))


def _prompt_of(image: Image.Image) -> str | None:
    """ComfyUI has a "prompt" too, but no "seed"."""
    return str(image.info["prompt"]) if image.format == "PNG" and {"prompt", "seed"} <= image.info.keys() else None


def _is_all_generated(folder: Path) -> bool:
    try:
        for path in walk(folder):
            with Image.open(path, formats=["PNG"]) as image:
                if _prompt_of(image) is None:
                    return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[tuple[str, Image.Image]]:
    too_large = UsageError(f"{path} has more than the limit of {MOST_PIXELS:,} pixels", "scale it down")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror})", "check the file and its permissions") from None
    Image.init()
    with file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large sizes, which are refused here, and of odd metadata
        try:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield digest, image
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            if path.suffix.lower() in HEIC and "HEIF" not in Image.OPEN:
                raise missing_extra(str(path), "pi-heif", "diffusion") from None
            raise UsageError(f"{path} is no image that can be read", "save it as JPEG or PNG, or remove it") from None
        except (MemoryError, UsageError):
            raise
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise UsageError(f"{path} is damaged or cut short ({error})", "replace it, or remove it") from None


def _narrowed(image: Image.Image) -> Image.Image:
    """To eight bits. Pillow's own conversion of wider greys would clip them, and leave nearly all white."""
    if (white := _WHITE_OF_WIDE_GREY.get(image.mode)) is None:
        return image
    values = np.asarray(image)
    grey = Image.fromarray(np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey
