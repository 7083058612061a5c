"""Gemma 4, whose layers differ in the width and the number of their heads."""

from typing import Any

from tinsmith.models.families import gemma3, shared
from tinsmith.models.families.spec import Family, Gguf, Keys, Mlx

_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


def _per_layer_width(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def _layers(config: Any) -> Keys:
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    wide, narrow = layers[-1].head_dim, layers[slides.index(True) if any(slides) else 0].head_dim
    own_keys = len(layers) - config.num_kv_shared_layers
    doubled = [config.use_double_wide_mlp and index >= own_keys > 0 for index in range(len(layers))]
    return (shared.experts(config) if getattr(config, "enable_moe_block", False) else {}) | {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [config.intermediate_size * (2 if each else 1) for each in doubled],
        "embedding_length_per_layer_input": _per_layer_width(config),
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), wide),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), narrow),
    }


def _global_heads(config: Any) -> Keys:
    last = config.per_layer_config[config.num_hidden_layers - 1]
    heads = {"num_global_key_value_heads": last.num_key_value_heads} if config.attention_k_eq_v else {}
    return {"global_head_dim": last.head_dim} | heads


def _ollama(prompt: str) -> dict[str, str]:
    """Ollama never runs a template for this family. Left alone, it picks a renderer by size, and turns thinking on."""
    is_large = prompt.endswith("<channel|>")  # their prompt ends in empty reasoning, unless they are to think
    parser = "gemma4" if "<|think|>" in prompt else "gemma4-no-thinking"
    return {"RENDERER": "gemma4-large" if is_large else "gemma4-small", "PARSER": parser}


GGUF = Gguf(
    "gemma4",
    settings=(gemma3.softcap_and_local_rope, _layers),
    names={
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    },
    refusals={
        **gemma3.REFUSALS,
        "its per-layer embeddings are for another number of tokens than its own": lambda config: (
            _per_layer_width(config) and config.vocab_size_per_layer_input != config.vocab_size
        ),
    },
    activations=("gelu_pytorch_tanh",),
    rope_types=("proportional",),
    slides=True,
    tokenizer="gemma4",
    shown_tokens=_SHOWN,
    ollama=_ollama,
)
MLX = Mlx({"global_head_dim": 512}, reads_rope_parameters=True, older_keys=_global_heads, vocab_size=262144)
FAMILY = Family(("gemma4_text",), gguf=GGUF, mlx=MLX)
