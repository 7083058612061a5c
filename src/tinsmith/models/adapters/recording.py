"""Adds the record of its base to an adapter that peft or transformers saves."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tinsmith.models.adapters.folder import CONFIG, write_record
from tinsmith.models.files.provenance import provenance_of
from tinsmith.models.layer_names import has_adapter, quantized_layers
from tinsmith.nn.instances import override_methods

# The dtype that the weights had, and the scheme of each that was quantized. peft's `merge_adapter` dequantizes them.
_LOADED_AS = "_tinsmith_loaded_as"


def record_when_saved(model: nn.Module, dtype: torch.dtype) -> None:
    """An adapter that this model has or gets is saved with its record, by whichever `save_pretrained`."""
    inner = under_peft(model)
    vars(inner)[_LOADED_AS] = dtype, _schemes(inner)
    if "peft_config" in vars(inner) and hasattr(inner, "save_pretrained"):
        override_methods(inner, _recording)
    if inner is not model:
        _admit_to_training(model)
        override_methods(model, _recording)


def under_peft(model: Any) -> Any:
    """The model inside peft's wrapper, if it is in one."""
    return model.get_base_model() if _is_a(model, "PeftModel") else model


def _schemes(model: nn.Module) -> dict[str, str]:
    return {name: layer.scheme for name, layer in quantized_layers(model).items()}


def _recording(base: Any) -> dict[str, Any]:
    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        model = under_peft(self)
        dtype, schemes = vars(model)[_LOADED_AS]
        scheme = next(iter((schemes := schemes | _schemes(model)).values()), "none")
        name = known.name if (known := provenance_of(model)) else getattr(model, "name_or_path", "")
        adapters = getattr(self, "peft_config", {})
        for config in adapters.values():
            config.revision = (known and known.revision) or config.revision
        is_known = model is not self or getattr(self, "_hf_peft_config_loaded", False)
        if not is_known and list(adapters) == ["default"] and has_adapter(self) and not options.get("state_dict"):
            # transformers does not know of this adapter, and would save a model under peft's names for its layers.
            from tinsmith.models.adapters.injection import save_adapter

            Path(save_directory).mkdir(parents=True, exist_ok=True)
            return save_adapter(self, Path(save_directory), name, scheme, dtype)
        result = base.save_pretrained(self, save_directory, *arguments, **options)
        for adapter in adapters if is_known and options.get("is_main_process", True) else ():
            # peft gives each adapter but the default one a folder of its own, and transformers saves only one.
            folder = Path(save_directory, "" if adapter == "default" or model is self else adapter)
            if (folder / CONFIG).is_file():
                write_record(folder, name, scheme, dtype, model, schemes)
        return result

    return {"save_pretrained": save_pretrained}


def _is_a(module: object, name: str) -> bool:
    """peft's classes are known by their names, so that it is not imported."""
    return any(each.__name__ == name and each.__module__.startswith("peft.") for each in type(module).__mro__)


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
