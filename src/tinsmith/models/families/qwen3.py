"""Qwen3."""

from tinsmith.models.families.shared import BIASES
from tinsmith.models.families.spec import Family, Gguf, Mlx


def ollama_parser(prompt: str) -> dict[str, str]:
    """From Qwen3-Coder on, a call is XML, which Ollama reads only with a built-in parser."""
    if "<function=" not in prompt:
        return {}
    return {"PARSER": "qwen3.5" if prompt.endswith("<think>\n") else "qwen3-coder"}


GGUF = Gguf("qwen3", refusals=BIASES, ollama=ollama_parser)
FAMILY = Family(("qwen3",), gguf=GGUF, mlx=Mlx(reads_rope_parameters=True))
