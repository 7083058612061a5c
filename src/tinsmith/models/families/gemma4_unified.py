"""Gemma 4 12B, whose text model is Gemma 4's with neither experts nor per-layer embeddings."""

from dataclasses import replace
from typing import Any

from tinsmith.models.families import gemma4
from tinsmith.models.families.spec import Family, Keys


def _older_keys(config: Any) -> Keys:
    return gemma4.MLX.older_keys(config) | {"hidden_size_per_layer_input": 0}


MLX = replace(gemma4.MLX, older_keys=_older_keys, model_type="gemma4_text")
FAMILY = Family(("gemma4_unified_text",), gguf=gemma4.GGUF, mlx=MLX)
