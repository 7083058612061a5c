"""`tinsmith.quantize`, and what transformers must know of its result: when it cannot train, and how to save it."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tinsmith.errors import UsageError
from tinsmith.models.adapters.recording import record_when_saved, under_peft
from tinsmith.models.files.provenance import identify, provenance_of, remember
from tinsmith.models.layer_names import has_adapter, quantized_layers
from tinsmith.nn import quantization
from tinsmith.nn.instances import override_methods
from tinsmith.nn.quantization import Model
from tinsmith.nn.quantized import QuantizedLinear, was_dequantized
from tinsmith.nn.quantized_experts import Stack


def quantize(model: Model, scheme: str, *, skip: Iterable[str] = ()) -> Model:
    """Quantizes the weights of a model's linear layers and experts in place, and freezes those layers.

    Args:
        model: Any module, with or without peft's adapters. Heads, routers, tied weights and adapters stay as they are.
        scheme: "int8" or "nf4".
        skip: Further modules to leave as they are, by the ends of their names, such as "mlp.down_proj".

    Returns:
        The same model.

    Raises:
        UsageError: The scheme is unknown or not the one that the model already has, a name in `skip` matches nothing,
            no layer can be quantized, or a weight is not finite. The model is then unchanged.
    """
    was_quantized = isinstance(model, nn.Module) and bool(quantized_layers(model))
    if isinstance(model, nn.Module) and not was_quantized:
        _identify(under_peft(model))
    quantization.quantize(model, scheme, skip=skip)
    if not was_quantized:
        record_when_saved(model, next(iter(quantized_layers(model).values())).weight_dtype)
        declare_quantized(under_peft(model))
    return model


def declare_quantized(model: nn.Module) -> None:
    """Does nothing to a model that is not transformers', or has no quantized layer."""
    is_theirs = any(each.__module__ == "transformers.modeling_utils" for each in type(model).__mro__)
    if is_theirs and quantized_layers(model):
        override_methods(model, _quantized_methods)


def _identify(model: Any) -> None:
    """Finds the files that transformers loaded. It keeps no commit, so one from the Hub is told by its weights."""
    name = getattr(model, "name_or_path", None)
    if provenance_of(model) is not None or not name or not hasattr(model, "config"):
        return
    from tinsmith.models.files import hub, stored_weights  # these import transformers and the Hub's client

    is_folder, own = Path(name).is_dir(), model.state_dict()
    for folder in [name] if is_folder else hub.cached_snapshots(name):
        with suppress(OSError, UsageError):
            stored = stored_weights.open_weights(hub.Repository(str(folder)), model.config)
            pairs = ((key, own[each]) for key, each in stored_weights.locate_keys(model, stored.shapes).items())
            if is_folder or all(not each.is_meta and stored.read(key).to(each).equal(each) for key, each in pairs):
                remember(model, identify(name, stored.paths))
                return


def _quantized_methods(base: Any) -> dict[str, Any]:
    def is_quantized(self: nn.Module) -> bool:
        """`Trainer` refuses such a model, of which it would train only the embeddings and the norms."""
        return bool(quantized_layers(self)) and not has_adapter(self)

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        """After a merge, the layers that had no adapter are saved dequantized too, so that anything loads the files."""
        if is_quantized(self) and any(map(was_dequantized, self.modules())):
            tensors, layers = dict(options.get("state_dict") or self.state_dict()), quantized_layers(self)
            options["state_dict"] = tensors | {key: _as_saved(layer) for key, layer in layers.items() if key in tensors}
        elif any(isinstance(each, Stack) for each in quantized_layers(self).values()) and not has_adapter(self):
            options["save_original_format"] = False  # which would cut their bytes into a tensor for each expert
        return base.save_pretrained(self, save_directory, *arguments, **options)

    # transformers refuses these two casts for a quantized model, but neither touches our quantized bytes.
    casts = {"half": nn.Module.half, "float": nn.Module.float}
    return {"is_quantized": property(is_quantized), "save_pretrained": save_pretrained, **casts}


def _as_saved(layer: QuantizedLinear | Stack) -> Tensor:
    weight = layer.dequantized().cpu()
    return weight.t().contiguous() if isinstance(layer, QuantizedLinear) and layer.was_conv1d else weight
