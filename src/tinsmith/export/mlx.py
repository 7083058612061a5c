"""A result for mlx-lm: an adapter where that on its base is the trained model, and otherwise the merged model."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tinsmith.export.destination import writing
from tinsmith.export.language import DTYPES, Export, open_merged, quoted, with_progress, write_generation_config
from tinsmith.models import causal_lm
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.models.adapters.injection import read_adapter
from tinsmith.models.adapters.names import text_name
from tinsmith.models.causal_lm import ModelFiles
from tinsmith.models.files.shards import save_tensors, write_shards
from tinsmith.models.files.small_files import is_same_tokenizer, with_older_rope_keys, write_json

Tensors = Iterable[tuple[str, Tensor]]
_FACTOR = re.compile(r"(model\.layers\.\d+\.(?:self_attn|linear_attn|mlp)\.[\w.]+)\.lora_([AB])\.weight")


def _gpt_oss_experts(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """mlx-lm reads them only as the MXFP4 files have them, [experts, out, in]."""
    for key, tensor in tensors:
        is_stack = key.endswith(("experts.gate_up_proj", "experts.down_proj"))
        yield (f"{key}.weight", tensor.mT.contiguous()) if is_stack else (key, tensor)
        del tensor


def _expert_count(text: Any) -> dict[str, Any]:
    return {"num_experts": text.num_experts}


def _period(key: str) -> Callable[[Any], dict[str, Any]]:
    """Every so many layers, one has full attention."""
    return lambda text: {key: [*text.layer_types, "full_attention"].index("full_attention") + 1}


def _gemma4_heads(text: Any) -> dict[str, Any]:
    last = text.per_layer_config[text.num_hidden_layers - 1]
    heads = {"num_global_key_value_heads": last.num_key_value_heads} if text.attention_k_eq_v else {}
    return {"global_head_dim": last.head_dim} | heads


@dataclass(frozen=True)
class _Family:
    """mlx-lm's own model of it. A family that has no entry is exported merged, with the older keys for RoPE."""

    assumed: dict[str, Any] = field(default_factory=dict)  # what mlx-lm takes for a key that config.json lacks
    reads_rope_parameters: bool = False
    older_keys: Callable[[Any], dict[str, Any]] = lambda text: {}  # that mlx-lm needs, and transformers no longer saves
    model_type: str | None = None  # where mlx-lm knows the text model only by its multimodal model's name
    vocabulary: int | None = None  # what it takes for a multimodal model's, unless the outer configuration has one
    layout: Callable[[Tensors], Tensors] = lambda tensors: tensors


_INTERVAL = _period("full_attention_interval")
# By the `model_type` of the text model.
_FAMILIES = {
    "llama": _Family({"rope_theta": 1e4}),
    "mistral": _Family({"rope_theta": 1e4}),
    "mixtral": _Family({"rope_theta": 1e6}),
    "phi3": _Family({"rope_theta": 1e4, "partial_rotary_factor": 1.0}),
    "qwen2": _Family({"rope_theta": 1e6}),
    "qwen2_moe": _Family({"rope_theta": 1e6}),
    "qwen3": _Family(reads_rope_parameters=True),
    "qwen3_moe": _Family(older_keys=_expert_count),
    "qwen3_next": _Family({"full_attention_interval": 4}, older_keys=_INTERVAL),
    "qwen3_5_text": _Family({"full_attention_interval": 4}, True, _INTERVAL, "qwen3_5"),
    "qwen3_5_moe_text": _Family({"full_attention_interval": 4}, True, _INTERVAL, "qwen3_5_moe"),
    "gemma3_text": _Family(
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
        older_keys=_period("sliding_window_pattern"),
        vocabulary=262208,
    ),
    "gemma4_text": _Family({"global_head_dim": 512}, True, _gemma4_heads, vocabulary=262144),
    "gpt_oss": _Family({"rope_theta": 1.5e5}, layout=_gpt_oss_experts),
}


def export_mlx(export: Export) -> list[str]:
    """Returns notes for the user."""
    files = export.files
    weights, config = open_merged(export)
    small_files, text = causal_lm.small_files(files), config.get_text_config()
    family = _FAMILIES.get(text.model_type, _Family())
    if files.adapter is not None and export.dtype is None and export.quantize == "none":
        converted = _as_adapter(files, files.adapter) if _runs_base_right(files, small_files.config) else None
        if converted is not None:
            settings, tensors = converted
            with writing(export.out, sum(each.nbytes for each in tensors.values()), is_folder=True) as folder:
                save_tensors(tensors, folder / "adapters.safetensors")
                write_json(folder / "adapter_config.json", settings)
            base = quoted(files.adapter.base)
            return [
                f"it is an adapter; run it with: mlx_lm.generate --model {base} --adapter-path {quoted(export.out)}"
            ]
    dtype = None if export.dtype is None else DTYPES[export.dtype]
    with writing(export.out, size := weights.size(dtype), is_folder=True) as folder:
        write_shards(folder, family.layout(with_progress(weights.tensors(dtype), weights)), size)
        values = small_files.config_for(config, dtype)
        small_files.write(folder, values, files.tokenizer)
        write_json(folder / "config.json", _readable(values, text, family))
        write_generation_config(files, folder)
    return [f"it is a whole model; run it with: mlx_lm.generate --model {quoted(export.out)}"]


def _readable(values: dict[str, Any], text: Any, family: _Family) -> dict[str, Any]:
    """config.json, with all that mlx-lm needs to build the same model."""
    if "text_config" in values:
        inner = _readable(values["text_config"], text, replace(family, model_type=None))
        if values.get("vocab_size", family.vocabulary) not in (None, text.vocab_size):
            values = values | {"vocab_size": text.vocab_size}
        return values | {"text_config": inner}
    values = family.older_keys(text) | (values if family.reads_rope_parameters else with_older_rope_keys(values))
    return values | ({"model_type": family.model_type} if family.model_type else {})


def _runs_base_right(files: ModelFiles, values: dict[str, Any]) -> bool:
    """With an adapter, mlx-lm takes the configuration, the weights, the template and the stop tokens from the base."""
    text = files.config.get_text_config()
    if (family := _FAMILIES.get(text.model_type)) is None or family.layout is not _Family.layout:
        return False
    needed = _readable(values, text, family)
    if needed.get("vocab_size") != values.get("vocab_size"):
        return False
    present, needed = values.get("text_config", values), needed.get("text_config", needed)
    if any((family.assumed | present).get(key) != value for key, value in needed.items()):
        return False
    base, options = str(files.base), {"cached_only": files.cached_only, **files.hub}
    stored = causal_lm.stored_weights(files)
    if stored.packed or not all(path.name.startswith("model") for path in stored.paths):
        return False
    try:
        with causal_lm.loading(base):
            tokenizer = causal_lm.open_tokenizer(base, files.config, **options)
    except causal_lm.ModelUnavailableError:
        return False
    stops = causal_lm.stop_ids_of(files.config, causal_lm.open_generation_config(base, **options))
    return is_same_tokenizer(tokenizer, files.tokenizer) and set(files.stop_ids) <= {*stops, tokenizer.eos_token_id}


def _as_adapter(files: ModelFiles, adapter: SavedAdapter) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """mlx-lm's settings and tensors. None unless this is plain LoRA of one scale, in the text model's blocks."""
    config, tensors = read_adapter(adapter)
    if adapter.method != "lora" or config.rank_pattern or config.alpha_pattern:
        return None
    text = files.config.get_text_config()
    is_wrapped = text is not files.config or _FAMILIES[text.model_type].model_type
    converted = {}
    for key, tensor in tensors.items():
        if factor := _FACTOR.fullmatch(text_name(key)):
            name = f"{'language_model.' if is_wrapped else ''}{factor[1]}.lora_{factor[2].lower()}"
            converted[name] = tensor.t().contiguous()
        elif ".lora_" not in key or tensors.get(key.replace("lora_A", "lora_B"), tensor).any():
            return None  # what passes never trained, as on a vision tower
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    layers = sorted({name.rpartition(".")[0] for name in converted})
    parameters = {"rank": config.r, "scale": scale, "dropout": 0.0, "keys": layers}
    settings = {"model": adapter.base, "fine_tune_type": "lora", "num_layers": text.num_hidden_layers}
    return (settings | {"lora_parameters": parameters}, converted) if converted else None
