"""What `generate` and `eval` do with a diffusion pipeline."""

import argparse
import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.cli.data_options import data_options
from tinsmith.cli.images import examples_in, open_quietly, refuse_given, require_text
from tinsmith.cli.model_options import at_least
from tinsmith.cli.run_options import path_argument
from tinsmith.errors import UsageError
from tinsmith.integrations.diffusion.files import Pipeline
from tinsmith.training.notes import note
from tinsmith.training.settings import CHOICES, MOST_SAMPLE_STEPS

if TYPE_CHECKING:
    from PIL import Image

    from tinsmith.integrations.diffusion.components import Loader
    from tinsmith.training.precision import Precision

_SHARED = ("resolution", "vae_dtype", "text_encoder_dtype")
DRAWING_OPTIONS = ("out", "count", "steps", "guidance", "negative_prompt", *_SHARED)
SCORING_OPTIONS = ("caption", "cache_dir", *_SHARED)

_DEFAULT_STEPS = 30
_DEFAULT_FOLDER = Path("images")
_LESS_MEMORY = "lower --resolution, or use --dtype bf16, --quantize nf4 or a smaller model"


def add_drawing_options(parser: argparse.ArgumentParser) -> None:
    option = _add_shared_options(parser, "N|WxH")
    option("--out", type=path_argument, metavar="PATH", help=f"a folder, or one .png file (default: {_DEFAULT_FOLDER})")
    option("--count", type=at_least(1), metavar="N", help="pictures of each prompt, with seeds in a row (default: 1)")
    option("--steps", type=at_least(1), metavar="N", help=f"denoising steps (default: {_DEFAULT_STEPS})")
    option("--guidance", type=float, metavar="X", help="how closely to follow the prompt (default: the family's)")
    option("--negative-prompt", metavar="TEXT", help="what a picture is steered away from")


def add_scoring_options(parser: argparse.ArgumentParser) -> None:
    option = _add_shared_options(parser, "N")
    option("--caption", metavar="TEXT", help="for images that have none")
    option("--cache-dir", type=path_argument, metavar="DIR", help="where latents and text embeddings are kept")


def _add_shared_options(parser: argparse.ArgumentParser, size: str) -> Any:
    option = parser.add_argument_group("diffusion models").add_argument
    option("--resolution", metavar=size, help="in pixels (default: the model's own size)")
    option("--vae-dtype", choices=CHOICES["vae_dtype"], help="auto is as --dtype, but wider where fp16 overflows")
    option("--text-encoder-dtype", choices=CHOICES["text_encoder_dtype"], help="likewise")
    return option


def draw(arguments: argparse.Namespace, prompts: Sequence[str], first_seed: int) -> int:
    requests = [(prompt, first_seed + offset) for prompt in prompts for offset in range(arguments.count or 1)]
    steps, size = arguments.steps or _DEFAULT_STEPS, _size(arguments.resolution)
    require_text(arguments.negative_prompt)
    if steps > MOST_SAMPLE_STEPS:
        raise UsageError(f"--steps must be at most {MOST_SAMPLE_STEPS}, not {steps}")
    if not 0 <= (arguments.guidance or 0) < math.inf:
        raise UsageError(f"--guidance must be a finite number from 0 on, not {arguments.guidance}")
    out = arguments.out or _DEFAULT_FOLDER
    _check_destination(out, len(requests))
    pipeline = open_quietly(arguments.model)

    from tinsmith.generation.images import Painter, paint
    from tinsmith.integrations.diffusion.latents import geometry_of

    size = size or (side := geometry_of(pipeline).resolution, side)
    painter = Painter(pipeline, size, steps, arguments.guidance, arguments.negative_prompt)
    precision = _precision(arguments)
    with _explaining_out_of_memory(), precision.computing():
        pictures = paint(_loader(pipeline, precision, arguments, arguments.quantize), painter, requests, note)
        for (prompt, seed), picture in zip(requests, pictures, strict=True):
            path = _save(picture, out, {"prompt": prompt, "seed": str(seed)})
            print(
                json.dumps({"prompt": prompt, "seed": seed, "path": str(path)}) if arguments.json else path, flush=True
            )
    return 0


def score(arguments: argparse.Namespace, base: str | None, batch_size: int) -> list[dict[str, Any]]:
    """The scores of the model, after those of its base if it has one. `base` is one that the user or a run names."""
    refuse_given(arguments, ("tasks", "seq_len"), "language models")
    if (size := _size(arguments.resolution)) and size[0] != size[1]:
        raise UsageError("here --resolution is one number, and each image keeps its own proportions")
    examples, notes = examples_in(arguments.data, arguments.caption, data_options(arguments))
    pipeline = open_quietly(arguments.model)

    from tinsmith.data.images.dataset import ImageSet, frame_examples
    from tinsmith.evaluation.denoising import denoising_loss
    from tinsmith.integrations.diffusion.latents import geometry_of

    geometry = geometry_of(pipeline)
    side = size[0] if size else geometry.resolution
    geometry.check((side, side))
    images = ImageSet(side, [], frame_examples(examples, side, geometry.multiple))
    models = [*_base(arguments, pipeline, base), (arguments.model, pipeline)]
    # The same for both, so that what differs is what training changed.
    precision = _precision(arguments)
    quantize = arguments.quantize or (pipeline.adapter.quantize if pipeline.adapter else "none")
    for line in (*images.notes, *notes):
        note(line)
    results = []
    for name, each in models:
        note(f"scoring {name} on {precision.device}")
        with _explaining_out_of_memory():
            loader = _loader(each, precision, arguments, quantize)
            loss = denoising_loss(loader, images, precision, batch_size, arguments.cache_dir)
        if loss is None:
            raise UsageError(f"the loss of {name} is not finite; check its weights, or give --dtype bf16 or fp32")
        results.append({"model": name, "loss": loss, "images": len(examples)})
    return results


def _base(arguments: argparse.Namespace, pipeline: Pipeline, named: str | None) -> list[tuple[str, Pipeline]]:
    name = None if arguments.no_base else arguments.base or (pipeline.name if pipeline.adapter else named)
    try:
        return [(name, open_quietly(name))] if name else []
    except UsageError as error:
        if arguments.base:
            raise UsageError(str(error).replace("--model", "--base")) from None
        note(f"the run's base, {name}, cannot be opened; to compare with it, give --base")
        return []


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise UsageError(f"--resolution must be pixels, such as 1024 or 1216x832, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _precision(arguments: argparse.Namespace) -> "Precision":
    import torch

    from tinsmith import devices
    from tinsmith.training.precision import Precision, choose_precision

    device = devices.device(arguments.device)
    if arguments.dtype == "fp16":
        return Precision(device, torch.float16)
    return choose_precision(device, "fp32" if arguments.dtype == "auto" and device.type == "cpu" else arguments.dtype)


def _loader(
    pipeline: Pipeline, precision: "Precision", arguments: argparse.Namespace, quantize: str | None
) -> "Loader":
    from tinsmith.integrations.diffusion.components import Loader

    dtypes = (arguments.vae_dtype or "auto", arguments.text_encoder_dtype or "auto")
    return Loader(pipeline, precision.device, precision.dtype, quantize, *dtypes)


def _explaining_out_of_memory() -> AbstractContextManager[None]:
    from tinsmith.training.memory.fitting import explain_out_of_memory

    return explain_out_of_memory(lambda: _LESS_MEMORY)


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
