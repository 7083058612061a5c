"""Qwen3-VL. On text its three axes of positions are one, which makes it a Qwen3."""

from tinsmith.models.families import qwen3
from tinsmith.models.families.spec import Family, Mlx

MLX = Mlx(
    reads_rope_parameters=True,
    older_keys=lambda config: {"tie_word_embeddings": getattr(config, "tie_word_embeddings", False)},
)
FAMILY = Family(("qwen3_vl_text",), gguf=qwen3.GGUF, mlx=MLX)
