"""Where generated images are written."""

import itertools
import os
from pathlib import Path

from PIL import Image, PngImagePlugin

from tinsmith.data.pictures.files import prompt_of
from tinsmith.data.readers.folders import walk
from tinsmith.errors import Phrase, UsageError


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


def _is_all_generated(folder: Path) -> bool:
    try:
        for path in walk(folder):
            with Image.open(path, formats=["PNG"]) as image:
                if prompt_of(image) is None:
                    return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True
