"""Sends a checkpoint's tensors through the readers that its format needs."""

import re
from typing import Any

import torch

from tinsmith.errors import Phrase, UsageError
from tinsmith.models.files.formats import bitsandbytes, fp8, mlx, mlx_layout, mxfp4, text_part
from tinsmith.models.files.formats.published import Published
from tinsmith.models.files.stored_tensor import Tensors

_PARTS = re.compile(
    r"\.(?:qweight|SCB|weight_packed|weight_scale|weight\.absmax|weight\.quant_state\.\w+)$|_scale_inv$|proj_(?:blocks|scales)$"
)
_PACKED = (torch.int8, torch.uint32, torch.int32)


def plain_tensors(tensors: Tensors, published: Published, config: Any, *, saved_by_mlx: bool) -> Tensors:
    """As floats, under the names and in the shapes that transformers publishes for the model of `config`.

    Raises:
        UsageError: The files do not agree with config.json, or with themselves.
    """
    dtype, settings = getattr(config, "dtype", None) or torch.bfloat16, published.settings
    if published.library == "bitsandbytes":
        bitsandbytes.decode(tensors, dtype)
        if config.model_type == "gpt_oss":
            bitsandbytes.stack_linear_experts(tensors)
    elif published.library == "MXFP4":
        mxfp4.decode(tensors, dtype)
    elif published.library == "FP8":
        fp8.decode(tensors, dtype, settings["weight_block_size"])
    elif published.library == "MLX":
        mlx.decode(tensors, dtype, settings)
    if published.text_type is not None:
        tensors = text_part.text_tensors(tensors)
    _refuse_leftovers(tensors, published)
    if saved_by_mlx or published.library == "MLX":
        if "text_config" in config.sub_configs:
            cause = "it was converted for MLX without quantizing, and Tinsmith cannot undo what that does to its towers"
            raise UsageError(cause, Phrase("give {model} the original, which is as large"))
        mlx_layout.restore(tensors, config.model_type)
    return tensors


def _refuse_leftovers(tensors: Tensors, published: Published) -> None:
    """transformers would cast the codes to floats and pass over their scales, or a result would carry them along."""
    for key, each in tensors.items():
        is_packed = each.dtype in _PACKED or (each.dtype == torch.uint8 and len(each.shape) > 1)
        if _PARTS.search(key) or (key.endswith(".weight") and is_packed):
            says = f"says {published}, which that is not" if published.library else "does not say how"
            cause = f"{key} is part of a quantized weight, but config.json {says}"
            raise UsageError(cause, Phrase("fetch the model again, or give {model} the 16- or 32-bit original"))
