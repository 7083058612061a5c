"""A result for mlx-lm: an adapter where that on its base is the trained model, and otherwise the merged model."""

import itertools
import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from tinsmith.export.destination import writing
from tinsmith.export.language import DTYPES, Export, open_merged, quoted, with_progress, write_generation_config
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.models.adapters.injection import read_adapter
from tinsmith.models.families import family_of
from tinsmith.models.families.spec import Mlx
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.shards import write_shards
from tinsmith.models.files.small_files import is_same_tokenizer, with_older_rope_keys
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.models.layer_names import text_name
from tinsmith.models.opening import (
    ModelFiles,
    ModelUnavailableError,
    open_generation_config,
    open_tokenizer,
    stop_ids_of,
)

_LORA_KEY = re.compile(r"(model\.layers\.\d+\.(?:self_attn|linear_attn|mlp)\.[\w.]+)\.lora_([AB])\.weight")


def export_mlx(export: Export) -> list[str]:
    """Writes a folder for mlx-lm. Returns notes for the user."""
    files = export.files
    weights, config = open_merged(export)
    small_files, text = files.small_files(), config.get_text_config()
    spec = family_of(text.model_type).mlx or Mlx()
    if files.adapter is not None and export.dtype is None and export.quantize == "none":
        converted = _as_adapter(files, files.adapter, spec) if _runs_base_right(files, small_files.config) else None
        if converted is not None:
            settings, tensors = converted
            with writing(export.out, sum(each.nbytes for each in tensors.values()), is_folder=True) as folder:
                save_tensors(tensors, folder / "adapters.safetensors")
                write_json(folder / "adapter_config.json", settings)
            # mlx-lm's command takes no revision, so a base from the Hub is named by its commit's folder in the cache.
            base = quoted(files.stored_weights().paths[0].parent)
            return [
                f"it is an adapter; run it with: mlx_lm.generate --model {base} --adapter-path {quoted(export.out)}"
            ]
    dtype = None if export.dtype is None else DTYPES[export.dtype]
    with writing(export.out, size := weights.size(dtype), is_folder=True) as folder:
        merged = with_progress(weights.tensors(dtype), weights)
        write_shards(folder, itertools.starmap(spec.layout, merged) if spec.layout else merged, size)
        values = small_files.config_for(config, dtype)
        small_files.write(folder, values, files.tokenizer)
        write_json(folder / "config.json", _readable(values, text, spec))
        write_generation_config(files, folder)
    notes = [f"it is a whole model; run it with: mlx_lm.generate --model {quoted(export.out)}"]
    if family_of(text.model_type).mlx is None:
        notes.insert(0, f"warning: the type {text.model_type} is not tested in mlx-lm, which may not load it")
    if _is_longrope(rope := getattr(text, "rope_parameters", None)):
        length = rope["original_max_position_embeddings"]
        notes.insert(
            0, f"warning: mlx-lm takes one set of LongRoPE factors, and gets those for up to {length:,} tokens"
        )
    return notes


def _is_longrope(rope: Any) -> bool:
    return "short_factor" in (rope or {})


def _readable(values: dict[str, Any], text: Any, spec: Mlx) -> dict[str, Any]:
    """config.json, with all that mlx-lm needs to build the same model."""
    if "text_config" in values:
        inner = _readable(values["text_config"], text, replace(spec, model_type=None))
        if values.get("vocab_size", spec.vocab_size) not in (None, text.vocab_size):
            values = values | {"vocab_size": text.vocab_size}
        return values | {"text_config": inner}
    values = spec.older_keys(text) | (values if spec.reads_rope_parameters else with_older_rope_keys(values))
    for key in ("rope_scaling", "rope_parameters"):  # at any length, mlx-lm takes the long factors
        if _is_longrope(rope := values.get(key)):
            values[key] = rope | {"long_factor": rope["short_factor"]}
    return values | ({"model_type": spec.model_type} if spec.model_type else {})


def _runs_base_right(files: ModelFiles, values: dict[str, Any]) -> bool:
    """With an adapter, mlx-lm takes the configuration, the weights, the template and the stop tokens from the base."""
    text = files.config.get_text_config()
    if (spec := family_of(text.model_type).mlx) is None or spec.layout:
        return False
    needed = _readable(values, text, spec)
    if needed.get("vocab_size") != values.get("vocab_size"):
        return False
    present, needed = values.get("text_config", values), needed.get("text_config", needed)
    if any((spec.assumed | present).get(key) != value for key, value in needed.items()):
        return False
    stored = files.stored_weights()
    if stored.quantized or not all(path.name.startswith("model") for path in stored.paths):
        return False
    try:
        tokenizer = open_tokenizer(files.repository, files.config)
    except ModelUnavailableError:
        return False
    stops = stop_ids_of(files.config, open_generation_config(files.repository))
    return is_same_tokenizer(tokenizer, files.tokenizer) and set(files.stop_ids) <= {*stops, tokenizer.eos_token_id}


def _as_adapter(files: ModelFiles, adapter: SavedAdapter, spec: Mlx) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """mlx-lm's settings and tensors. None unless this is plain LoRA of one scale, in the text model's blocks."""
    config, tensors = read_adapter(adapter)
    if adapter.method != "lora" or config.rank_pattern or config.alpha_pattern:
        return None
    text = files.config.get_text_config()
    is_wrapped = text is not files.config or spec.model_type
    converted = {}
    for key, tensor in tensors.items():
        if match := _LORA_KEY.fullmatch(text_name(key)):
            name = f"{'language_model.' if is_wrapped else ''}{match[1]}.lora_{match[2].lower()}"
            converted[name] = tensor.t().contiguous()
        elif ".lora_" not in key or tensors.get(key.replace("lora_A", "lora_B"), tensor).any():
            return None  # what passes never trained, as on a vision tower
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    layers = sorted({name.rpartition(".")[0] for name in converted})
    parameters = {"rank": config.r, "scale": scale, "dropout": 0.0, "keys": layers}
    settings = {"model": adapter.base, "fine_tune_type": "lora", "num_layers": text.num_hidden_layers}
    return (settings | {"lora_parameters": parameters}, converted) if converted else None
