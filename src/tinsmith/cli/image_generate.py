"""`tinsmith generate` with a diffusion pipeline."""

import argparse
import itertools
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.cli.image_inference import (
    SHARED_OPTIONS,
    add_shared_options,
    explaining_out_of_memory,
    loader_for,
    parse_resolution,
    precision_for,
)
from tinsmith.cli.images import open_quietly, require_text
from tinsmith.cli.model_options import at_least
from tinsmith.cli.run_options import path_argument
from tinsmith.errors import UsageError
from tinsmith.messages import note
from tinsmith.runs.settings import MOST_SAMPLE_STEPS

if TYPE_CHECKING:
    from PIL import Image


OPTIONS = ("out", "count", "steps", "guidance", "negative_prompt", *SHARED_OPTIONS)

_DEFAULT_STEPS = 30
_DEFAULT_FOLDER = Path("images")


def add_options(parser: argparse.ArgumentParser) -> None:
    option = add_shared_options(parser, "N|WxH")
    option("--out", type=path_argument, metavar="PATH", help=f"a folder, or one .png file (default: {_DEFAULT_FOLDER})")
    option("--count", type=at_least(1), metavar="N", help="pictures of each prompt, with seeds in a row (default: 1)")
    option("--steps", type=at_least(1), metavar="N", help=f"denoising steps (default: {_DEFAULT_STEPS})")
    option("--guidance", type=float, metavar="X", help="how closely to follow the prompt (default: the family's)")
    option("--negative-prompt", metavar="TEXT", help="what a picture is steered away from")


def draw(arguments: argparse.Namespace, prompts: Sequence[str], first_seed: int) -> int:
    requests = [(prompt, first_seed + offset) for prompt in prompts for offset in range(arguments.count or 1)]
    steps, size = arguments.steps or _DEFAULT_STEPS, parse_resolution(arguments.resolution)
    require_text(arguments.negative_prompt)
    if steps > MOST_SAMPLE_STEPS:
        raise UsageError(f"--steps must be at most {MOST_SAMPLE_STEPS}, not {steps}")
    if not 0 <= (arguments.guidance or 0) < math.inf:
        raise UsageError(f"--guidance must be a finite number from 0 on, not {arguments.guidance}")
    out = arguments.out or _DEFAULT_FOLDER
    _check_destination(out, len(requests))
    pipeline = open_quietly(arguments.model)

    from tinsmith.diffusion.latents import geometry_of
    from tinsmith.diffusion.sampling import Painter, paint

    size = size or (side := geometry_of(pipeline).resolution, side)
    painter = Painter(pipeline, size, steps, arguments.guidance, arguments.negative_prompt)
    precision = precision_for(arguments)
    with explaining_out_of_memory(), precision.computing():
        pictures = paint(loader_for(pipeline, precision, arguments, arguments.quantize), painter, requests, note)
        for (prompt, seed), picture in zip(requests, pictures, strict=True):
            path = _save(picture, out, {"prompt": prompt, "seed": str(seed)})
            print(
                json.dumps({"prompt": prompt, "seed": seed, "path": str(path)}) if arguments.json else path, flush=True
            )
    return 0


def _is_one_file(out: Path) -> bool:
    return out.suffix.lower() == ".png"


def _check_destination(out: Path, count: int) -> None:
    """Before minutes are spent on drawing."""
    if _is_one_file(out) and (count > 1 or os.path.lexists(out)):
        problem = f"is one file, for {count} pictures" if count > 1 else "exists, and is never overwritten"
        raise UsageError(f"{out} {problem}; give --out a folder")
    existing = next(each for each in (out, *out.parents) if os.path.lexists(each))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"cannot write to {existing}; give --out a folder you can write")


def _save(picture: "Image.Image", out: Path, about: dict[str, str]) -> Path:
    """In a folder, under the first number that is free."""
    from PIL.PngImagePlugin import PngInfo

    info = PngInfo()
    for name, value in about.items():
        info.add_itxt(name, value)
    for path in [out] if _is_one_file(out) else (out / f"{number:04d}.png" for number in itertools.count(1)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                with path.open("xb") as file:
                    picture.save(file, "PNG", pnginfo=info)
                return path
        except OSError as error:
            raise UsageError(f"cannot write {path} ({error.strerror or error}); make room, or change --out") from None
    raise UsageError(f"{out} has appeared meanwhile, and is never overwritten; change --out")
