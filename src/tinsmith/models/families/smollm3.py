"""SmolLM3: a Llama with no rotary embedding in every fourth layer."""

from typing import Any

from tinsmith.models.families import llama
from tinsmith.models.families.spec import Family, Gguf, Refusals

_PERIOD = 4


def _rotates_other_layers(config: Any) -> bool:
    layers = range(config.num_hidden_layers)
    return any(bool(config.no_rope_layers[index]) != bool((index + 1) % _PERIOD) for index in layers)


_REFUSALS: Refusals = {
    "llama.cpp leaves the rotary embedding out of every fourth layer, and no other": _rotates_other_layers
}
FAMILY = Family(("smollm3",), gguf=Gguf("smollm3", layout=llama.GGUF.layout, refusals=_REFUSALS), mlx=llama.FAMILY.mlx)
