"""LFM2, most of whose layers have a short convolution in place of attention."""

from typing import Any

from torch import Tensor

from tinsmith.models.families import shared
from tinsmith.models.families.spec import Family, Gguf, Keys, Mlx, Tensors


def _mlp_width(config: Any) -> int:
    width: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return width
    width = int(2 * width / 3)
    if config.block_ffn_dim_multiplier is None:
        return width
    return int(-(-int(config.block_ffn_dim_multiplier * width) // config.block_multiple_of) * config.block_multiple_of)


def _layers(config: Any) -> Keys:
    """llama.cpp knows a convolution by its having no key heads."""
    heads = [config.num_key_value_heads if kind == "full_attention" else 0 for kind in config.layer_types]
    return {
        "attention.head_count_kv": heads,
        "feed_forward_length": _mlp_width(config),
        "shortconv.l_cache": config.conv_L_cache,
    }


def _flat_convolutions(_: Any, name: str, tensor: Tensor) -> Tensors:
    return {name: tensor.squeeze(1) if name.endswith("conv.conv.weight") else tensor}


GGUF = Gguf(
    "lfm2",
    settings=(_layers,),
    layout=(_flat_convolutions,),
    refusals=shared.HEADS_MUST_FILL_WIDTH
    | {"its convolutions have biases, which llama.cpp does not expect": lambda config: config.conv_bias},
    activations=(),
)
MLX = Mlx(reads_rope_parameters=True, scales_rope=False, older_keys=lambda config: {"block_dim": config.hidden_size})
FAMILY = Family(("lfm2",), gguf=GGUF, mlx=MLX)
