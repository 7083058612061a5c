"""Lays a model's weights out for decoding. It can then no longer be trained or saved."""

from typing import Any

from torch import nn

from tinsmith.generation.head import quantize_head
from tinsmith.generation.matmuls import join_siblings
from tinsmith.models.patching import patch
from tinsmith.nn.quantized import is_conv1d


def prepare_for_decoding(model: Any, *, quantizes_head: bool = False) -> None:
    """Merges adapters into floating-point weights, patches the model, and joins its small matmuls."""
    _merge_adapters(model)
    patch(model)
    if model.device.type != "cpu":
        join_siblings(model)
    if quantizes_head:
        quantize_head(model)


def _merge_adapters(model: Any) -> None:
    """As `export` does. Quantizing a sum would round the adapter away, and a tied layer would need a copy."""
    head = model.get_output_embeddings()
    for name, layer in list(model.named_modules()):
        base = layer._modules.get("base_layer")
        is_linear = type(layer).__name__ == "Linear" and (type(base) is nn.Linear or is_conv1d(base))
        if is_linear and layer is not head and {"lora_A", "lokr_w1"} & layer._modules.keys():
            from tinsmith.models.merging import fold  # peft takes seconds to import

            model.set_submodule(name, fold(layer))
