"""Exports a causal language model with its adapter merged, for transformers, llama.cpp or Ollama."""

import copy
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from tinsmith.errors import UsageError
from tinsmith.export import gguf, gguf_kinds, ollama
from tinsmith.export.destination import writing
from tinsmith.export.gguf_architecture import HEAD, expected_tensors, spec_of
from tinsmith.export.merged import MergedWeights
from tinsmith.messages import some_of
from tinsmith.models.adapters.merging import untie
from tinsmith.models.files.shards import write_shards
from tinsmith.models.files.stored_weights import locate_keys
from tinsmith.models.layer_names import text_name
from tinsmith.models.loading import open_checked_weights
from tinsmith.models.opening import ModelFiles
from tinsmith.models.saving import save_generation_config
from tinsmith.models.streaming import empty_model, names_by_tensor

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


@dataclass(frozen=True)
class Export:
    files: ModelFiles
    out: Path
    dtype: str | None  # None is the format's default
    quantize: str  # how the weights are rounded before the adapter is added
    device: torch.device


def export_model(export: Export) -> list[str]:
    """A folder for transformers. Like the other formats' functions, it returns notes for the user."""
    dtype = None if export.dtype is None else DTYPES[export.dtype]
    weights, config = open_merged(export)
    small_files = export.files.small_files()
    with writing(export.out, size := weights.size(dtype), is_folder=True) as folder:
        write_shards(folder, with_progress(weights.tensors(dtype), weights), size)
        small_files.write(folder, small_files.config_for(config, dtype), export.files.tokenizer)
        write_generation_config(export.files, folder)
    return []


def export_gguf(export: Export) -> list[str]:
    """One file for llama.cpp."""
    notes, weights, config, size = _open_for_gguf(export)
    with writing(export.out, size, is_folder=False) as path:
        _write_gguf(export, weights, config, path, path.parent)
    return notes


def export_ollama(export: Export) -> list[str]:
    """A folder with a GGUF file and a Modelfile."""
    notes, weights, config, size = _open_for_gguf(export)
    modelfile, limits = ollama.modelfile(export.files, spec_of(config))
    with writing(export.out, size, is_folder=True) as folder:
        _write_gguf(export, weights, config, folder / ollama.MODEL_FILE, folder.parent)
        (folder / "Modelfile").write_text(modelfile, encoding="utf-8")
    return [*notes, *limits, f"give it to Ollama with: ollama create NAME -f {quoted(export.out / 'Modelfile')}"]


def open_merged(export: Export) -> tuple[MergedWeights, PreTrainedConfig]:
    """The weights, and the configuration that describes them."""
    files = export.files
    empty = empty_model(AutoModelForCausalLM, files.config, torch.float32)
    stored, _ = open_checked_weights(files, empty)
    names = locate_keys(empty, stored.shapes)
    aliases = names_by_tensor(empty)
    found = {alias for name in names.values() for alias in aliases.get(name, ())}
    # Where some keys have no name, transformers may yet make the missing weights out of those.
    if (missing := dict(empty.named_parameters()).keys() - found) and len(names) == len(stored.shapes):
        raise UsageError(f"{files.base or files.location} lacks weights ({some_of(missing)})", "restore its files")
    is_tied = len(aliases.get(HEAD, ())) > 1
    weights = MergedWeights(empty, stored, names, files.adapter, export.device, export.quantize)
    config = copy.deepcopy(files.config)
    if weights.breaks_ties:
        untie(config)
    elif HEAD in aliases:  # a multimodal model may say so in its outer configuration alone
        config.get_text_config().tie_word_embeddings = is_tied
    return weights, config


def write_generation_config(files: ModelFiles, folder: Path) -> None:
    generation = files.generation_config or GenerationConfig.from_model_config(files.config)
    save_generation_config(generation, files.tokenizer, files.stop_ids, folder)


def with_progress(tensors: Iterable[tuple[str, Tensor]], weights: MergedWeights) -> Iterator[tuple[str, Tensor]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("exporting", total=weights.element_count())
        for name, tensor in tensors:
            progress.advance(task, tensor.numel())
            yield name, tensor
            del tensor  # or it would still be here while the next is made


def quoted(path: Path | str) -> str:
    return shlex.quote(str(path))


def _open_for_gguf(export: Export) -> tuple[list[str], MergedWeights, PreTrainedConfig, int]:
    """Warnings, the weights, the text model's configuration, and the bytes of disk that are needed."""
    files, kind = export.files, export.dtype or "f16"
    warnings = gguf.check_gguf(files.config, files.tokenizer, files.stop_ids)
    bits = gguf_kinds.WRITTEN.get(kind) or gguf_kinds.WRITTEN["f16"] + gguf_kinds.QUANTIZED[kind]
    if kind in gguf_kinds.QUANTIZED:
        gguf_kinds.find_quantizer(kind)
    weights, config = open_merged(export)
    notes = [f"warning: {each}" for each in warnings]
    return notes, weights, config.get_text_config(), int(weights.element_count() * bits / 8)


def _write_gguf(export: Export, weights: MergedWeights, config: PreTrainedConfig, path: Path, scratch: Path) -> None:
    files, kind = export.files, export.dtype or "f16"
    wanted = {*expected_tensors(config), HEAD}
    tensors = with_progress(weights.named_tensors(lambda name: text_name(name) in wanted), weights)
    name = export.out.resolve().name.removesuffix(".gguf")
    first, first_kind = (path, kind) if kind in gguf_kinds.WRITTEN else (scratch / f"{name}.unquantized", "f16")
    gguf.write_gguf(first, config, files.tokenizer, files.stop_ids, map(_as_text, tensors), first_kind, name)
    if first != path:
        gguf_kinds.quantize_file(first, path, kind)


def _as_text(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    return text_name(item[0]), item[1]
