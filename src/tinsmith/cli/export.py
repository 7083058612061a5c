"""`tinsmith export`."""

import argparse
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.cli import images
from tinsmith.cli.model_options import locate
from tinsmith.cli.options import model_argument, path_argument
from tinsmith.diffusion.pipeline import SINGLE_FILE_SUFFIX, is_pipeline, is_single_file
from tinsmith.errors import UsageError, renaming
from tinsmith.export import gguf_kinds
from tinsmith.export.destination import check_free
from tinsmith.messages import note
from tinsmith.runs.locating import resolution_of_run, run_saw_pictures
from tinsmith.runs.settings import CHOICES

if TYPE_CHECKING:
    from tinsmith.diffusion.families.base import Pipeline

_FLOATS = ("bf16", "f16", "f32")
_GGUF_KINDS = (*gguf_kinds.WRITTEN, *gguf_kinds.QUANTIZED)
_SINGLE_FILE = "single-file"
_FOR_LLAMA_CPP = ("gguf", "ollama")
_DTYPES = {"hf": _FLOATS, "gguf": _GGUF_KINDS, "ollama": _GGUF_KINDS, "mlx": _FLOATS, "peft": (), _SINGLE_FILE: _FLOATS}
_FORMAT_HELP = """hf for transformers or diffusers, gguf for llama.cpp, ollama, mlx for mlx-lm, peft for an adapter
    to publish, or single-file for an image model's whole checkpoint (default: gguf if --out ends in .gguf; if it ends
    in .safetensors, an image model's adapter by itself or else single-file; otherwise hf)"""
_DTYPE_HELP = f"""of the weights: {", ".join(_FLOATS)}, and for gguf and ollama {", ".join(_GGUF_KINDS[3:])}
    (default: as the base has them; for gguf and ollama f16)"""


def _dtype_argument(name: str) -> str:
    return {"fp16": "f16", "fp32": "f32"}.get(name.lower(), name.lower())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("run_dir", type=path_argument, metavar="RUN_DIR", help="a run's folder, an adapter's or a model's")
    option("--out", type=path_argument, metavar="PATH", required=True, help="a new folder, or a new file")
    option("--format", choices=_DTYPES, help=_FORMAT_HELP)
    option("--dtype", type=_dtype_argument, choices=_GGUF_KINDS, metavar="TYPE", help=_DTYPE_HELP)
    rounding = "how the base's weights are rounded before the adapter is added (default: none; a pipeline's as trained)"
    option("--quantize", choices=CHOICES["quantize"], help=rounding)
    option("--model", type=model_argument, metavar="BASE", help="the model under the adapter, if not the one it names")
    pictures = "for gguf and ollama, the side of a picture's largest area (default: its run's, else 1024)"
    option("--resolution", type=int, metavar="N", help=pictures)
    option("--device", metavar="D", help="where layers are merged (default: mps, else cuda, else cpu)")


def run(arguments: argparse.Namespace) -> int:
    out, source = arguments.out, arguments.run_dir
    kind = arguments.format or {".gguf": "gguf", SINGLE_FILE_SUFFIX: _SINGLE_FILE}.get(out.suffix.lower(), "hf")
    if arguments.dtype not in (None, *_DTYPES[kind]):
        remedy = f"give {' or '.join(_DTYPES[kind])}" if _DTYPES[kind] else "leave it out"
        raise UsageError(f"--format {kind} has no --dtype {arguments.dtype}", remedy)
    if arguments.resolution is not None and kind not in _FOR_LLAMA_CPP:
        raise UsageError(f"--format {kind} has no --resolution", "leave it out")
    # pathlib's is_dir raises on a name that is too long.
    if not os.path.isdir(source) and not is_single_file(str(source)):  # noqa: PTH112
        raise UsageError(f"there is no folder {source}", "give the folder that `tinsmith finetune` wrote")
    check_free(out, is_folder=kind not in ("gguf", _SINGLE_FILE))
    if is_pipeline(str(source)):
        if kind not in ("hf", _SINGLE_FILE):
            remedy = (
                "a pipeline is exported with --format hf or single-file, and its adapter with --out NAME.safetensors"
            )
            raise UsageError(f"--format {kind} is for language models only", remedy)
        _export_pipeline(source, kind, arguments)
    elif kind == _SINGLE_FILE:
        remedy = "give --out a folder's name, or for one file a name that ends in .gguf"
        raise UsageError(f"a single {SINGLE_FILE_SUFFIX} file is for image models only", remedy)
    else:
        for text in _export_language_model(source, kind, arguments):
            note(text)
    print(out)
    return 0


def _export_pipeline(source: Path, kind: str, arguments: argparse.Namespace) -> None:
    if kind == _SINGLE_FILE and arguments.out.suffix.lower() != SINGLE_FILE_SUFFIX:
        raise UsageError("other programs tell a single file by its name", f"end --out in {SINGLE_FILE_SUFFIX}")
    pipeline = images.open_quietly(str(source), arguments.model)
    _refuse_without_adapter(pipeline.adapter, kind, arguments)
    if kind == _SINGLE_FILE and arguments.format is None and pipeline.adapter is not None:
        return _export_adapter(pipeline, arguments)

    from tinsmith import devices
    from tinsmith.diffusion.export import export_pipeline, export_single_file
    from tinsmith.export.language import DTYPES

    dtype, device = DTYPES.get(arguments.dtype), devices.device(arguments.device)
    with _explaining_out_of_memory():
        export = export_single_file if kind == _SINGLE_FILE else export_pipeline
        export(pipeline, arguments.out, dtype, device, arguments.quantize)
    return note(pipeline.describe_target())


def _export_adapter(pipeline: "Pipeline", arguments: argparse.Namespace) -> None:
    from tinsmith.diffusion.named_adapter import export_named_adapter

    if arguments.dtype or arguments.quantize:
        cause = (
            f"--{'dtype' if arguments.dtype else 'quantize'} is for a merged model, and this would be the adapter alone"
        )
        raise UsageError(cause, "leave it out, or add --format single-file")
    export_named_adapter(pipeline, arguments.out)
    note("this is the adapter alone; --format single-file merges it into a whole checkpoint")


def _export_language_model(source: Path, kind: str, arguments: argparse.Namespace) -> list[str]:
    with renaming(model="run_dir"):
        location = locate(str(source))
    base = arguments.model and locate(arguments.model)

    from tinsmith import devices
    from tinsmith.export import language, llama_cpp, mlx, peft_adapter
    from tinsmith.models.opening import open_model, silence_logging
    from tinsmith.models.wrappers import has_sight

    silence_logging()
    device, files = devices.device(arguments.device), open_model(location, base)
    _refuse_without_adapter(files.adapter, kind, arguments)
    if kind == "peft" and files.adapter is not None:
        return peft_adapter.export_peft(files, files.adapter, arguments.out, arguments.quantize)
    side, rounding = arguments.resolution, arguments.quantize or "none"
    if side is None and kind in _FOR_LLAMA_CPP and has_sight(files.config):
        side = resolution_of_run(Path(location))
    saw_pictures = run_saw_pictures(Path(location))
    export = language.Export(files, arguments.out, arguments.dtype, rounding, device, side, saw_pictures)
    with _explaining_out_of_memory():
        if kind in _FOR_LLAMA_CPP:
            return llama_cpp.export_gguf(export, for_ollama=kind == "ollama")
        return mlx.export_mlx(export) if kind == "mlx" else language.export_model(export)


def _explaining_out_of_memory() -> AbstractContextManager[None]:
    from tinsmith.planning.plan import explain_out_of_memory

    return explain_out_of_memory(lambda: "close other programs, or merge the layers with --device cpu")


def _refuse_without_adapter(adapter: object, kind: str, arguments: argparse.Namespace) -> None:
    cause, remedy = f"is for an adapter, and {arguments.run_dir} is a whole model", "leave it out"
    if adapter is None and (kind == "peft" or arguments.model):
        raise UsageError(f"{'--format peft' if kind == 'peft' else '--model'} {cause}", remedy)
    if adapter is None and arguments.quantize not in (None, "none"):
        remedy += "; for smaller weights, give a GGUF's --dtype"
        raise UsageError(f"--quantize {arguments.quantize} {cause}", remedy)
