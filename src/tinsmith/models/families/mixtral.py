"""Mixtral."""

from tinsmith.models.families import llama
from tinsmith.models.families.shared import experts, stacked_experts
from tinsmith.models.families.spec import Family, Gguf, Mlx

GGUF = Gguf("llama", (experts,), (*llama.GGUF.layout, stacked_experts), rope_types=llama.GGUF.rope_types)
FAMILY = Family(("mixtral",), gguf=GGUF, mlx=Mlx({"rope_theta": 1e6}, scales_rope=False))
