"""Mistral, which llama.cpp and mlx-lm run as a Llama."""

from tinsmith.models.families import llama
from tinsmith.models.families.spec import Family

FAMILY = Family(("mistral",), gguf=llama.GGUF, mlx=llama.FAMILY.mlx)
