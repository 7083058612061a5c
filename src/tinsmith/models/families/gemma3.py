"""Gemma 3."""

from typing import Any

from torch import Tensor

from tinsmith.models.families import shared
from tinsmith.models.families.spec import Family, Gguf, Keys, Mlx, Refusals, Tensors

_LAYERS_OF_27B = 62
REFUSALS: Refusals = shared.BIASES | {
    "its attention is not causal": lambda config: config.use_bidirectional_attention not in (None, False, "vision"),
    "llama.cpp does not scale the rotary embedding of its sliding layers": lambda config: (
        config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default") != "default"
    ),
}


def softcap_and_local_rope(config: Any) -> Keys:
    local = config.rope_parameters.get("sliding_attention")
    return {
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        "rope.freq_base_swa": local and float(local["rope_theta"]),
        "rope.local.freq_base": local and float(local["rope_theta"]),  # Ollama's name for it
    }


def _query_scale(config: Any, name: str, tensor: Tensor) -> Tensors:
    """llama.cpp guesses attention's scale from the model's size, so what is left of it goes into the queries."""
    is_27b = config.num_hidden_layers == _LAYERS_OF_27B
    guess = config.hidden_size // config.num_attention_heads if is_27b else shared.head_width(config)
    return {name: tensor * (guess / config.query_pre_attn_scalar) ** 0.5 if name.endswith("q_norm.weight") else tensor}


GGUF = Gguf(
    "gemma3",
    settings=(shared.window, softcap_and_local_rope),
    layout=(shared.norms_from_one, _query_scale),
    refusals=REFUSALS | shared.UNEVEN_LAYERS,
    activations=("gelu_pytorch_tanh",),
    slides=True,
)
MLX = Mlx(
    {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
    older_keys=lambda config: {"sliding_window_pattern": shared.first_full_layer(config)},
    vocab_size=262208,
)
FAMILY = Family(("gemma3_text",), gguf=GGUF, mlx=MLX)
