"""Writes a whole pipeline for diffusers, with its adapters merged. No component is ever whole in memory for that."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tinsmith.diffusion.components import locate_weights, open_stored
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.files import CONFIG
from tinsmith.diffusion.pipeline import INDEX
from tinsmith.export.destination import writing
from tinsmith.models.adapters.folder import check_base
from tinsmith.models.files.provenance import fingerprint
from tinsmith.models.files.tensor_files import write_shards


def export_pipeline(
    pipeline: Pipeline, out: Path, dtype: torch.dtype | None, device: torch.device, quantize: str | None = None
) -> None:
    """Write the pipeline into the new folder `out`, as `write_pipeline` does, once it is known to fit the disk."""
    size = sum(_stored_size(pipeline, name) for name in filter(pipeline.has_weights, pipeline.components))
    with writing(out, size, is_folder=True) as folder:
        write_pipeline(pipeline, folder, device, dtype=dtype, quantize=quantize)


def write_pipeline(
    pipeline: Pipeline,
    folder: Path,
    device: torch.device,
    *,
    trained: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> None:
    """The `trained` components take the place of the pipeline's own.

    `dtype` is for the denoiser and the text encoders. Without one, and for the others, weights stay as they are stored.
    `quantize` is how the denoiser's are rounded before its adapter is added; None is as in training.
    """
    shutil.copyfile(pipeline.folder / INDEX, folder / INDEX)
    for name in pipeline.components:
        (own := folder / name).mkdir()
        if trained and name in trained:
            trained[name].save_pretrained(own)
            continue
        for path in pipeline.small_files(name):
            shutil.copyfile(path, own / path.name)
        if pipeline.has_weights(name):
            narrowed = dtype if name in (pipeline.denoiser, *pipeline.encoders) else None
            _write_weights(pipeline, name, own, device, narrowed, quantize if name == pipeline.denoiser else None)


def _write_weights(
    pipeline: Pipeline, name: str, folder: Path, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> None:
    stored, adapter = open_stored(pipeline, name), pipeline.adapters.get(name)
    if adapter is not None and adapter.fingerprint is not None:
        check_base(adapter, fingerprint(stored.paths))
    files, stem = pipeline.weight_files(name), pipeline.weights_stem(name)
    if adapter is None and dtype is None and len(files) == 1:
        # Never in shards: diffusers knows the old names in an early VAE only if they come in one file.
        shutil.copyfile(files[0], folder / f"{stem}.safetensors")
        return
    tensors: Iterator[tuple[str, Tensor]] = ((key, stored.read(key)) for key in stored.shapes)
    if adapter is not None or dtype is not None:
        from tinsmith.export.merged import MergedWeights  # peft takes seconds to import

        dtype = dtype or next(tensor.dtype for _, tensor in tensors if tensor.is_floating_point())
        empty = pipeline.empty_component(name, torch.float32)
        tensors = MergedWeights(empty, stored, locate_weights(empty, stored), adapter, device, quantize).tensors(dtype)
        config = pipeline.config(name)
        config |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in config}
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_shards(folder, tensors, _stored_size(pipeline, name), stem)


def _stored_size(pipeline: Pipeline, name: str) -> int:
    return sum(path.stat().st_size for path in pipeline.weight_files(name))
