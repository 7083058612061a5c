"""`tinsmith eval` with a diffusion pipeline."""

import argparse
from typing import Any

from tinsmith.cli.data_options import data_options
from tinsmith.cli.image_inference import (
    SHARED_OPTIONS,
    add_shared_options,
    explaining_out_of_memory,
    loader_for,
    parse_resolution,
    precision_for,
)
from tinsmith.cli.images import examples_in, open_quietly, refuse_text_options
from tinsmith.cli.run_options import path_argument
from tinsmith.diffusion.pipeline import Pipeline
from tinsmith.errors import UsageError
from tinsmith.messages import note

OPTIONS = ("caption", "cache_dir", *SHARED_OPTIONS)


def add_options(parser: argparse.ArgumentParser) -> None:
    option = add_shared_options(parser, "N")
    option("--caption", metavar="TEXT", help="for images that have none")
    option("--cache-dir", type=path_argument, metavar="DIR", help="where latents and text embeddings are kept")


def score(arguments: argparse.Namespace, base: str | None, batch_size: int) -> list[dict[str, Any]]:
    """The scores of the model, after those of its base if it has one. `base` is one that the user or a run names."""
    refuse_text_options(arguments, ("tasks", "seq_len"))
    if (size := parse_resolution(arguments.resolution)) and size[0] != size[1]:
        raise UsageError("here --resolution is one number, and each image keeps its own proportions")
    examples, notes = examples_in(arguments.data, arguments.caption, data_options(arguments))
    pipeline = open_quietly(arguments.model)

    from tinsmith.diffusion.data.dataset import ImageSet, frame_examples
    from tinsmith.diffusion.evaluation import denoising_loss
    from tinsmith.diffusion.latents import geometry_of

    geometry = geometry_of(pipeline)
    side = size[0] if size else geometry.resolution
    geometry.check((side, side))
    images = ImageSet(side, [], frame_examples(examples, side, geometry.multiple))
    models = [*_base(arguments, pipeline, base), (arguments.model, pipeline)]
    # The same for both, so that what differs is what training changed.
    precision = precision_for(arguments)
    quantize = arguments.quantize or (pipeline.adapter.quantize if pipeline.adapter else "none")
    for line in (*images.notes, *notes):
        note(line)
    results = []
    for name, each in models:
        note(f"scoring {name} on {precision.device}")
        with explaining_out_of_memory():
            loader = loader_for(each, precision, arguments, quantize)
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
