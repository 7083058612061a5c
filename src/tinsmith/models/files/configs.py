"""A model's configuration as the rest of Tinsmith sees it: that of floating-point weights, however they are stored."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from tinsmith.models.files.folders import read_json
from tinsmith.models.files.formats import mlx_layout, text_part
from tinsmith.models.files.formats.published import Published, format_of, says_quantized
from tinsmith.models.files.hub import Repository


def config_from(values: dict[str, Any]) -> PreTrainedConfig:
    """What `AutoConfig` makes of a config.json with these values, which are left as they are."""
    values = PreTrainedConfig._decode_special_floats(values)  # JSON has no infinity, which Mamba's time steps reach
    if values["model_type"] == "mistral" and "layer_types" in values:
        values["model_type"] = "ministral"
    if _has_false_tie(values):
        values["tie_word_embeddings"] = values["text_config"].get("tie_word_embeddings", False)
    config: PreTrainedConfig = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    return config


def plain_config(
    repository: Repository, config: PreTrainedConfig, values: dict[str, Any] | None = None
) -> tuple[PreTrainedConfig, Published]:
    """The configuration of the dequantized model, and the format of its files. No weights are fetched.

    `values` are those that `config` was made from, if not those of the repository's config.json.

    Raises:
        UsageError: The format has no reader.
    """
    is_multimodal = "text_config" in config.sub_configs
    if not is_multimodal and not says_quantized(config):
        return config, Published()
    if values is None:
        values = read_json(repository.fetch_optional(CONFIG_NAME) or Path(repository.name, CONFIG_NAME))
    published = format_of(values)
    if is_multimodal and (published.library == "MLX" or _has_only_text(repository)):
        published = replace(published, text_type=config.get_text_config().model_type)
    if (plain := published.plain_config(values)) != values or _has_false_tie(values):
        config = config_from(plain)
        config.name_or_path = repository.name
    if published.library == "MLX":
        mlx_layout.check_known(config.model_type)
    return config, published


def _has_false_tie(values: dict[str, Any]) -> bool:
    """Mistral Small does not mention ties, and has a head of its own. transformers would assume that it has none."""
    return values["model_type"] == "mistral3" and "tie_word_embeddings" not in values and "text_config" in values


def _has_only_text(repository: Repository) -> bool:
    """mlx-lm drops the towers even where it quantizes nothing, and always writes an index."""
    index = None if Path(repository.name).is_file() else repository.fetch_optional(SAFE_WEIGHTS_INDEX_NAME)
    keys = read_json(index).get("weight_map") if index else None
    return bool(keys) and all(key.startswith(text_part.PREFIX) for key in keys or ())
