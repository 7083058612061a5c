"""Exports a causal language model, with its adapter if it has one, for transformers or for llama.cpp."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from tinsmith.errors import UsageError
from tinsmith.export.destination import writing
from tinsmith.export.merged import MergedWeights
from tinsmith.export.shards import write_shards
from tinsmith.integrations import causal_lm
from tinsmith.integrations.causal_lm import ModelFiles
from tinsmith.integrations.merging import untie
from tinsmith.integrations.messages import some_of
from tinsmith.integrations.stored_weights import locate_keys
from tinsmith.integrations.streaming import empty_model, names_by_tensor

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_GGUF_BYTES_PER_WEIGHT = {"f16": 2, "q8_0": 34 / 32}


def export_model(files: ModelFiles, out: Path, dtype_name: str | None, device: torch.device) -> None:
    """A folder for transformers: in bf16 by default, or in fp16 if that is what the model came in."""
    usual = torch.float16 if files.config.dtype == torch.float16 else torch.bfloat16
    dtype = usual if dtype_name is None else DTYPES[dtype_name]
    weights, config = _open_weights(files, device)
    size = weights.element_count() * dtype.itemsize
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    generation = files.generation_config or GenerationConfig.from_model_config(config)
    with writing(out, size, is_folder=True) as folder:
        write_shards(folder, _with_progress(weights.tensors(dtype), weights.element_count()), size)
        config.save_pretrained(folder)
        causal_lm.stopping_config(generation, files.tokenizer, files.stop_ids).save_pretrained(folder)
        files.tokenizer.save_pretrained(folder)


def export_gguf(files: ModelFiles, out: Path, kind: str, device: torch.device) -> None:
    from tinsmith.export import gguf  # an extra

    gguf.check_gguf(files.config, files.tokenizer)
    weights, config = _open_weights(files, device)
    count = weights.element_count()
    with writing(out, int(count * _GGUF_BYTES_PER_WEIGHT[kind]), is_folder=False) as path:
        tensors = _with_progress(weights.tensors(torch.float32, as_stored=False), count)
        gguf.write_gguf(path, config, files.tokenizer, files.stop_ids, tensors, kind)


def _open_weights(files: ModelFiles, device: torch.device) -> tuple[MergedWeights, PreTrainedConfig]:
    """And the configuration that describes them."""
    empty = empty_model(AutoModelForCausalLM, files.config, torch.float32)
    stored = causal_lm.stored_weights(files)
    names = locate_keys(empty, stored.shapes)
    aliases = names_by_tensor(empty)
    found = {alias for name in names.values() for alias in aliases.get(name, ())}
    # Where some keys have no name, transformers may yet make the missing weights out of those.
    if (missing := dict(empty.named_parameters()).keys() - found) and len(names) == len(stored.shapes):
        raise UsageError(f"{files.base or files.location} lacks weights ({some_of(missing)}); restore its files")
    weights = MergedWeights(empty, stored, names, files.adapter, device)
    config = copy.deepcopy(files.config)
    vars(config).pop("transformers_weights", None)
    if weights.breaks_ties:
        untie(config)
    return weights, config


def _with_progress(tensors: Iterable[tuple[str, Tensor]], count: int) -> Iterator[tuple[str, Tensor]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("exporting", total=count)
        for name, tensor in tensors:
            progress.advance(task, tensor.numel())
            yield name, tensor
