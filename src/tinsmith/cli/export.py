"""`tinsmith export`."""

import argparse
import os

from tinsmith.cli import images
from tinsmith.cli.model_options import open_named
from tinsmith.cli.run_options import path_argument
from tinsmith.errors import UsageError
from tinsmith.export.destination import check_free
from tinsmith.integrations.diffusion.files import is_pipeline
from tinsmith.training.storage.locating import locate_model

_DTYPES = {"hf": ("bf16", "f16", "f32"), "gguf": ("f16", "q8_0")}
_SPELLINGS = {"fp16": "f16", "fp32": "f32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", type=path_argument, metavar="RUN_DIR", help="a run's folder, an adapter's or a model's"
    )
    parser.add_argument(
        "--out", type=path_argument, metavar="PATH", required=True, help="a new folder, or for GGUF a new file"
    )
    parser.add_argument(
        "--format",
        choices=_DTYPES,
        help="hf for transformers or diffusers, gguf for llama.cpp (default: gguf if --out ends in .gguf, else hf)",
    )
    parser.add_argument(
        "--dtype",
        type=lambda name: _SPELLINGS.get(name, name),
        choices=sorted({name for names in _DTYPES.values() for name in names}),
        help="of the weights (default: for hf bf16, or f16 if it came in that; for gguf f16; a pipeline's as stored)",
    )
    parser.add_argument("--device", metavar="D", help="where layers are merged (default: mps, else cuda, else cpu)")


def run(arguments: argparse.Namespace) -> int:
    out, source = arguments.out, arguments.run_dir
    kind = arguments.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    if arguments.dtype not in (None, *_DTYPES[kind]):
        raise UsageError(f"--format {kind} has no --dtype {arguments.dtype}; give {' or '.join(_DTYPES[kind])}")
    if not os.path.isdir(source):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        raise UsageError(f"there is no folder {source}; give the folder that `tinsmith finetune` wrote")
    if is_pipeline(str(source)):
        if kind == "gguf":
            raise UsageError("GGUF is written for language models only; a pipeline is exported with --format hf")
        check_free(out, is_folder=True)
        images.export(str(source), out, arguments.dtype, arguments.device)
        print(out)
        return 0
    try:
        location = locate_model(str(source))
    except UsageError as error:
        raise UsageError(str(error).replace("--model", "`tinsmith export`")) from None
    check_free(out, is_folder=kind == "hf")

    from tinsmith import devices
    from tinsmith.export.language import export_gguf, export_model

    device, files = devices.device(arguments.device), open_named(location)
    if kind == "gguf":
        export_gguf(files, out, arguments.dtype or "f16", device)
    else:
        export_model(files, out, arguments.dtype, device)
    print(out)
    return 0
