"""A multimodal model whose files have no towers that transformers can use, as MLX's, is opened as its text model."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tinsmith.models.files.stored_tensor import Tensors

PREFIX = "language_model."
# These have no causal class of their own. On text, their three axes of positions are one, which makes them these.
_PLAIN_TYPES = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe", "qwen2_vl_text": "qwen2"}
_PLAIN_TYPES |= {"qwen2_5_vl_text": "qwen2"}
_FROM_OUTSIDE = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def text_config(values: dict[str, Any], text_type: str) -> dict[str, Any]:
    """The config.json of the text model, whose type in transformers is `text_type`, from that of the whole."""
    outside = {key: values[key] for key in _FROM_OUTSIDE if values.get(key) is not None}
    inside = values.get("text_config") or {key: each for key, each in values.items() if key != "vision_config"}
    text = outside | {key: each for key, each in inside.items() if each is not None or key not in outside}
    if text_type in _PLAIN_TYPES:
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(text.get(key), dict):
                rope = {name: each for name, each in text[key].items() if not name.startswith("mrope")}
                text[key] = {name: "default" if each == "mrope" else each for name, each in rope.items()}
    kind = _PLAIN_TYPES.get(text_type, text_type)
    return text | {"model_type": kind, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)]}


def text_tensors(tensors: Tensors) -> Tensors:
    """Those of the text model, under its own names."""
    return {key.removeprefix(PREFIX): each for key, each in tensors.items() if key.startswith(PREFIX)}
