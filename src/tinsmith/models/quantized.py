"""Tells transformers what it must know of a model with packed layers: when it cannot train, and how to save it."""

import functools
from typing import Any

from torch import Tensor, nn

from tinsmith.nn.instances import override_methods
from tinsmith.nn.quantized import QuantizedLinear, was_dequantized


def declare_quantized(model: nn.Module) -> None:
    """Does nothing to a model that is not transformers', or has no packed layer."""
    is_theirs = any(each.__module__ == "transformers.modeling_utils" for each in type(model).__mro__)
    if is_theirs and _packed_layers(model):
        override_methods(model, _packed)


def _packed_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


def _has_adapter(model: nn.Module) -> bool:
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


def _packed(base: Any) -> dict[str, Any]:
    def is_quantized(self: nn.Module) -> bool:
        """`Trainer` refuses such a model, of which it would train only the embeddings and the norms."""
        return bool(_packed_layers(self)) and not _has_adapter(self)

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        """After a merge, the layers that had no adapter are saved dequantized too, so that anything loads the files."""
        if is_quantized(self) and any(map(was_dequantized, self.modules())):
            tensors = dict(options.get("state_dict") or self.state_dict())
            layers = {f"{name}.weight": layer for name, layer in _packed_layers(self).items()}
            options["state_dict"] = tensors | {key: _as_saved(layer) for key, layer in layers.items() if key in tensors}
        return base.save_pretrained(self, save_directory, *arguments, **options)

    # transformers refuses these two casts for a quantized model, but none touches our packed bytes.
    casts = {"half": nn.Module.half, "float": nn.Module.float}
    return {"is_quantized": property(is_quantized), "save_pretrained": save_pretrained, **casts}


def _as_saved(layer: QuantizedLinear) -> Tensor:
    weight = layer.dequantized().cpu()
    return weight.t().contiguous() if layer.was_conv1d else weight
