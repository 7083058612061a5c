"""Qwen2 with experts."""

from tinsmith.models.families.shared import HEADS_MUST_FILL_WIDTH, experts, other_routing, stacked_experts
from tinsmith.models.families.spec import Family, Gguf, Mlx

_REFUSALS = HEADS_MUST_FILL_WIDTH | other_routing(normalized=False)
GGUF = Gguf("qwen2moe", (experts,), (stacked_experts,), refusals=_REFUSALS, can_tie=False)
FAMILY = Family(("qwen2_moe",), gguf=GGUF, mlx=Mlx({"rope_theta": 1e6}, scales_rope=False))
