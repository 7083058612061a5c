"""Llama."""

from tinsmith.models.families.shared import neighbouring_pairs
from tinsmith.models.families.spec import Family, Gguf, Mlx, Reference

GGUF = Gguf("llama", layout=(neighbouring_pairs,), rope_types=("default", "linear", "yarn", "llama3"))
FAMILY = Family(("llama",), Reference("llama", "Llama"), packs=True, gguf=GGUF, mlx=Mlx({"rope_theta": 1e4}))
