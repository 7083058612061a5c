"""What llama.cpp needs to know of each family: its settings, its tensors' layout, and what it takes for granted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Settings = dict[str, Any]  # by GGUF's key, without the architecture's name in front
Tensors = dict[str, Tensor]  # by a name that the gguf package knows, or by llama.cpp's own

_GEMMA_27B_LAYERS = 62
_GEMMA_PERIOD = 6


def head_width(config: Any) -> int:
    layer = config.per_layer_config[0] if config.model_type == "gemma4_text" else config
    return int(getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _period(config: Any) -> int | None:
    """N, if every Nth layer has full attention and no other does."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = full.index(True) + 1 if any(full) else max(len(full) + 1, _GEMMA_PERIOD)
    return period if full == [(index + 1) % period == 0 for index in range(len(full))] else None


def _block(name: str) -> str:
    return "blk." + name.split("layers.")[1].partition(".")[0]


# Settings


def _experts(config: Any) -> Settings:
    shared = getattr(config, "shared_expert_intermediate_size", None)
    return {
        "expert_count": getattr(config, "num_experts", None) or config.num_local_experts,
        "expert_used_count": getattr(config, "top_k_experts", None) or config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None) or config.intermediate_size,
        "expert_shared_feed_forward_length": shared,
    }


def _gated_delta(config: Any) -> Settings:
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "full_attention_interval": _period(config),
    }


def _three_axes(config: Any) -> Settings:
    """The frequencies are dealt in turn to time, height and width, which for text are all the position."""
    count = int(head_width(config) * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    return {"rope.dimension_sections": [(count + 2) // 3, (count + 1) // 3, count // 3, 0]}


def _no_window(_: Any) -> Settings:
    return {"attention.sliding_window": 0}


def _window(config: Any) -> Settings:
    period = _period(config)
    return {
        "attention.sliding_window": None if period == 1 else config.sliding_window,
        "attention.sliding_window_pattern": period,
    }


def _gemma(config: Any) -> Settings:
    local = config.rope_parameters.get("sliding_attention")
    return {
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        "rope.freq_base_swa": local and float(local["rope_theta"]),
        "rope.local.freq_base": local and float(local["rope_theta"]),  # Ollama's name for it
    }


def _gemma4(config: Any) -> Settings:
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    wide, narrow = layers[-1].head_dim, layers[slides.index(True) if any(slides) else 0].head_dim
    own_keys = len(layers) - config.num_kv_shared_layers
    doubled = [config.use_double_wide_mlp and index >= own_keys > 0 for index in range(len(layers))]
    return (_experts(config) if config.enable_moe_block else {}) | {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [config.intermediate_size * (2 if each else 1) for each in doubled],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), wide),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), narrow),
    }


# Tensors. Each of these takes one, and gives what takes its place.


def _neighbouring_pairs(config: Any, name: str, tensor: Tensor) -> Tensors:
    """In a Llama, llama.cpp rotates neighbouring channels, where transformers pairs the halves of a head."""
    if name.split(".")[-2] in ("q_proj", "k_proj"):
        tensor = torch.unflatten(tensor, 0, (-1, 2, head_width(config) // 2)).transpose(1, 2).reshape(tensor.shape)
    return {name: tensor}


def _stacked_experts(_: Any, name: str, tensor: Tensor) -> Tensors:
    if name.endswith("experts.gate_up_proj"):
        gate, up = tensor.chunk(2, dim=1)
        return {f"{_block(name)}.ffn_gate_exps.weight": gate, f"{_block(name)}.ffn_up_exps.weight": up}
    if name.endswith("experts.down_proj"):
        return {f"{_block(name)}.ffn_down_exps.weight": tensor}
    return {name: tensor.flatten() if name.endswith("shared_expert_gate.weight") else tensor}


def _interleaved_experts(_: Any, name: str, tensor: Tensor) -> Tensors:
    """gpt-oss keeps an expert as [in, out], with the gate's outputs at the even places."""
    if name.endswith(".sinks"):
        return {f"{name}.weight": tensor}
    if ".experts." not in name:
        return {name: tensor}
    kind, tensor = ("bias", tensor) if name.endswith("_bias") else ("weight", tensor.mT)
    parts = {"down": tensor} if "down_proj" in name else {"gate": tensor[:, 0::2], "up": tensor[:, 1::2]}
    return {f"{_block(name)}.ffn_{part}_exps.{kind}": values for part, values in parts.items()}


def _norms_from_one(_: Any, name: str, tensor: Tensor) -> Tensors:
    """These families store a norm's weight as its difference from 1."""
    is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return {name: tensor.float() + 1 if is_shifted else tensor}


def _gemma_scale(config: Any, name: str, tensor: Tensor) -> Tensors:
    """llama.cpp guesses attention's scale from the model's size, so what is left of it goes into the queries."""
    if not name.endswith("q_norm.weight"):
        return {name: tensor}
    is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS
    guess = config.hidden_size // config.num_attention_heads if is_27b else head_width(config)
    return {name: tensor * (guess / config.query_pre_attn_scalar) ** 0.5}


def _gemma4_scales(_: Any, name: str, tensor: Tensor) -> Tensors:
    own = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }
    return {next((f"{_block(name)}.{new}" for old, new in own.items() if name.endswith(old)), name): tensor}


def _delta_parameters(config: Any, name: str, tensor: Tensor) -> Tensors:
    if name.endswith(".A_log"):
        return {f"{_block(name)}.ssm_a": -tensor.float().exp()}
    if name.endswith(".dt_bias"):
        return {f"{_block(name)}.ssm_dt.bias": tensor}
    if name.endswith("in_proj_qkvz.weight"):  # Qwen3-Next has all four of one key head together
        heads = config.linear_num_key_heads
        values = config.linear_num_value_heads // heads * config.linear_value_head_dim
        widths = [config.linear_key_head_dim] * 2 + [values] * 2
        *qkv, gate = (part.flatten(0, 1) for part in torch.unflatten(tensor, 0, (heads, -1)).split(widths, dim=1))
        return {f"{_block(name)}.attn_qkv.weight": torch.cat(qkv), f"{_block(name)}.attn_gate.weight": gate}
    return {name: tensor.squeeze(1) if name.endswith("conv1d.weight") else tensor}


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


# What llama.cpp takes for granted. Each of these gives the causes for which it would compute another model.


def _activation(*names: str) -> Callable[[Any], Iterator[str]]:
    def causes(config: Any) -> Iterator[str]:
        if (found := getattr(config, "hidden_activation", None) or config.hidden_act) not in names:
            yield f"its activation is {found}, and llama.cpp would use {names[0]}"

    return causes


def _whole_heads(config: Any) -> Iterator[str]:
    if head_width(config) * config.num_attention_heads != config.hidden_size:
        yield "its attention heads do not add up to its width, as llama.cpp expects of this family"


def _no_biases(config: Any) -> Iterator[str]:
    if getattr(config, "attention_bias", False):
        yield "its attention has biases, which llama.cpp does not expect of this family"


def _routing(*, normalized: bool) -> Callable[[Any], Iterator[str]]:
    def causes(config: Any) -> Iterator[str]:
        if config.mlp_only_layers or config.decoder_sparse_step != 1:
            yield "some of its layers have no experts, which llama.cpp does not expect of this family"
        if config.norm_topk_prob != normalized:
            yield f"its norm_topk_prob is {config.norm_topk_prob}, and llama.cpp would take it to be {normalized}"

    return causes


def _regular_layers(config: Any) -> Iterator[str]:
    if _period(config) is None:
        yield "its layers of full attention are not evenly spaced, as llama.cpp expects of this family"


def _square_state(config: Any) -> Iterator[str]:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        yield "the keys and values of its linear attention differ in width, and llama.cpp has one width for both"


def _plain_gemma(config: Any) -> Iterator[str]:
    if config.use_bidirectional_attention not in (None, False, "vision"):
        yield "its attention is not causal"
    if config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default") != "default":
        yield "llama.cpp does not scale the rotary embedding of its sliding layers"
    if getattr(config, "hidden_size_per_layer_input", 0) and config.vocab_size_per_layer_input != config.vocab_size:
        yield "its per-layer embeddings are for another number of tokens than its own"


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name
    settings: tuple[Callable[[Any], Settings], ...] = ()
    layout: tuple[Callable[[Any, str, Tensor], Tensors], ...] = ()  # applied in this order
    assumptions: tuple[Callable[[Any], Iterator[str]], ...] = ()
    scalings: tuple[str, ...] = ("default", "linear", "yarn")  # of the rotary embedding
    rotates_part: bool = False  # whether the rotary embedding may leave some of a head's channels out
    slides: bool = False  # whether llama.cpp has its sliding window
    can_tie: bool = True  # whether the embedding may stand in for a head that the file lacks


_SILU, _GELU = _activation("silu", "swish"), _activation("gelu_pytorch_tanh")
_LLAMA_SCALINGS = ("default", "linear", "yarn", "llama3")
_LLAMA = Family("llama", (), (_neighbouring_pairs,), (_SILU,), _LLAMA_SCALINGS)
_HYBRID = (_SILU, _no_biases, _regular_layers, _square_state)
_QWEN35_LAYOUT = (_norms_from_one, _tiled_value_heads, _delta_parameters, _stacked_experts)

# By the `model_type` of the text model.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,  # what transformers makes of a Mistral that lists its layers' types
    "mixtral": Family("llama", (_experts,), (_neighbouring_pairs, _stacked_experts), (_SILU,), _LLAMA_SCALINGS),
    "phi3": Family("phi3", (_no_window,), (), (_SILU, _whole_heads), ("default", "longrope"), rotates_part=True),
    "qwen2": Family("qwen2", (), (), (_SILU, _whole_heads)),
    "qwen2_moe": Family(
        "qwen2moe", (_experts,), (_stacked_experts,), (_SILU, _whole_heads, _routing(normalized=False)), can_tie=False
    ),
    "qwen3": Family("qwen3", (), (), (_SILU, _no_biases)),
    "qwen3_moe": Family("qwen3moe", (_experts,), (_stacked_experts,), (_SILU, _no_biases, _routing(normalized=True))),
    "qwen3_next": Family(
        "qwen3next",
        (_gated_delta, _experts),
        (_norms_from_one, _delta_parameters, _stacked_experts),
        (*_HYBRID, _routing(normalized=True)),
        rotates_part=True,
    ),
    "qwen3_5_text": Family("qwen35", (_gated_delta, _three_axes), _QWEN35_LAYOUT, _HYBRID, rotates_part=True),
    "qwen3_5_moe_text": Family(
        "qwen35moe", (_gated_delta, _three_axes, _experts), _QWEN35_LAYOUT, _HYBRID, rotates_part=True
    ),
    "gemma3_text": Family(
        "gemma3",
        (_window, _gemma),
        (_norms_from_one, _gemma_scale),
        (_GELU, _no_biases, _regular_layers, _plain_gemma),
        slides=True,
    ),
    "gemma4_text": Family(
        "gemma4",
        (_gemma, _gemma4),
        (_gemma4_scales,),
        (_GELU, _no_biases, _plain_gemma),
        ("proportional",),
        slides=True,
    ),
    "gpt_oss": Family(
        "gpt-oss", (_window, _experts), (_interleaved_experts,), (_regular_layers,), slides=True, can_tie=False
    ),
}
