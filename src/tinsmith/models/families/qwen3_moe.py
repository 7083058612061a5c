"""Qwen3 with experts."""

from tinsmith.models.families.qwen3 import ollama_parser
from tinsmith.models.families.shared import BIASES, experts, other_routing, stacked_experts
from tinsmith.models.families.spec import Family, Gguf, Mlx

_REFUSALS = BIASES | other_routing(normalized=True)
GGUF = Gguf("qwen3moe", (experts,), (stacked_experts,), refusals=_REFUSALS, ollama=ollama_parser)
MLX = Mlx(scales_rope=False, older_keys=lambda config: {"num_experts": config.num_experts})
FAMILY = Family(("qwen3_moe",), gguf=GGUF, mlx=MLX)
