"""How `generate` and `eval` hold a diffusion pipeline, and the options that say so."""

import argparse
import re
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tinsmith.diffusion.pipeline import Pipeline
from tinsmith.errors import UsageError
from tinsmith.runs.settings import CHOICES

if TYPE_CHECKING:
    from tinsmith.diffusion.components import Loader
    from tinsmith.precision import Precision

SHARED_OPTIONS = ("resolution", "vae_dtype", "text_encoder_dtype")

_LESS_MEMORY = "lower --resolution, or use --dtype bf16, --quantize nf4 or a smaller model"


def add_shared_options(parser: argparse.ArgumentParser, size: str) -> Any:
    option = parser.add_argument_group("diffusion models").add_argument
    option("--resolution", metavar=size, help="in pixels (default: the model's own size)")
    option("--vae-dtype", choices=CHOICES["vae_dtype"], help="auto is as --dtype, but wider where fp16 overflows")
    option("--text-encoder-dtype", choices=CHOICES["text_encoder_dtype"], help="likewise")
    return option


def parse_resolution(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise UsageError(f"--resolution must be pixels, such as 1024 or 1216x832, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def precision_for(arguments: argparse.Namespace) -> "Precision":
    import torch

    from tinsmith import devices
    from tinsmith.precision import Precision, choose_precision

    device = devices.device(arguments.device)
    if arguments.dtype == "fp16":
        return Precision(device, torch.float16)
    return choose_precision(device, "fp32" if arguments.dtype == "auto" and device.type == "cpu" else arguments.dtype)


def loader_for(
    pipeline: Pipeline, precision: "Precision", arguments: argparse.Namespace, quantize: str | None
) -> "Loader":
    from tinsmith.diffusion.components import Loader

    dtypes = (arguments.vae_dtype or "auto", arguments.text_encoder_dtype or "auto")
    return Loader(pipeline, precision.device, precision.dtype, quantize, *dtypes)


def explaining_out_of_memory() -> AbstractContextManager[None]:
    from tinsmith.planning.plan import explain_out_of_memory

    return explain_out_of_memory(lambda: _LESS_MEMORY)
