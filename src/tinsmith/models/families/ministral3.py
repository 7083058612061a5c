"""Ministral 3 and Devstral 2: a Llama whose queries grow with their position."""

from typing import Any

from tinsmith.models.families import llama
from tinsmith.models.families.spec import Family, Gguf, Keys, Mlx


def _long_context(config: Any) -> Keys:
    rope = config.rope_parameters
    has_ratio = rope.get("mscale") and rope.get("mscale_all_dim")  # transformers ignores either without the other
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": float(rope["mscale_all_dim"]) if has_ratio else None,
    }


GGUF = Gguf(
    "mistral3",
    settings=(_long_context,),
    layout=llama.GGUF.layout,
    refusals={"llama.cpp takes YaRN's mscale to be 1": lambda config: config.rope_parameters.get("mscale", 1) != 1},
    own_yarn=("mscale",),
)
FAMILY = Family(("ministral3",), gguf=GGUF, mlx=Mlx(reads_rope_parameters=True))
