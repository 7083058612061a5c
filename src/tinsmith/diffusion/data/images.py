"""Image files. They are read as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import hashlib
import io
import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from tinsmith.errors import Phrase, UsageError

MOST_PIXELS = 80_000_000
# Pillow knows many more, and would run Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_SIDEWAYS = (5, 6, 7, 8)  # of EXIF's orientations
_WHITE_OF_WIDE_GREY = {"I": 65535, "I;16": 65535, "I;16L": 65535, "I;16B": 65535, "I;16N": 65535, "F": 1}


def inspect_image(path: Path) -> tuple[str, tuple[int, int]]:
    """A digest of the file, and the upright width and height. Where it can, this reads no pixels."""
    with _opened(path) as (digest, image):
        if image.format == "TIFF":
            image.load()  # which turns it upright
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return digest, (image.height, image.width) if sideways else image.size


def read_image(path: Path, digest: str | None = None) -> Image.Image:
    """In the mode RGB. With a `digest`, the file must still be the one that was inspected."""
    with _opened(path) as (present, stored):
        if digest not in (None, present):
            raise UsageError(f"{path} has changed since the command began", "put it back, or start again")
        image = _narrowed(ImageOps.exif_transpose(stored))
        opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colours = _in_srgb(image, stored.info.get("icc_profile"))
        return colours if opacity is None else Image.composite(colours, Image.new("RGB", image.size, "white"), opacity)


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


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    opaque = image.convert("CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers too ignore a profile that is damaged or does not fit
            source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            opaque = ImageCms.profileToProfile(opaque, source, target, outputMode="RGB") or opaque
    return opaque.convert("RGB")
