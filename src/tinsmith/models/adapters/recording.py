"""`tinsmith.quantize`, and the record of its base that an adapter gets when peft or transformers saves it."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tinsmith.models.adapters.folder import CONFIG, write_record
from tinsmith.models.files.provenance import identify, provenance_of, remember
from tinsmith.models.quantized import declare_quantized
from tinsmith.nn import quantization
from tinsmith.nn.instances import override_methods
from tinsmith.nn.quantization import Model
from tinsmith.nn.quantized import QuantizedLinear

_LOADED_AS = "_tinsmith_loaded_as"  # the dtype that the weights had when they were packed


def quantize(model: Model, scheme: str, *, skip: Iterable[str] = ()) -> Model:
    """Freezes the model's linear layers and packs their weights as "int8" or "nf4", in place. Returns the model.

    Heads, tied weights and adapters are left as they are, and so are the modules named in `skip`.
    """
    was_packed = isinstance(model, nn.Module) and _first_packed(model) is not None
    quantization.quantize(model, scheme, skip=skip)
    if not was_packed and (layer := _first_packed(model)) is not None:
        inner = _under_peft(model)
        record_when_saved(inner, layer.weight_dtype)
        declare_quantized(inner)
        if inner is not model:
            _admit_to_training(model)
            override_methods(model, _recording)
        _find_files(inner)
    return model


def record_when_saved(model: nn.Module, dtype: torch.dtype) -> None:
    """An adapter that this model has or gets is saved with its record, by whichever `save_pretrained`."""
    vars(model)[_LOADED_AS] = dtype
    if "peft_config" in vars(model) and hasattr(model, "save_pretrained"):
        override_methods(model, _recording)


def _find_files(model: Any) -> None:
    """Of a model that transformers loaded from a folder. For one from the Hub, it does not keep the revision."""
    name = getattr(model, "name_or_path", None)
    if provenance_of(model) is None and name and Path(name).is_dir() and hasattr(model, "config"):
        from tinsmith.models.files.stored_weights import open_weights  # imports transformers

        with suppress(OSError):
            remember(model, identify(name, open_weights(name, model.config, cached_only=True)))


def _recording(base: Any) -> dict[str, Any]:
    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        result = base.save_pretrained(self, save_directory, *arguments, **options)
        model = _under_peft(self)
        layer, known = _first_packed(model), provenance_of(model)
        name = known.name if known else getattr(model, "name_or_path", "")
        has_adapters = model is not self or getattr(self, "_hf_peft_config_loaded", False)
        for adapter in self.peft_config if has_adapters and options.get("is_main_process", True) else ():
            # peft gives each adapter but the default one a folder of its own, and transformers saves only one.
            folder = Path(save_directory, "" if adapter == "default" or model is self else adapter)
            if (folder / CONFIG).is_file():
                write_record(folder, name, layer.scheme if layer else "none", vars(model)[_LOADED_AS], model)
        return result

    return {"save_pretrained": save_pretrained}


def _first_packed(model: nn.Module) -> QuantizedLinear | None:
    return next((layer for layer in model.modules() if isinstance(layer, QuantizedLinear)), None)


def _is_a(module: object, name: str) -> bool:
    """peft's classes are known by their names, so that it is not imported."""
    return any(each.__name__ == name and each.__module__.startswith("peft.") for each in type(module).__mro__)


def _under_peft(model: Any) -> Any:
    return model.get_base_model() if _is_a(model, "PeftModel") else model


def _admit_to_training(wrapper: nn.Module) -> None:
    """peft's wrapper would pass on what the model under it says, which cannot see a learned prompt."""
    vars(wrapper)["is_quantized"] = False


def _on_wrapping(parent: nn.Module, name: str, child: Any) -> None:
    if name == "base_model" and _is_a(parent, "PeftModel") and child is not None and _LOADED_AS in vars(child):
        _admit_to_training(parent)
    if name == "model" and _is_a(parent, "BaseTuner"):
        saver, model = child, child
    elif name == "base_model" and _is_a(parent, "PeftModel") and _is_a(child, "BaseTuner"):
        saver, model = parent, child.model
    else:
        return
    if _LOADED_AS in vars(model) and hasattr(type(saver), "save_pretrained"):
        override_methods(saver, _recording)


# peft offers no way for a model to learn that it is being wrapped. Other modules pass through this untouched.
register_module_module_registration_hook(_on_wrapping)
