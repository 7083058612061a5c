"""Mistral, which llama.cpp and mlx-lm run as a Llama."""

from tinsmith.models.families import llama
from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("mistral",), Reference("mistral", "Mistral"), packs=True, gguf=llama.GGUF, mlx=llama.FAMILY.mlx)
