"""What transformers makes of a Mistral that lists its layers' types."""

from tinsmith.models.families import llama
from tinsmith.models.families.spec import Family

FAMILY = Family(("ministral",), gguf=llama.GGUF)
