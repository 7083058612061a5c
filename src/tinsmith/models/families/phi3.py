"""Phi-3."""

from tinsmith.models.families.shared import HEADS_MUST_FILL_WIDTH
from tinsmith.models.families.spec import Family, Gguf, Mlx

GGUF = Gguf(
    "phi3",
    settings=(lambda config: {"attention.sliding_window": 0},),
    refusals=HEADS_MUST_FILL_WIDTH,
    rope_types=("default", "longrope"),
    partial_rope=True,
)
MLX = Mlx({"rope_theta": 1e4, "partial_rotary_factor": 1.0})
FAMILY = Family(("phi3",), gguf=GGUF, mlx=MLX)
