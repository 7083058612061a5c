"""`tinsmith.merge`."""

import torch
from torch import nn
from transformers import PreTrainedModel

from tinsmith.models.adapters import merging
from tinsmith.models.files.provenance import provenance_of
from tinsmith.models.saving import portable_saving, saving_with_towers
from tinsmith.nn.instances import override_methods


def merge(model: nn.Module, *, dtype: torch.dtype | None = None, in_place: bool = False) -> nn.Module:
    """Adds a model's active adapters to its weights, and dequantizes it. Each sum is formed in fp32 and rounded once.

    Args:
        model: Any module with peft's adapters or quantized layers, in peft's wrapper or not.
        dtype: Of the result's parameters: `torch.bfloat16`, `torch.float16` or `torch.float32`. None keeps each one's.
        in_place: Make no copy. `model` is then used up, and only the result may be used.

    Returns:
        A plain model, without peft's wrapper, whose parameters all require gradients. Its `save_pretrained`
        writes what mlx-lm and Ollama read too, with the towers of a multimodal base that `from_pretrained` left out.

    Raises:
        UsageError: `dtype` is another, there is nothing to merge or dequantize, or peft cannot merge the adapter.
    """
    merged = merging.merge(model, dtype=dtype, in_place=in_place)
    if isinstance(merged, PreTrainedModel):
        override_methods(merged, portable_saving)
        whole = known.config if (known := provenance_of(merged)) else None
        if whole is not None and type(whole) is not type(merged.config) and merged.can_generate():
            override_methods(merged, saving_with_towers)
    return merged
