"""Qwen2."""

from tinsmith.models.families.shared import NARROW_HEADS
from tinsmith.models.families.spec import Family, Gguf, Mlx, Reference

GGUF = Gguf("qwen2", refusals=NARROW_HEADS)
FAMILY = Family(("qwen2",), Reference("qwen2", "Qwen2"), packs=True, gguf=GGUF, mlx=Mlx({"rope_theta": 1e6}))
