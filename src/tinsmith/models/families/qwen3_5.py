"""Qwen3.5, which has Qwen3-Next's gated delta layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tinsmith.models.families import qwen3_next, shared
from tinsmith.models.families.spec import Family, Tensors


def _tiled_value_heads(config: Any, name: str, tensor: Tensor) -> Tensors:
    """transformers groups the value heads by their key head, and llama.cpp deals them out in turn."""
    part = name.partition("linear_attn.")[2].partition(".")[0]
    if part in ("", "norm"):
        return {name: tensor}
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    axis = 1 if part == "out_proj" else 0
    start = 2 * keys * config.linear_key_head_dim if part in ("in_proj_qkv", "conv1d") else 0
    order = torch.arange(tensor.shape[axis], device=tensor.device)
    tiled = order[start:].view(keys, values // keys, -1).transpose(0, 1).flatten()
    return {name: tensor.index_select(axis, torch.cat([order[:start], tiled]))}


GGUF = replace(
    qwen3_next.GGUF,
    architecture="qwen35",
    settings=(qwen3_next.gated_delta, shared.three_axes),
    layout=(_tiled_value_heads, *qwen3_next.GGUF.layout),
    refusals=qwen3_next.REFUSALS,
)
MLX = replace(qwen3_next.MLX, reads_rope_parameters=True, model_type="qwen3_5")
FAMILY = Family(("qwen3_5_text",), gguf=GGUF, mlx=MLX)
