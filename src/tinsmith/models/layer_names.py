"""The names of a model's layers, which differ under peft, and between a multimodal model and its text-only class.

Qwen3.5's text is trained as `model.layers`, and the class in its config.json has `model.language_model.layers`.
"""

import re
from collections.abc import Callable

from torch import nn

from tinsmith.nn.quantized import QuantizedLinear

_TEXT_PART = re.compile(r"(?<![^.])language_model\.")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?![^.])")


def unwrapped(name: str) -> str:
    """The name without what peft's layers put into that of the layer under them."""
    return _WRAPPERS.sub("", name)


def text_name(name: str) -> str:
    """The name in the class that has only the text part."""
    return _TEXT_PART.sub("", name)


def renamer(model: nn.Module) -> Callable[[str], str]:
    """From the name of a layer, or of anything in it, in either class, to the name that it has in this model."""
    by_short_name = {text_name(name): name for name, _ in model.named_modules(remove_duplicate=False)}

    def rename(name: str) -> str:
        parts = text_name(name).split(".")
        for count in range(len(parts), 0, -1):
            if (found := by_short_name.get(".".join(parts[:count]))) is not None:
                return ".".join([found, *parts[count:]])
        return name

    return rename


def has_adapter(model: nn.Module) -> bool:
    """Whether any of peft's layers is in it. They are told without importing peft."""
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    """By the names that their weights have without an adapter."""
    layers = model.named_modules()
    return {f"{unwrapped(name)}.weight": layer for name, layer in layers if isinstance(layer, QuantizedLinear)}
