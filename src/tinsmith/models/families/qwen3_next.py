"""Qwen3-Next: experts, and gated delta layers between those of attention."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.models.families import shared
from tinsmith.models.families.qwen3 import ollama_parser
from tinsmith.models.families.spec import Family, Gguf, Keys, Mlx, Refusals, Tensors

REFUSALS: Refusals = {
    **shared.BIASES,
    **shared.UNEVEN_LAYERS,
    "the keys and values of its linear attention differ in width, and llama.cpp has one width for both": (
        lambda config: config.linear_key_head_dim != config.linear_value_head_dim
    ),
}


def gated_delta(config: Any) -> Keys:
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "full_attention_interval": shared.period(config),
    }


def delta_parameters(config: Any, name: str, tensor: Tensor) -> Tensors:
    if name.endswith("in_proj_qkvz.weight"):  # all four of one key head lie together
        heads, block = config.linear_num_key_heads, shared.block(name)
        values = config.linear_num_value_heads // heads * config.linear_value_head_dim
        widths = [config.linear_key_head_dim] * 2 + [values] * 2
        *qkv, gate = (part.flatten(0, 1) for part in torch.unflatten(tensor, 0, (heads, -1)).split(widths, dim=1))
        return {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": gate}
    if name.endswith(".A_log"):
        return {name: -tensor.float().exp()}
    return {name: tensor.squeeze(1) if name.endswith("conv1d.weight") else tensor}


GGUF = Gguf(
    "qwen3next",
    settings=(gated_delta, shared.experts),
    layout=(shared.norms_from_one, delta_parameters, shared.stacked_experts),
    names={".A_log": "ssm_a", ".dt_bias": "ssm_dt.bias"},
    refusals=REFUSALS | shared.other_routing(normalized=True),
    partial_rope=True,
    ollama=ollama_parser,
)
MLX = Mlx(
    {"full_attention_interval": 4},
    older_keys=lambda config: {"full_attention_interval": shared.first_full_layer(config)},
)
FAMILY = Family(("qwen3_next",), gguf=GGUF, mlx=MLX)
