"""Exports a causal language model with its adapter merged: for transformers, and what the other formats share."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from tinsmith.errors import UsageError
from tinsmith.export.destination import writing
from tinsmith.export.gguf_architecture import HEAD
from tinsmith.export.merged import MergedWeights
from tinsmith.messages import some_of
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.small_files import SmallFiles
from tinsmith.models.files.stored_weights import locate_keys
from tinsmith.models.files.tensor_files import write_shards
from tinsmith.models.loading import open_checked_weights
from tinsmith.models.merging import untie
from tinsmith.models.opening import ModelFiles
from tinsmith.models.saving import save_generation_config
from tinsmith.models.sight import processor_files_in
from tinsmith.models.streaming import empty_model, names_by_tensor

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


@dataclass(frozen=True)
class Export:
    files: ModelFiles
    out: Path
    dtype: str | None  # None is the format's default
    quantize: str  # how the weights are rounded before the adapter is added
    device: torch.device
    resolution: int | None = None  # that its run gave pictures
    run_saw_pictures: bool = False

    @property
    def learned_from_pictures(self) -> bool:
        """An adapter says so by itself."""
        adapter = self.files.adapter
        return self.run_saw_pictures or bool(adapter and processor_files_in(adapter.folder))

    @functools.cached_property
    def small_files(self) -> SmallFiles:
        return self.files.small_files()


def export_model(export: Export) -> list[str]:
    """A folder for transformers. Like the other formats' functions, it returns notes for the user."""
    write_model(export, *open_merged(export))
    return []


def write_model(
    export: Export,
    weights: MergedWeights,
    config: PreTrainedConfig,
    layout: Callable[[str, Tensor], tuple[str, Tensor]] | None = None,
    edit_config: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> None:
    """Writes the merged model's folder. `layout` changes each stored tensor, and `edit_config` config.json."""
    files, dtype = export.files, None if export.dtype is None else DTYPES[export.dtype]
    small_files = export.small_files
    with writing(export.out, size := weights.size(dtype), is_folder=True) as folder:
        tensors = with_progress(weights.tensors(dtype), weights)
        write_shards(folder, itertools.starmap(layout, tensors) if layout else tensors, size)
        small_files.write(folder, values := small_files.config_for(config, dtype), files.tokenizer)
        if edit_config:  # only now, since transformers has read the file to check the tokenizer
            write_json(folder / "config.json", edit_config(values))
        generation = files.generation_config or GenerationConfig.from_model_config(files.config)
        save_generation_config(generation, files.tokenizer, files.stop_ids, folder)


def open_merged(export: Export) -> tuple[MergedWeights, PreTrainedConfig]:
    """The weights, and the configuration that describes them."""
    files = export.files
    empty = empty_model(files.model_class, files.config, torch.float32)
    stored, _ = open_checked_weights(files, empty)
    names = locate_keys(empty, stored.shapes)
    aliases = names_by_tensor(empty)
    found = {alias for name in names.values() for alias in aliases.get(name, ())}
    # Where some keys have no name, transformers may yet make the missing weights out of those.
    if (missing := dict(empty.named_parameters()).keys() - found) and len(names) == len(stored.shapes):
        raise UsageError(f"{files.repository.name} lacks weights ({some_of(missing)})", "restore its files")
    is_tied = len(aliases.get(HEAD, ())) > 1
    weights = MergedWeights(empty, stored, names, files.adapter, export.device, export.quantize)
    config = copy.deepcopy(files.config)
    if weights.breaks_ties:
        untie(config)
    elif HEAD in aliases:  # a multimodal model may say so in its outer configuration alone
        config.get_text_config().tie_word_embeddings = is_tied
    return weights, config


def with_progress(tensors: Iterable[tuple[str, Tensor]], weights: MergedWeights) -> Iterator[tuple[str, Tensor]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("exporting", total=weights.element_count())
        for name, tensor in tensors:
            progress.advance(task, tensor.numel())
            yield name, tensor
            del tensor  # or it would still be here while the next is made
