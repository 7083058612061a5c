"""Llama."""

from tinsmith.models.families.shared import neighbouring_pairs
from tinsmith.models.families.spec import Family, Gguf, Mlx

GGUF = Gguf("llama", layout=(neighbouring_pairs,), rope_types=("default", "linear", "yarn", "llama3"))
FAMILY = Family(("llama",), gguf=GGUF, mlx=Mlx({"rope_theta": 1e4}))
