"""A transformers model as llama.cpp knows it: its settings, and the names and layout of its tensors.

`config` is that of the text model throughout.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tinsmith.export.gguf_file import NoGgufError
from tinsmith.models.families import FAMILIES, family_of
from tinsmith.models.families.shared import head_width
from tinsmith.models.families.spec import Gguf, Keys, Tensors

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

# llama.cpp has these built in.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_UNROTATED = 1e30  # divides a frequency that is to be zero


def spec_of(config: Any) -> Gguf:
    if (spec := family_of(config.model_type).gguf) is None:
        known = ", ".join(kind.removesuffix("_text") for each in FAMILIES if each.gguf for kind in each.model_types)
        raise NoGgufError(f"its type is {config.model_type}, and only {known} are supported")
    return spec


def check_architecture(config: Any) -> list[str]:
    """Refuses whatever llama.cpp would compute differently, or warns of it if it is so for the whole family."""
    spec, rope = spec_of(config), _rope(config)
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    if spec.activations and activation not in spec.activations:
        raise NoGgufError(f"its activation is {activation}, and llama.cpp would use {spec.activations[0]}")
    for reason, applies in spec.refusals.items():
        if applies(config):
            raise NoGgufError(reason)
    yarn = _YARN_DEFAULTS if rope["rope_type"] == "yarn" else {}
    unusual = {key for key, default in yarn.items() if rope.get(key) not in (None, default)} - {*spec.own_yarn}
    width_fits = spec.partial_rope or rope.get("partial_rotary_factor", 1) == 1 or rope["rope_type"] == "proportional"
    if rope["rope_type"] not in spec.rope_types or unusual - {*spec.ignored_yarn} or not width_fits:
        raise NoGgufError(f"llama.cpp has no equal of its rotary embedding, {rope}")
    return [f"llama.cpp ignores YaRN's {key}={rope[key]}, so its logits differ a little" for key in unusual]


def settings(config: Any) -> Keys:
    spec, width, rope = spec_of(config), head_width(config), _rope(config)
    # Where llama.cpp slides no window, that makes no difference up to the window's length.
    window = not spec.slides and getattr(config, "sliding_window", None)
    is_cut = window and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    context = config.max_position_embeddings
    found = {
        "context_length": min(context, window) if is_cut else context,
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.per_layer_config[0].num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(getattr(config, "rms_norm_eps", None) or config.norm_eps),
        "rope.dimension_count": int(width * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    original = rope.get("original_max_position_embeddings") or context
    if rope["rope_type"] in ("linear", "yarn"):
        found["rope.scaling.type"] = rope["rope_type"]
        found["rope.scaling.factor"] = float(rope.get("factor") or context / original)
    if rope["rope_type"] in ("yarn", "longrope"):
        found["rope.scaling.original_context_length"] = original
    if rope["rope_type"] == "longrope":
        found["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
    for more in spec.settings:
        found |= more(config)
    return {key: value for key, value in found.items() if value is not None}


def expected_tensors(config: Any) -> Tensors:
    """On the meta device, under transformers' names. A tied head has no entry."""
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            tensors = dict(transformers.AutoModelForCausalLM.from_config(config).state_dict())
        else:  # a text model that has a head only inside its multimodal model
            tensors = dict(transformers.AutoModel.from_config(config).state_dict(prefix="model."))
            tensors[HEAD] = tensors[EMBEDDING]
    if config.tie_word_embeddings:
        del tensors[HEAD]
    return tensors


def rope_tensors(config: Any) -> Tensors:
    """What each frequency is divided by."""
    rope = _rope(config)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    scaled = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)[0].double()
    plain = rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
    return {"rope_freqs.weight": (plain / scaled).clamp(max=_UNROTATED).float()}


def arranged(config: Any, name: str, tensor: Tensor) -> Tensors:
    """What one of transformers' tensors becomes."""
    spec, tensors = spec_of(config), {name: tensor}
    if name == EMBEDDING and config.tie_word_embeddings and not spec.can_tie:
        tensors[HEAD] = tensor
    for step in spec.layout:
        tensors = {new: made for old, each in tensors.items() for new, made in step(config, old, each).items()}
    return tensors


def _rope(config: Any) -> dict[str, Any]:
    """Of the layers with full attention."""
    return dict(config.rope_parameters.get("full_attention") or config.rope_parameters)
