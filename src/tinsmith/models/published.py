"""The configurations of some published models, for plans and benchmarks that need no download."""

from typing import Any

import transformers

_GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "vocab_size": 262144, "final_logit_softcapping": 30.0}

# The type of each one's text model, and where it differs from that type's defaults in transformers.
PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-9B": ("qwen3_5_text", {"max_position_embeddings": 262144}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Gemma 4 12B": (
        "gemma4_unified_text",
        {
            **_GEMMA_4,
            "hidden_size": 3840,
            "intermediate_size": 15360,
            "num_hidden_layers": 48,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
        },
    ),
    "Gemma 4 E4B": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 42,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "num_kv_shared_layers": 18,
            "hidden_size_per_layer_input": 256,
            "sliding_window": 512,
        },
    ),
}


def published_config(name: str, **changes: Any) -> transformers.PreTrainedConfig:
    """The text model's configuration, without any towers. `changes` replace its values, as `num_hidden_layers`."""
    model_type, values = PUBLISHED[name]
    config: transformers.PreTrainedConfig = transformers.AutoConfig.for_model(model_type, **values | changes)
    return config
