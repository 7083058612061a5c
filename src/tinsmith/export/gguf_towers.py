"""Each vision tower as llama.cpp knows it: its settings, and the names and layout of its tensors.

`config` is that of the whole model throughout, and `images` is its image processor.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tinsmith.export.gguf_file import NoGgufError
from tinsmith.models.families.shared import three_axes
from tinsmith.models.families.spec import Keys, Refusals, Tensors

_TANH_GELU = "gelu_pytorch_tanh"
_PADS = "llama.cpp pads a picture with black, where training stretches it; stretch each to a square before you send it"
_COLOURS = 3
_LEAST_SHARE = 0.9  # of Gemma 4's budget. llama.cpp rounds a small picture's sides up, and transformers down


@dataclass(frozen=True)
class GgufTower:
    projector_type: str  # llama.cpp's name
    settings: Callable[[Any, Any], Keys]  # of `config` and `images`, by GGUF's key after "clip.vision."
    names: dict[str, str]  # what each stretch of a tensor's name becomes; the longest that matches is taken
    layout: Callable[[Any, str, Tensor], Tensors] = lambda config, name, tensor: {name: tensor}  # once renamed
    refusals: Refusals = field(default_factory=dict)  # where llama.cpp would compute another model
    # If their number varies: the least and the most tokens of a picture, given `images` and the most pixels.
    tokens: Callable[[Any, int], tuple[int, int]] | None = None
    text_architecture: str | None = None  # if the text model needs another than its family's to take pictures
    text_settings: Callable[[Any], Keys] = lambda config: {}
    warnings: tuple[str, ...] = ()  # where llama.cpp prepares a picture otherwise, and no setting changes that

    def arranged(self, config: Any, name: str, tensor: Tensor) -> Tensors:
        """What one of transformers' tensors becomes."""
        stretches = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        return self.layout(config, re.sub(stretches, lambda found: self.names[found[0]], name), tensor)


def _encoder(layers: int, width: int, mlp_width: int, heads: int, epsilon: float) -> Keys:
    return {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": mlp_width,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": float(epsilon),
    }


def _assumed(**values: Any) -> Refusals:
    """For settings of the tower that llama.cpp has built in."""
    return {
        f"llama.cpp takes its tower's {key} to be {value}": functools.partial(_differs, key, value)
        for key, value in values.items()
    }


def _differs(key: str, value: Any, config: Any) -> bool:
    """The key may be one of RoPE's, or be absent."""
    own = config.vision_config
    return bool(getattr(own, key, getattr(own, "rope_parameters", {}).get(key, value)) != value)


def _siglip(config: Any, scale: int) -> Keys:
    own = config.vision_config
    sizes = (own.num_hidden_layers, own.hidden_size, own.intermediate_size, own.num_attention_heads)
    return _encoder(*sizes, own.layer_norm_eps) | {"image_size": own.image_size, "projector.scale_factor": scale}


def _gemma3(config: Any, _: Any) -> Keys:
    own = config.vision_config
    return _siglip(config, own.image_size // own.patch_size // math.isqrt(config.mm_tokens_per_image))


def _gemma3_layout(_: Any, name: str, tensor: Tensor) -> Tensors:
    if name.startswith("v.head."):  # SigLIP's pooling, which Gemma does not use
        return {}
    return {name: tensor.float() + 1 if name == "mm.soft_emb_norm.weight" else tensor}


def _idefics3(config: Any, images: Any) -> Keys:
    longest = images.size["longest_edge"] if images.do_image_splitting else config.vision_config.image_size
    return _siglip(config, config.scale_factor) | {"preproc_image_size": longest}


def _deepstack(config: Any) -> list[int]:
    """The tower's layers whose output is added to that of the text model's first ones. Qwen3.5 has none."""
    return list(config.vision_config.deepstack_visual_indexes) if config.model_type == "qwen3_vl" else []


def _qwen(config: Any, _: Any) -> Keys:
    own = config.vision_config
    return _encoder(own.depth, own.hidden_size, own.intermediate_size, own.num_heads, 1e-6) | {
        "image_size": math.isqrt(own.num_position_embeddings) * own.patch_size,
        "spatial_merge_size": own.spatial_merge_size,
        "is_deepstack_layers": [layer in _deepstack(config) for layer in range(own.depth)],
    }


def _qwen3_vl_text(config: Any) -> Keys:
    axes = three_axes(config.text_config)
    # Ollama's own engine, before 0.30, would assume a tower in this file, and has another name for the sections.
    for_ollama = {"vision.block_count": 0, "mrope_sections": axes["rope.dimension_sections"]}
    return axes | for_ollama | {"n_deepstack_layers": len(_deepstack(config))}


def _qwen_layout(config: Any, name: str, tensor: Tensor) -> Tensors:
    if name == "v.patch_embd.weight":  # a convolution for each of two frames
        return {name: tensor[:, :, 0], f"{name}.1": tensor[:, :, 1]}
    return {re.sub(r"(?<=deepstack\.)\d+", lambda index: str(_deepstack(config)[int(index[0])]), name): tensor}


def _qwen_tokens(images: Any, most_pixels: int) -> tuple[int, int]:
    area, size = (images.patch_size * images.merge_size) ** 2, images.size
    least = max(size["shortest_edge"] // area, 1)
    return least, max(min(size["longest_edge"], most_pixels) // area, least)


def _gemma4(config: Any, _: Any) -> Keys:
    own = config.vision_config
    if config.model_type == "gemma4_unified":
        encoder = _encoder(0, own.mm_embed_dim, 0, 0, own.rms_norm_eps)
    else:
        sizes = (own.num_hidden_layers, own.hidden_size, own.intermediate_size, own.num_attention_heads)
        encoder = _encoder(*sizes, own.rms_norm_eps)
    side = own.patch_size * own.pooling_kernel_size  # llama.cpp wants a size, and ignores it
    return encoder | {"image_size": side, "projector.scale_factor": own.pooling_kernel_size}


def _in_planes(tensor: Tensor) -> Tensor:
    """transformers has a patch's colours pixel by pixel on the last axis, and llama.cpp has a square of each."""
    side = math.isqrt(tensor.shape[-1] // _COLOURS)
    return torch.unflatten(tensor, -1, (side, side, _COLOURS)).movedim(-1, -3)


def _gemma4_layout(_: Any, name: str, tensor: Tensor) -> Tensors:
    if name.endswith(("_min", "_max")):  # infinite where a layer does not clip
        return {name: tensor.float().nan_to_num(math.nan).reshape(1)}
    return {name: _in_planes(tensor) if name == "v.patch_embd.weight" else tensor}


def _gemma4_unified_layout(_: Any, name: str, tensor: Tensor) -> Tensors:
    if name.startswith(("v.patch_embd.weight", "v.patch_norm.1.")):
        return {name: _in_planes(tensor).flatten(-3)}
    return {name: tensor.transpose(0, 1) if name == "v.position_embd.weight" else tensor}


_ATTENTION = {f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"} | {"encoder.layers": "blk"}
_SIGLIP_NAMES = _ATTENTION | {
    **dict.fromkeys(("model.vision_tower", "model.vision_model"), "v"),
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "layer_norm": "ln",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_layernorm": "post_ln",
    "model.multi_modal_projector.mm_": "mm.",
    "projection_weight": "projection.weight",
    "model.connector.modality_projection.proj": "mm.model.fc",
}
_SIGLIP_REFUSALS = _assumed(hidden_act=_TANH_GELU) | {
    "its tower's MLP is as wide as the tower, and llama.cpp would swap its two layers": lambda config: (
        config.vision_config.intermediate_size == config.vision_config.hidden_size
    )
}
_QWEN = GgufTower(
    "qwen3vl_merger",
    _qwen,
    {
        "model.visual": "v",
        "patch_embed.proj": "patch_embd",
        "pos_embed": "position_embd",
        "blocks": "blk",
        "norm1": "ln1",
        "norm2": "ln2",
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
        "merger.norm": "post_ln",
        "model.visual.merger.linear_fc1": "mm.0",
        "model.visual.merger.linear_fc2": "mm.2",
        "deepstack_merger_list": "deepstack",
        "linear_fc": "fc",
    },
    _qwen_layout,
    _assumed(hidden_act=_TANH_GELU, temporal_patch_size=2, spatial_merge_size=2, rope_theta=10000),
    _qwen_tokens,
)
_GEMMA4 = GgufTower(
    "gemma4v",
    _gemma4,
    _ATTENTION
    | {f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")}
    | {f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"}
    | {
        "model.vision_tower": "v",
        "patch_embedder.input_proj": "patch_embd",
        "patch_embedder.position_embedding_table": "position_embd.weight",
        "self_attn.o_proj": "attn_out",
        ".linear": "",
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        "model.embed_vision.embedding_projection": "mm.input_projection",
    },
    _gemma4_layout,
    _assumed(hidden_activation=_TANH_GELU, rope_theta=100),
    lambda images, _: (round(_LEAST_SHARE * images.max_soft_tokens), images.max_soft_tokens),
)
_GEMMA4_UNIFIED_NAMES = {
    "model.embed_vision": "v",
    "pos_embedding": "position_embd.weight",
    "patch_dense": "patch_embd",
    "patch_ln": "patch_norm.",
    "pos_norm": "patch_norm.3",
    "model.embed_vision.multimodal_embedder.embedding_projection": "mm.input_projection",
}
# By the type of the whole model.
TOWERS = {
    "gemma3": GgufTower("gemma3", _gemma3, _SIGLIP_NAMES, _gemma3_layout, _SIGLIP_REFUSALS, warnings=(_PADS,)),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(
        _GEMMA4, projector_type="gemma4uv", names=_GEMMA4_UNIFIED_NAMES, layout=_gemma4_unified_layout
    ),
    "idefics3": GgufTower("idefics3", _idefics3, _SIGLIP_NAMES, refusals=_SIGLIP_REFUSALS),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": replace(
        _QWEN,
        text_architecture="qwen3vl",
        text_settings=_qwen3_vl_text,
    ),
}


def tower_of(config: Any) -> GgufTower:
    """Raises NoGgufError if llama.cpp cannot see as this model does."""
    if (tower := TOWERS.get(config.model_type)) is None:
        raise NoGgufError(f"its tower is that of {config.model_type}, and only {', '.join(TOWERS)} are supported")
    for reason, applies in tower.refusals.items():
        if applies(config):
            raise NoGgufError(reason)
    return tower
