"""Writes a whole pipeline with its adapters merged, for diffusers or as a single file, a layer at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tinsmith.diffusion import metadata, single_files
from tinsmith.diffusion.components import locate_weights, open_stored
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.files import CONFIG
from tinsmith.diffusion.layouts import Layout
from tinsmith.diffusion.pipeline import INDEX
from tinsmith.diffusion.schedules import ZERO_SNR
from tinsmith.errors import Phrase, UsageError
from tinsmith.export.destination import writing
from tinsmith.models.adapters.folder import check_base
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.provenance import fingerprint
from tinsmith.models.files.tensor_files import write_file, write_shards
from tinsmith.models.streaming import check_complete, names_by_tensor

Named = Iterator[tuple[str, Tensor]]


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
    _write_small_files(pipeline, folder)
    for name in filter(pipeline.has_weights, pipeline.components):
        if trained and name in trained:
            trained[name].save_pretrained(folder / name)
        else:
            _write_weights(pipeline, name, folder / name, device, *_rounding(pipeline, name, dtype, quantize))


def export_single_file(
    pipeline: Pipeline, out: Path, dtype: torch.dtype | None, device: torch.device, quantize: str | None = None
) -> None:
    """Write the components that the family's single files hold, rounded as by `write_pipeline`, into the new `out`."""
    layouts, hf = pipeline.layouts(), Phrase("give {format:hf}")
    if not layouts or pipeline.adapters.keys() - layouts.keys() or pipeline.prediction() == "sample":
        raise UsageError(f"no single file can hold this model of {pipeline.title}", hf)
    about = metadata.of_model(pipeline, out.stem)
    if layouts.keys() >= set(pipeline.models):
        with tempfile.TemporaryDirectory(prefix="tinsmith-") as folder:
            _write_small_files(pipeline.without_extras(), Path(folder))
            about[single_files.SMALL_FILES] = single_files.packed(Path(folder))
    marks = {
        single_files.V_MARK: pipeline.prediction() == "v_prediction",
        single_files.ZERO_SNR_MARK: pipeline.config("scheduler").get(ZERO_SNR),
    }

    def tensors() -> Named:
        for name, layout in layouts.items():
            yield from _laid_out(pipeline, name, layout, device, *_rounding(pipeline, name, dtype, quantize))
        yield from ((mark, torch.empty(0, device="cpu")) for mark, holds in marks.items() if holds)

    size = sum(_stored_size(pipeline, name) for name in layouts)
    with writing(out, size, is_folder=False) as path:
        write_file(path, tensors(), size, about)


def _rounding(
    pipeline: Pipeline, name: str, dtype: torch.dtype | None, quantize: str | None
) -> tuple[torch.dtype | None, str | None]:
    is_denoiser = name == pipeline.denoiser
    return dtype if is_denoiser or name in pipeline.encoders else None, quantize if is_denoiser else None


def _write_small_files(pipeline: Pipeline, folder: Path) -> None:
    for name in pipeline.components:
        (folder / name).mkdir()
        for path in pipeline.small_files(name):
            shutil.copyfile(path, folder / name / path.name)
    index = pipeline.index
    if pipeline.scheduler_changes or pipeline.config("scheduler").get(ZERO_SNR):
        scheduler = pipeline.new_scheduler()
        scheduler.save_config(folder / "scheduler")
        index = index | {"scheduler": ["diffusers", type(scheduler).__name__]}
    write_json(folder / INDEX, index)


def _write_weights(
    pipeline: Pipeline, name: str, folder: Path, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> None:
    files, stem = pipeline.weight_files(name), pipeline.weights_stem(name)
    is_changed = name in pipeline.adapters or dtype is not None
    if not is_changed and len(files) == 1 and not pipeline.is_in_single_file(name):
        open_stored(pipeline, name)  # which refuses a damaged file
        # Never in shards: diffusers knows the old names in an early VAE only if they come in one file.
        shutil.copyfile(files[0], folder / f"{stem}.safetensors")
        return
    if is_changed:
        dtype, config = dtype or _stored_dtype(pipeline, name), pipeline.config(name)
        config |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in config}
        write_json(folder / CONFIG, config)
    write_shards(folder, _weights(pipeline, name, device, dtype, quantize), _stored_size(pipeline, name), stem)


def _weights(
    pipeline: Pipeline, name: str, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> Named:
    """Under their stored keys."""
    stored, adapter = open_stored(pipeline, name), pipeline.adapters.get(name)
    if adapter is None and dtype is None:
        return ((key, stored.read(key)) for key in stored.shapes)
    if adapter is not None and adapter.fingerprint is not None:
        check_base(adapter, fingerprint(stored.paths))
    from tinsmith.export.merged import MergedWeights  # peft takes seconds to import

    empty = pipeline.empty_component(name, torch.float32)
    merged = MergedWeights(empty, stored, locate_weights(empty, stored), adapter, device, quantize)
    return merged.tensors(dtype or _stored_dtype(pipeline, name))


def _laid_out(
    pipeline: Pipeline, name: str, layout: Layout, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> Named:
    """A weight that is joined with others waits for them. A tied one is repeated, as diffusers would not tie it."""
    empty = pipeline.empty_component(name, torch.float32)
    parts, names = layout.parts(empty, all_tied=True), locate_weights(empty, open_stored(pipeline, name))
    keys, aliases = {part.name: key for key, each in parts.items() for part in each}, names_by_tensor(empty)
    waiting: dict[str, Tensor] = {}
    for stored_key, tensor in _weights(pipeline, name, device, dtype, quantize):
        for own in [each for each in aliases.get(names.get(stored_key, ""), ()) if each in keys]:
            key, waiting[own] = keys.pop(own), tensor
            if all(part.name in waiting for part in parts[key]):
                yield layout.prefixes[0] + key, torch.cat([part.stored(waiting.pop(part.name)) for part in parts[key]])
    check_complete([], set(keys), f"the {name} of {pipeline.name}")


def _stored_dtype(pipeline: Pipeline, name: str) -> torch.dtype:
    return next(iter(open_stored(pipeline, name).dtypes.values()), torch.bfloat16)


def _stored_size(pipeline: Pipeline, name: str) -> int:
    if pipeline.single_file is not None and pipeline.is_in_single_file(name):
        return sum(each.shape.numel() * each.dtype.itemsize for each in pipeline.single_file.views[name].values())
    return sum(path.stat().st_size for path in pipeline.weight_files(name))
