"""`tinsmith.from_pretrained`."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from tinsmith import devices
from tinsmith.errors import UsageError
from tinsmith.models import causal_lm
from tinsmith.models.adapters.folder import QUANTIZATIONS, find_adapter
from tinsmith.models.adapters.recording import record_when_saved
from tinsmith.models.adapters.resizing import follow_vocab_size
from tinsmith.models.files.provenance import identify
from tinsmith.models.files.stored_weights import open_weights
from tinsmith.models.quantized import declare_quantized
from tinsmith.models.streaming import empty_model

_HUB_OPTIONS = ("revision", "token", "cache_dir")


def from_pretrained(
    location: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: str | torch.device | None = None,
    model_class: Any = transformers.AutoModelForCausalLM,
    **options: Any,
) -> PreTrainedModel:
    """A transformers model, from the Hub or from a model's, an adapter's or a run's folder, in evaluation mode.

    With `quantize`, "int8" or "nf4", each weight is packed as it is read. For an adapter, `quantize` and `dtype`
    default to those of its training. `options` are transformers': `revision`, `token` and `cache_dir`, and values
    for the configuration, such as `num_labels`.
    """
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise UsageError(f"from_pretrained: quantize must be 'int8', 'nf4', 'none' or None; got {quantize!r}")
    target, path = devices.device(device), Path(location).expanduser()
    name = next((str(each) for each in (path / "final", path) if each.is_dir()), os.fspath(location))
    adapter = find_adapter(name)
    base = name if adapter is None else adapter.base
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    config, cached_only, hub = causal_lm.open_base_config(base, adapter, **hub)
    for key, value in options.items():
        if not hasattr(config, key):
            raise UsageError(f"from_pretrained: {key} is no option of this function, and no value of the configuration")
        setattr(config, key, value)
    causal_lm.refuse_foreign_quantization(base, config)
    if adapter is not None:
        follow_vocab_size(config, adapter, model_class)
    usual: Any = (adapter and adapter.dtype) or config.dtype or torch.float32
    empty = empty_model(model_class, config, _dtype(dtype) or usual)
    with causal_lm.loading(base):
        stored = open_weights(base, config, cached_only=cached_only, **hub)
    model = causal_lm.fill_model(empty, stored, base, identify(base, stored, config), adapter, target, quantize)
    record_when_saved(model, (adapter and adapter.dtype) or model.dtype)
    declare_quantized(model)
    for owner in (name, base) if model.can_generate() else ():
        if (generation := causal_lm.open_generation_config(owner, cached_only=cached_only, **hub)) is not None:
            model.generation_config = generation
            break
    return model


def _dtype(asked: torch.dtype | str | None) -> torch.dtype | None:
    """transformers also takes "auto", and a dtype's name."""
    found = getattr(torch, asked, asked) if isinstance(asked, str) else asked
    if found not in (None, "auto") and not isinstance(found, torch.dtype):
        raise UsageError(f"from_pretrained: dtype must be one of torch's, its name or 'auto'; got {asked!r}")
    return found if isinstance(found, torch.dtype) else None
