"""The names of a model's layers, which differ under peft, and between a multimodal model and its text-only class.

Qwen3.5's text is trained as `model.layers`, and the class in its config.json has `model.language_model.layers`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from torch import nn

from tinsmith.nn.quantization import quantized_parts
from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.nn.quantized_experts import Stack

# In place of a list of the weights to quantize: those of the time when experts were not, and some routers were.
EVERY_LINEAR_LAYER = ("*.weight",)

_Value = TypeVar("_Value")
_TEXT_PART = re.compile(r"(?<![^.])language_model\.|(?<=^model\.)text_model\.")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?![^.])")


def unwrapped(name: str) -> str:
    """The name without what peft's layers put into that of the layer under them."""
    return _WRAPPERS.sub("", name)


def text_name(name: str) -> str:
    """The name in the class that has only the text part."""
    return _TEXT_PART.sub("", name)


def listed(weights: Mapping[str, _Value], only: Collection[str] | None) -> dict[str, _Value]:
    """Those of the named weights that `only` names, in either class. None names all."""
    if only == EVERY_LINEAR_LAYER:
        return {name: each for name, each in weights.items() if name.endswith(".weight")}
    wanted = set(map(text_name, weights if only is None else only))
    return {name: each for name, each in weights.items() if text_name(name) in wanted}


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


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear | Stack]:
    """The linear layers and the stacks of experts, by the names that their weights have without an adapter."""
    parts = ((name, quantized_parts(module)) for name, module in model.named_modules())
    return {f"{unwrapped(name)}.{key}": part for name, own in parts for key, part in own.items()}
