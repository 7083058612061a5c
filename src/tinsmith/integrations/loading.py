"""`tinsmith.from_pretrained`."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from tinsmith import devices
from tinsmith.errors import UsageError
from tinsmith.integrations import causal_lm
from tinsmith.integrations.adapter_folder import QUANTIZATIONS, find_adapter
from tinsmith.integrations.peft_saving import record_when_saved
from tinsmith.integrations.provenance import identify
from tinsmith.integrations.resizing import follow_vocabulary
from tinsmith.integrations.stored_weights import open_weights
from tinsmith.integrations.streaming import empty_model


def from_pretrained(
    location: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    model_class: Any = transformers.AutoModelForCausalLM,
) -> PreTrainedModel:
    """A transformers model, from the Hub or from a model's, an adapter's or a run's folder, in evaluation mode.

    With `quantize`, "int8" or "nf4", each weight is packed as it is read. For an adapter, `quantize` and `dtype`
    default to those of its training.
    """
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise UsageError(f"from_pretrained: quantize must be 'int8', 'nf4', 'none' or None; got {quantize!r}")
    target, path = devices.device(device), Path(location).expanduser()
    name = next((str(each) for each in (path / "final", path) if each.is_dir()), os.fspath(location))
    adapter = find_adapter(name)
    base = name if adapter is None else adapter.base
    config, cached_only, hub = causal_lm.open_base_config(base, adapter)
    causal_lm.refuse_foreign_quantization(base, config)
    if adapter is not None:
        follow_vocabulary(config, adapter, model_class)
    usual: Any = (adapter and adapter.dtype) or config.dtype or torch.float32
    empty = empty_model(model_class, config, dtype or usual)
    with causal_lm.loading(base):
        stored = open_weights(base, config, cached_only=cached_only, **hub)
    model = causal_lm.fill_model(empty, stored, base, identify(base, stored, config), adapter, target, quantize)
    record_when_saved(model, (adapter and adapter.dtype) or model.dtype)
    for owner in (name, base) if model.can_generate() else ():
        if (generation := causal_lm.open_generation_config(owner, cached_only=cached_only, **hub)) is not None:
            model.generation_config = generation
            break
    return model
