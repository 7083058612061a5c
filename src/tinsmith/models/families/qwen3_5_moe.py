"""Qwen3.5 with experts."""

from dataclasses import replace

from tinsmith.models.families import qwen3_5, shared
from tinsmith.models.families.spec import Family

GGUF = replace(qwen3_5.GGUF, architecture="qwen35moe", settings=(*qwen3_5.GGUF.settings, shared.experts))
MLX = replace(qwen3_5.MLX, model_type="qwen3_5_moe", stacks_experts=True)
FAMILY = Family(("qwen3_5_moe_text",), gguf=GGUF, mlx=MLX)
