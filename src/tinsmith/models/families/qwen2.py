"""Qwen2."""

from tinsmith.models.families.shared import HEADS_MUST_FILL_WIDTH
from tinsmith.models.families.spec import Family, Gguf, Mlx

GGUF = Gguf("qwen2", refusals=HEADS_MUST_FILL_WIDTH)
FAMILY = Family(("qwen2",), gguf=GGUF, mlx=Mlx({"rope_theta": 1e6}))
