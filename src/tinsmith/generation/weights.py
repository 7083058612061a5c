"""Lays a model's weights out for decoding. It can then no longer be trained or saved."""

import copy
from typing import Any

import torch
from torch import nn

from tinsmith.generation.head import quantize_head
from tinsmith.generation.matmuls import join_siblings
from tinsmith.models.patching import patch
from tinsmith.nn.quantized import is_conv1d
from tinsmith.nn.streamed import StreamedWeight
from tinsmith.nn.weight_stream import stream_of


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
    head, stream = model.get_output_embeddings(), stream_of(model)
    for name, layer in list(model.named_modules()):
        base = layer._modules.get("base_layer")
        is_linear = type(layer).__name__ == "Linear" and (type(base) is nn.Linear or is_conv1d(base))
        if is_linear and layer is not head and {"lora_A", "lokr_w1"} & layer._modules.keys():
            from tinsmith.models.merging import fold  # peft takes seconds to import

            streams = stream is not None and isinstance(base.weight, StreamedWeight)
            model.set_submodule(name, _folded_when_read(layer, stream) if streams else fold(layer))


def _folded_when_read(layer: Any, stream: Any) -> Any:
    """The layer under the adapter. Folding it again for each token takes less time than reading it does."""
    from tinsmith.models.merging import fold

    base, unmerged = layer.base_layer, copy.deepcopy(layer)

    @torch.no_grad()
    def fold_in() -> None:
        with_weight = copy.deepcopy(unmerged, {id(unmerged.base_layer.weight): base.weight})
        for name, merged in fold(with_weight).named_parameters():
            base.get_parameter(name).copy_(merged)

    stream.after_reading(base, fold_in)
    return base
