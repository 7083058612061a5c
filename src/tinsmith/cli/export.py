"""`tinsmith export`."""

import argparse
import os
from contextlib import AbstractContextManager
from pathlib import Path

from tinsmith.cli import images
from tinsmith.cli.model_options import locate
from tinsmith.cli.options import model_argument, path_argument
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError, renaming
from tinsmith.export import gguf_kinds
from tinsmith.export.destination import check_free
from tinsmith.messages import note
from tinsmith.runs.settings import CHOICES

_FLOATS = ("bf16", "f16", "f32")
_GGUF_KINDS = (*gguf_kinds.WRITTEN, *gguf_kinds.QUANTIZED)
_DTYPES = {"hf": _FLOATS, "gguf": _GGUF_KINDS, "ollama": _GGUF_KINDS, "mlx": _FLOATS, "peft": ()}
_FORMAT_HELP = """hf for transformers or diffusers, gguf for llama.cpp, ollama, mlx for mlx-lm, or peft for an adapter
    to publish (default: gguf if --out ends in .gguf, else hf)"""
_DTYPE_HELP = f"""of the weights: {", ".join(_FLOATS)}, and for gguf and ollama {", ".join(_GGUF_KINDS[3:])}
    (default: as the base has them; for gguf and ollama f16)"""


def _dtype_argument(name: str) -> str:
    return {"fp16": "f16", "fp32": "f32"}.get(name.lower(), name.lower())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("run_dir", type=path_argument, metavar="RUN_DIR", help="a run's folder, an adapter's or a model's")
    option("--out", type=path_argument, metavar="PATH", required=True, help="a new folder, or for GGUF a new file")
    option("--format", choices=_DTYPES, help=_FORMAT_HELP)
    option("--dtype", type=_dtype_argument, choices=_GGUF_KINDS, metavar="TYPE", help=_DTYPE_HELP)
    rounding = "how the base's weights are rounded before the adapter is added (default: none; a pipeline's as trained)"
    option("--quantize", choices=CHOICES["quantize"], help=rounding)
    option("--model", type=model_argument, metavar="BASE", help="the model under the adapter, if not the one it names")
    option("--device", metavar="D", help="where layers are merged (default: mps, else cuda, else cpu)")


def run(arguments: argparse.Namespace) -> int:
    out, source = arguments.out, arguments.run_dir
    kind = arguments.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    if arguments.dtype not in (None, *_DTYPES[kind]):
        remedy = f"give {' or '.join(_DTYPES[kind])}" if _DTYPES[kind] else "leave it out"
        raise UsageError(f"--format {kind} has no --dtype {arguments.dtype}", remedy)
    if not os.path.isdir(source):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        raise UsageError(f"there is no folder {source}", "give the folder that `tinsmith finetune` wrote")
    check_free(out, is_folder=kind != "gguf")
    if is_pipeline(str(source)):
        if kind != "hf":
            raise UsageError(f"--format {kind} is for language models only", "a pipeline is exported with --format hf")
        _export_pipeline(source, arguments)
    else:
        for text in _export_language_model(source, kind, arguments):
            note(text)
    print(out)
    return 0


def _export_pipeline(source: Path, arguments: argparse.Namespace) -> None:
    pipeline = images.open_quietly(str(source), arguments.model)
    _refuse_without_adapter(pipeline.adapter, "hf", arguments)

    from tinsmith import devices
    from tinsmith.diffusion.export import export_pipeline
    from tinsmith.export.language import DTYPES

    dtype, device = DTYPES.get(arguments.dtype), devices.device(arguments.device)
    with _explaining_out_of_memory():
        export_pipeline(pipeline, arguments.out, dtype, device, arguments.quantize)


def _export_language_model(source: Path, kind: str, arguments: argparse.Namespace) -> list[str]:
    with renaming(model="run_dir"):
        location = locate(str(source))
    base = arguments.model and locate(arguments.model)

    from tinsmith import devices
    from tinsmith.export import language, mlx, peft_adapter
    from tinsmith.models.opening import open_model, silence_logging

    silence_logging()
    device, files = devices.device(arguments.device), open_model(location, base)
    _refuse_without_adapter(files.adapter, kind, arguments)
    if kind == "peft" and files.adapter is not None:
        return peft_adapter.export_peft(files, files.adapter, arguments.out, arguments.quantize)
    export = language.Export(files, arguments.out, arguments.dtype, arguments.quantize or "none", device)
    with _explaining_out_of_memory():
        if kind in ("gguf", "ollama"):
            return language.export_gguf(export, for_ollama=kind == "ollama")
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
