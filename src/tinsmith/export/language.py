"""Exports a causal language model with its adapter merged, for transformers, llama.cpp or Ollama."""

import copy
import functools
import itertools
import shlex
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
from tinsmith.export import gguf, gguf_kinds, ollama
from tinsmith.export.destination import writing
from tinsmith.export.gguf_architecture import HEAD, expected_tensors, spec_of
from tinsmith.export.merged import MergedWeights
from tinsmith.messages import some_of
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.small_files import SmallFiles
from tinsmith.models.files.stored_weights import locate_keys
from tinsmith.models.files.tensor_files import write_shards
from tinsmith.models.layer_names import text_name
from tinsmith.models.loading import open_checked_weights
from tinsmith.models.merging import untie
from tinsmith.models.opening import ModelFiles
from tinsmith.models.saving import save_generation_config
from tinsmith.models.streaming import empty_model, names_by_tensor
from tinsmith.models.wrappers import has_sight

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


@dataclass(frozen=True)
class Export:
    files: ModelFiles
    out: Path
    dtype: str | None  # None is the format's default
    quantize: str  # how the weights are rounded before the adapter is added
    device: torch.device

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
        tensors = _with_progress(weights.tensors(dtype), weights)
        write_shards(folder, itertools.starmap(layout, tensors) if layout else tensors, size)
        small_files.write(folder, values := small_files.config_for(config, dtype), files.tokenizer)
        if edit_config:  # only now, since transformers has read the file to check the tokenizer
            write_json(folder / "config.json", edit_config(values))
        generation = files.generation_config or GenerationConfig.from_model_config(files.config)
        save_generation_config(generation, files.tokenizer, files.stop_ids, folder)


def export_gguf(export: Export, *, for_ollama: bool = False) -> list[str]:
    """One file for llama.cpp, or for Ollama a folder with that file and a Modelfile."""
    files, kind = export.files, export.dtype or "f16"
    warnings = gguf.check_gguf(files.config, files.tokenizer, files.stop_ids)
    if kind in gguf_kinds.QUANTIZED:
        gguf_kinds.find_quantizer(kind)
    weights, config = open_merged(export)
    config = config.get_text_config()
    modelfile, limits = ollama.modelfile(files, spec_of(config)) if for_ollama else ("", [])
    wanted, name = {*expected_tensors(config), HEAD}, export.out.resolve().name.removesuffix(".gguf")
    tensors = _with_progress(weights.named_tensors(lambda each: text_name(each) in wanted), weights)
    bits = gguf_kinds.WRITTEN.get(kind) or gguf_kinds.WRITTEN["f16"] + gguf_kinds.QUANTIZED[kind]
    with writing(export.out, int(weights.element_count() * bits / 8), is_folder=for_ollama) as out:
        path = out / ollama.MODEL_FILE if for_ollama else out
        first, first_kind = (path, kind) if kind in gguf_kinds.WRITTEN else (out.parent / f"{name}.unquantized", "f16")
        gguf.write_gguf(first, config, files.tokenizer, files.stop_ids, map(_as_text, tensors), first_kind, name)
        if first != path:
            gguf_kinds.quantize_file(first, path, kind)
        if for_ollama:
            (out / "Modelfile").write_text(modelfile, encoding="utf-8")
    notes = [f"warning: {each}" for each in (*warnings, *limits)]
    if has_sight(files.config):
        notes.append("the file is text only: it has no vision tower, and so takes no pictures")
    if for_ollama:
        notes.append(f"give it to Ollama with: ollama create NAME -f {shlex.quote(str(export.out / 'Modelfile'))}")
    return notes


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


def _with_progress(tensors: Iterable[tuple[str, Tensor]], weights: MergedWeights) -> Iterator[tuple[str, Tensor]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("exporting", total=weights.element_count())
        for name, tensor in tensors:
            progress.advance(task, tensor.numel())
            yield name, tensor
            del tensor  # or it would still be here while the next is made


def _as_text(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    return text_name(item[0]), item[1]
