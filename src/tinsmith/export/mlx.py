"""A result for mlx-lm: an adapter where that on its base is the trained model, and otherwise the merged model."""

import re
import shlex
from dataclasses import replace
from typing import Any

from torch import Tensor

from tinsmith.errors import Phrase, UsageError
from tinsmith.export.destination import writing
from tinsmith.export.language import Export, open_merged, write_model
from tinsmith.models import opening
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.models.adapters.injection import read_adapter
from tinsmith.models.families import family_of
from tinsmith.models.families.spec import Mlx
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.small_files import is_same_tokenizer, older_rope_keys
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.models.layer_names import text_name
from tinsmith.models.opening import ModelFiles
from tinsmith.models.wrappers import has_sight

_ONLY_IN_MLX_VLM = ("idefics3",)
_LORA_KEY = re.compile(r"(model\.layers\.\d+\.(?:self_attn|linear_attn|mlp)\.[\w.]+)\.lora_([AB])\.weight")


def export_mlx(export: Export) -> list[str]:
    """Writes a folder for mlx-lm. Returns notes for the user."""
    files, out = export.files, shlex.quote(str(export.out))
    weights, config = open_merged(export)
    text = config.get_text_config()
    spec = family_of(text.model_type).mlx or Mlx()
    rope = getattr(text, "rope_parameters", None) or {}
    if not spec.scales_rope and (scaling := rope.get("rope_type", "default")) != "default":
        cause = f"this model's RoPE has {scaling} scaling, which mlx-lm lacks for {text.model_type} models"
        raise UsageError(cause, Phrase("export it with {format:hf}, or train on a base without that scaling"))
    is_misread = weights.rearrange_experts(stacked=spec.stacks_experts) and files.published.library != "MLX"
    adapter = files.adapter if export.dtype is None and export.quantize == "none" and not is_misread else None
    if export.learned_from_pictures:
        adapter = None  # mlx-lm cannot show it any
    is_in_mlx_lm = config.model_type not in _ONLY_IN_MLX_VLM
    if adapter and is_in_mlx_lm and _runs_base_right(export) and (converted := _as_adapter(files, adapter, spec)):
        settings, tensors = converted
        with writing(export.out, sum(each.nbytes for each in tensors.values()), is_folder=True) as folder:
            save_tensors(tensors, folder / "adapters.safetensors")
            write_json(folder / "adapter_config.json", settings)
        # mlx-lm's command takes no revision, so a base from the Hub is named by its commit's folder in the cache.
        base = shlex.quote(str(files.stored_weights().paths[0].parent))
        return [f"it is an adapter; run it with: mlx_lm.generate --model {base} --adapter-path {out}"]
    write_model(export, weights, config, spec.layout, lambda values: _readable(values, text, spec))
    notes = [f"it is a whole model; run it with: mlx_lm.generate --model {out}"] * is_in_mlx_lm
    if has_sight(config) and files.published.text_type is None:
        notes.append(f"it has its vision tower; ask about a picture with: mlx_vlm.generate --model {out} --image PATH")
    if family_of(text.model_type).mlx is None:
        notes.insert(0, f"warning: the type {text.model_type} is not tested in mlx-lm, which may not load it")
    if "short_factor" in rope:
        limit = f"up to {rope['original_max_position_embeddings']:,} tokens"
        notes.insert(0, f"warning: mlx-lm takes one set of LongRoPE factors, and gets those for {limit}")
    return notes


def _readable(values: dict[str, Any], text: Any, spec: Mlx) -> dict[str, Any]:
    """config.json, with all that mlx-lm needs to build the same model."""
    if "text_config" in values:
        inner = _readable(values["text_config"], text, replace(spec, model_type=None))
        if values.get("vocab_size", spec.vocab_size) not in (None, text.vocab_size):
            values = values | {"vocab_size": text.vocab_size}
        return values | {"text_config": inner}
    values = spec.older_keys(text) | values | _rope_keys(values, text, spec)
    for key in ("rope_scaling", "rope_parameters"):  # at any length, mlx-lm takes LongRoPE's long factors
        if "short_factor" in (rope := values.get(key) or {}):
            values[key] = rope | {"long_factor": rope["short_factor"]}
    return values | spec.changed_keys(text) | ({"model_type": spec.model_type} if spec.model_type else {})


def _rope_keys(values: dict[str, Any], text: Any, spec: Mlx) -> dict[str, Any]:
    """RoPE as transformers took it. A config.json can have both its forms, and mlx-lm would choose otherwise."""
    if not values.get("rope_parameters"):
        return {}
    older = older_rope_keys(text.rope_parameters)
    if not spec.reads_rope_parameters:
        return older
    return {"rope_parameters": text.rope_parameters} | {key: each for key, each in older.items() if values.get(key)}


def _runs_base_right(export: Export) -> bool:
    """With an adapter, mlx-lm takes the configuration, the weights, the template and the stop tokens from the base."""
    files, values, text = export.files, export.small_files.config, export.files.config.get_text_config()
    if (spec := family_of(text.model_type).mlx) is None or spec.layout or not spec.takes_adapters:
        return False
    if files.published.library not in ("", "MLX") or files.published.text_type:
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
        tokenizer = opening.open_tokenizer(files.repository, files.config)
    except opening.ModelUnavailableError:
        return False
    stops = opening.stop_ids_of(files.config, opening.open_generation_config(files.repository))
    return is_same_tokenizer(tokenizer, files.tokenizer) and set(files.stop_ids) <= {*stops, tokenizer.eos_token_id}


def _as_adapter(files: ModelFiles, adapter: SavedAdapter, spec: Mlx) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """mlx-lm's settings and tensors. None unless this is plain LoRA of one scale, in the blocks' linear layers."""
    config, tensors = read_adapter(adapter)
    if adapter.method != "lora" or config.rank_pattern or config.alpha_pattern or config.target_parameters:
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
