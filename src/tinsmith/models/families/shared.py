"""The settings, tensor layouts and refusals that several families have in common."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.models.families.spec import Keys, Refusals, Tensors

_LEAST_PERIOD = 6  # of a model that is too short to have a layer of full attention


def head_width(config: Any) -> int:
    """That of the first layer's attention heads."""
    width = getattr(config.per_layer_config[0], "head_dim", None)
    return int(width or config.hidden_size // config.num_attention_heads)


def block(name: str) -> str:
    """llama.cpp's name for the layer that holds one of transformers' tensors."""
    return "blk." + name.split("layers.")[1].partition(".")[0]


def first_full_layer(config: Any) -> int:
    """The number, from 1, of the first layer with full attention."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def period(config: Any) -> int | None:
    """N, if every Nth layer has full attention and no other does."""
    full = [kind == "full_attention" for kind in config.layer_types]
    step = max(first_full_layer(config), 1 if any(full) else _LEAST_PERIOD)
    return step if full == [(index + 1) % step == 0 for index in range(len(full))] else None


def window(config: Any) -> Keys:
    size = None if period(config) == 1 else config.sliding_window
    return {"attention.sliding_window": size, "attention.sliding_window_pattern": period(config)}


def experts(config: Any) -> Keys:
    return {
        "expert_count": getattr(config, "num_experts", None) or config.num_local_experts,
        "expert_used_count": getattr(config, "top_k_experts", None) or config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None) or config.intermediate_size,
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
    }


def three_axes(config: Any) -> Keys:
    """The frequencies are dealt in turn to time, height and width, until the last two have their share."""
    rope = config.rope_parameters
    count = int(head_width(config) * rope.get("partial_rotary_factor", 1)) // 2
    _, height, width = rope.get("mrope_section") or (count,) * 3
    height, width = min(height, (count + 1) // 3), min(width, count // 3)
    return {"rope.dimension_sections": [count - height - width, height, width, 0]}


def stacked_experts(_: Any, name: str, tensor: Tensor) -> Tensors:
    if name.endswith("experts.gate_up_proj"):
        gate, up = tensor.chunk(2, dim=1)
        return {f"{block(name)}.ffn_gate_exps.weight": gate, f"{block(name)}.ffn_up_exps.weight": up}
    if name.endswith("experts.down_proj"):
        return {f"{block(name)}.ffn_down_exps.weight": tensor}
    return {name: tensor.flatten() if name.endswith("shared_expert_gate.weight") else tensor}


def neighbouring_pairs(config: Any, name: str, tensor: Tensor) -> Tensors:
    """For a family in which llama.cpp rotates neighbouring channels, where transformers pairs the halves of a head."""
    if name.split(".")[-2] in ("q_proj", "k_proj"):
        tensor = torch.unflatten(tensor, 0, (-1, 2, head_width(config) // 2)).transpose(1, 2).reshape(tensor.shape)
    return {name: tensor}


def norms_from_one(_: Any, name: str, tensor: Tensor) -> Tensors:
    """For a family that stores a norm's weight as its difference from 1."""
    is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return {name: tensor.float() + 1 if is_shifted else tensor}


HEADS_MUST_FILL_WIDTH: Refusals = {
    "its attention heads do not add up to its width, as llama.cpp expects of this family": lambda config: (
        head_width(config) * config.num_attention_heads != config.hidden_size
    )
}
BIASES: Refusals = {
    "its attention has biases, which llama.cpp does not expect of this family": lambda config: config.attention_bias
}
UNEVEN_LAYERS: Refusals = {
    "its layers of full attention are not evenly spaced, as llama.cpp expects of this family": lambda config: (
        period(config) is None
    )
}


def other_routing(*, normalized: bool) -> Refusals:
    return {
        "some of its layers have no experts, which llama.cpp does not expect of this family": lambda config: (
            config.mlp_only_layers or config.decoder_sparse_step != 1
        ),
        f"its norm_topk_prob is {not normalized}, and llama.cpp would take it to be {normalized}": lambda config: (
            config.norm_topk_prob != normalized
        ),
    }
