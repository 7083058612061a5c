"""The options that name a model and say how to run it, which `generate` and `eval` share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tinsmith.checkpoint_models import as_model
from tinsmith.cli.options import model_argument
from tinsmith.messages import note
from tinsmith.runs.locating import locate_model
from tinsmith.runs.settings import CHOICES

if TYPE_CHECKING:
    from tinsmith.models.opening import ModelFiles
    from tinsmith.precision import Precision

_DTYPES = ("auto", "bf16", "fp16", "fp32")
_LESS_MEMORY = (
    "lower --batch-size, or use --dtype bf16, --quantize nf4, --stream-weights on, shorter texts or a smaller model"
)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument_group("the model").add_argument
    kinds = "a Hub name, or a model's, an adapter's or a run's folder"
    option("--model", type=model_argument, required=True, metavar="ID|DIR", help=kinds)
    option("--device", metavar="D", help="mps, cuda, cuda:N or cpu (default: the first of these that there is)")
    option("--dtype", choices=_DTYPES, default="auto", help="auto is bf16 for 16-bit weights on a GPU")
    option("--quantize", choices=CHOICES["quantize"], help="quantize the weights (default: as trained or published)")
    option("--replay", choices=("auto", "off"), default="auto", help="off runs every pass from Python, and is slower")
    streams = "read layers from disk as they are used; auto streams those that do not fit"
    option("--stream-weights", choices=CHOICES["stream_weights"], default="auto", help=streams)


def locate(name: str) -> str:
    """Where a model's files are, given its own name, a run's or a checkpoint's."""
    return locate_model(as_model(name))


def open_named(name: str) -> "ModelFiles":
    location = locate(name)

    from tinsmith.models.opening import open_model, silence_logging

    silence_logging()
    return open_model(location)


def precision_for(arguments: argparse.Namespace, files: "ModelFiles | None" = None) -> "Precision":
    """Unasked, a CPU computes nothing in 16 bits, and the weights of a language model's `files` are not narrowed."""
    import torch

    from tinsmith import devices
    from tinsmith.precision import Precision, choose_precision

    device = devices.device(arguments.device)
    if arguments.dtype == "fp16":
        return Precision(device, torch.float16)
    stored = ((files.adapter and files.adapter.dtype) or files.config.dtype) if files else torch.bfloat16
    stays_wide = arguments.dtype == "auto" and (device.type == "cpu" or stored not in (torch.bfloat16, torch.float16))
    return choose_precision(device, "fp32" if stays_wide else arguments.dtype)


@contextmanager
def running(files: "ModelFiles", precision: "Precision", quantize: str | None, stream: str = "auto") -> Iterator[Any]:
    """The model, with its weights."""
    from tinsmith.models.adapters.token_rows import row_layers
    from tinsmith.models.loading import load_weights
    from tinsmith.models.patching.balancing import records_routers
    from tinsmith.planning.plan import explain_out_of_memory
    from tinsmith.planning.streaming import for_inference

    with explain_out_of_memory(lambda: _LESS_MEMORY):
        for text in files.describe_format(files.scheme(quantize)):
            note(text)
        streaming = for_inference(stream, precision.device)
        model = load_weights(files, precision.dtype, precision.device, quantize, streaming=streaming)
        if records_routers(model, {}):  # the balancing loss is for training, and fails on a mask with a cache
            model.config.get_text_config().output_router_logits = False
        for layer in row_layers(model).values():  # which would otherwise copy its matrix for every token
            layer.merge()
        yield model
