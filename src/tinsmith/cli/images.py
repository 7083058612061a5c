"""What the commands do for a folder of images or a diffusion pipeline."""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.checkpoint_models import as_model
from tinsmith.cli.model_options import precision_for
from tinsmith.cli.options import at_least, path_argument
from tinsmith.cli.parsing import require_utf8
from tinsmith.data.options import DataOptions
from tinsmith.diffusion.data.captions import PLACEHOLDER
from tinsmith.diffusion.data.folder import Example, Reading, check_pixels, is_image_folder, read_examples
from tinsmith.diffusion.pipeline import open_pipeline, require_libraries, why_no_pipeline
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.runs.settings import CHOICES, IMAGE_OPTIONS, MOST_SAMPLE_STEPS, OPTIONS, Settings

if TYPE_CHECKING:
    from tinsmith.diffusion.components import Loader
    from tinsmith.diffusion.families.base import Pipeline

_SHARED_OPTIONS = ("resolution", "vae_dtype", "text_encoder_dtype")
GENERATE_OPTIONS = ("out", "count", "steps", "guidance", "negative_prompt", *_SHARED_OPTIONS)
READING_OPTIONS = ("caption", "trigger", "plain_images", "class_data")
EVAL_OPTIONS = (*READING_OPTIONS, "cache_dir", *_SHARED_OPTIONS)

_OF_PICTURES = ("resolution", "cache_dir")  # which a language model takes too, if it is shown any
_DEFAULT_STEPS = 30
_DEFAULT_FOLDER = Path("images")
# Without a model to say otherwise, `data` shows the buckets that most current models have.
_USUAL_RESOLUTION = 1024
_USUAL_MULTIPLE = 16


def add_options(parser: argparse.ArgumentParser, command: str) -> None:
    """Those of `generate` or of `eval`."""
    option = parser.add_argument_group("diffusion models").add_argument
    size = "N" if command == "eval" else "N|WxH"
    option("--resolution", metavar=size, help="in pixels (default: the model's own size)")
    option("--vae-dtype", choices=CHOICES["vae_dtype"], help="auto is as --dtype, but wider where fp16 overflows")
    option("--text-encoder-dtype", choices=CHOICES["text_encoder_dtype"], help="likewise")
    if command == "eval":
        add_reading_options(option)
        option("--cache-dir", type=path_argument, metavar="DIR", help="where latents and text embeddings are kept")
        return
    option("--out", type=path_argument, metavar="PATH", help=f"a folder, or one .png file (default: {_DEFAULT_FOLDER})")
    option("--count", type=at_least(1), metavar="N", help="images of each prompt, with seeds in a row (default: 1)")
    option("--steps", type=at_least(1), metavar="N", help=f"denoising steps (default: {_DEFAULT_STEPS})")
    option("--guidance", type=float, metavar="X", help="how closely to follow the prompt (default: the family's)")
    option("--negative-prompt", metavar="TEXT", help="what an image is steered away from")


def add_reading_options(option: Callable[..., object]) -> None:
    """Those of a run's options that say what a folder holds, for `data` and `eval`."""
    option("--caption", metavar="TEXT", help=str(OPTIONS["caption"].help))
    option("--trigger", metavar="WORD", help=str(OPTIONS["trigger"].help))
    option("--class-data", type=path_argument, metavar="PATH", help=str(OPTIONS["class_data"].help))
    option("--plain-images", action="store_const", const=True, help=str(OPTIONS["plain_images"].help))


def describe(folder: Path, options: DataOptions, arguments: argparse.Namespace) -> tuple[list[str], Iterator[str]]:
    """For `data`: notes on what would be trained on, and a line of JSON for each image."""
    refuse_text_options(arguments, ("seq_len", "show", "eval_data", "held_out"))
    if arguments.resolution is not None and arguments.resolution < 1:
        raise UsageError(f"--resolution must be at least 1, not {arguments.resolution}")
    examples, notes = examples_in(folder, arguments, options)
    check_pixels(examples)

    from tinsmith.diffusion.data.dataset import crop_examples, split

    resolution, multiple = arguments.resolution or _USUAL_RESOLUTION, _USUAL_MULTIPLE
    if arguments.model is not None:
        pipeline = open_quietly(arguments.model)

        from tinsmith.diffusion.text import Tokenizers

        geometry, tokenizers = pipeline.geometry(), Tokenizers(pipeline.encoders, one_window=arguments.plain_images)
        resolution, multiple = geometry.checked(arguments.resolution)[0], geometry.multiple
        notes += tokenizers.describe_cuts((each.caption for each in examples), "captions")
    rows = crop_examples(examples, resolution, multiple)
    return [*split(rows, resolution, None).notes, *notes], (json.dumps(row.record(folder)) + "\n" for row in rows)


def generate(arguments: argparse.Namespace, prompts: Sequence[str], first_seed: int) -> int:
    """For `generate`: write the images, and print their paths."""
    requests = [(prompt, first_seed + offset) for prompt in prompts for offset in range(arguments.count or 1)]
    steps, size = arguments.steps or _DEFAULT_STEPS, size_of(arguments.resolution)
    require_utf8("a caption or a prompt", arguments.negative_prompt)
    if steps > MOST_SAMPLE_STEPS:
        raise UsageError(f"--steps must be at most {MOST_SAMPLE_STEPS}, not {steps}")
    if not 0 <= (arguments.guidance or 0) < math.inf:
        raise UsageError(f"--guidance must be a finite number from 0 on, not {arguments.guidance}")
    pipeline = open_quietly(arguments.model)
    if pipeline.trigger:
        requests = [(prompt.replace(PLACEHOLDER, pipeline.trigger.strip()), seed) for prompt, seed in requests]

    from tinsmith.diffusion.data.images import check_destination, free_folder, save_image
    from tinsmith.diffusion.sampling import Sampler, sample_images

    out = arguments.out or free_folder(_DEFAULT_FOLDER)
    check_destination(out, len(requests))
    sampler = Sampler(pipeline, size, steps, pipeline.guidance(arguments.guidance, arguments.negative_prompt))
    with running(pipeline, arguments, arguments.quantize) as loader, precision_for(arguments).computing():
        for (prompt, seed), image in zip(requests, sample_images(loader, sampler, requests), strict=True):
            path = str(save_image(image, out, prompt=prompt, seed=seed))
            print(json.dumps({"prompt": prompt, "seed": seed, "path": path}) if arguments.json else path, flush=True)
    return 0


def refuse_images(model: str, data: Path, options: DataOptions) -> None:
    """For a model that is no pipeline."""
    if is_image_folder(data) and not options.data_format:
        cause, remedy = why_no_pipeline(model)
        raise UsageError(f"{data} is a folder of images, but {cause}", remedy)


def refuse_for_language(settings: Settings) -> None:
    refuse_images(settings.model, settings.data, settings.data_options)
    refuse_image_options(settings, IMAGE_OPTIONS, Settings, has_pictures=True)  # which only reading the data tells


def refuse_image_options(
    given: argparse.Namespace | Settings, names: Iterable[str], defaults: object = None, *, has_pictures: bool = False
) -> None:
    for name in names:
        if getattr(given, name) != getattr(defaults, name, None) and not (has_pictures and name in _OF_PICTURES):
            cause, remedy = why_no_pipeline(given.model)
            only = Phrase("{} is only for diffusion models, and {}", Setting(name), cause)
            raise UsageError(only, Phrase("leave it out, or {}", remedy))


def refuse_text_options(given: argparse.Namespace | Settings, names: Iterable[str]) -> None:
    for name in names:
        if (value := getattr(given, name)) is not None and value is not False and value != []:
            raise UsageError(Phrase("{} is only for language models", Setting(name)), "leave it out")


def silence_logging() -> None:
    require_libraries()

    from tinsmith.diffusion import components

    components.silence_logging()


def size_of(text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise UsageError(f"--resolution must be pixels, such as 1024 or 1216x832, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def side_of(text: str | None) -> int | None:
    width, height = size_of(text)
    if width != height:
        raise UsageError("here --resolution is one number, and each image keeps its own proportions")
    return width


def examples_in(
    folder: Path, given: argparse.Namespace | Settings, options: DataOptions
) -> tuple[list[Example], list[str]]:
    for name, value in vars(options).items():
        if name != "text_field" and value != getattr(DataOptions, name):
            raise UsageError(Phrase("{} has no meaning for a folder of images", Setting(name)), "leave it out")
    require_utf8("a caption or a prompt", given.caption, given.trigger)
    reading = {name: getattr(given, name) for name in READING_OPTIONS}
    return read_examples(folder, Reading(**reading, text_field=options.text_field))


def open_quietly(name: str, base: str | None = None) -> "Pipeline":
    silence_logging()
    return open_pipeline(as_model(name), base)


@contextmanager
def running(pipeline: "Pipeline", arguments: argparse.Namespace, quantize: str | None) -> Iterator["Loader"]:
    """The loader for inference. Within the block, a lack of memory is explained."""
    from tinsmith.diffusion.components import Loader
    from tinsmith.planning.plan import explain_out_of_memory
    from tinsmith.planning.streaming import for_inference

    precision = precision_for(arguments)
    dtypes = (arguments.vae_dtype or "auto", arguments.text_encoder_dtype or "auto")
    with explain_out_of_memory(lambda: "lower --resolution, or use --dtype bf16, --quantize nf4 or a smaller model"):
        streaming = for_inference(arguments.stream_weights, precision.device)
        loader = Loader(pipeline, precision.device, precision.dtype, quantize, *dtypes, streaming=streaming)
        yield replace(loader, encoder_streaming=streaming and for_inference("auto", precision.device))
