"""Qwen3-VL. On text its three axes of positions are one, which makes it a Qwen3."""

from typing import Any

from tinsmith.models.families import qwen3
from tinsmith.models.families.spec import Family, Keys, Mlx


def _older_keys(config: Any) -> Keys:
    """Those for RoPE are for mlx-vlm."""
    rope = dict(config.rope_parameters)
    is_tied = getattr(config, "tie_word_embeddings", False)
    return {"tie_word_embeddings": is_tied, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}


MLX = Mlx(reads_rope_parameters=True, older_keys=_older_keys)
FAMILY = Family(("qwen3_vl_text",), gguf=qwen3.GGUF, mlx=MLX)
