"""A transformers model as llama.cpp knows it: its settings, and the names and layout of its tensors."""

from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from gguf import GGUFWriter

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
ROPE_FACTORS = "rope_freqs.weight"

# llama.cpp has these built in.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def refusal(cause: str) -> UsageError:
    return UsageError(f"this model cannot be written as GGUF: {cause}; export it with --format hf instead")


def check_architecture(config: Any) -> None:
    """Refuses whatever llama.cpp would compute differently."""
    kind = config.model_type
    if kind not in ARCHITECTURES:
        raise refusal(f"its type is {kind}, and only {', '.join(ARCHITECTURES)} are supported")
    if config.hidden_act not in ("silu", "swish"):
        raise refusal(f"its activation is {config.hidden_act}, and llama.cpp would use SiLU")
    if kind == "qwen2" and _head_width(config) * config.num_attention_heads != config.hidden_size:
        raise refusal("its attention heads do not add up to its width, as llama.cpp expects of Qwen2")
    if kind == "qwen3" and config.attention_bias:
        raise refusal("its attention has biases, which llama.cpp does not expect of Qwen3")
    rope = config.rope_parameters
    scalings = ("default", "linear", "yarn", *(["llama3"] if ARCHITECTURES[kind] == "llama" else []))
    unusual = rope["rope_type"] == "yarn" and any(
        rope.get(key) not in (None, each) for key, each in _YARN_DEFAULTS.items()
    )
    if rope["rope_type"] not in scalings or unusual or rope.get("partial_rotary_factor", 1) != 1:
        raise refusal(f"llama.cpp has no equal of its rotary embedding, {rope}")


def add_settings(writer: "GGUFWriter", config: Any) -> None:
    import gguf

    # llama.cpp slides no window over these models. Up to the window's length that makes no difference.
    window = getattr(config, "sliding_window", None) or 0
    slides = window and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    context = config.max_position_embeddings
    writer.add_context_length(min(context, window) if slides else context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings") or context
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope.get("factor") or context / original))
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(original)


def planned_tensors(config: Any) -> dict[str, tuple[str, torch.Size]]:
    """For each of transformers' names, llama.cpp's name and the shape. A tied head has no entry."""
    import gguf

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[config.model_type])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {
        name: (str(names.get_name(name, try_suffixes=(".weight", ".bias"))), parameter.shape)
        for name, parameter in model.named_parameters()
    }


def rope_factors(config: Any) -> Tensor | None:
    """What Llama 3 divides each frequency by."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    width = _head_width(config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    factors: Tensor = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].double()).float()
    return factors


def arranged(config: Any, name: str, tensor: Tensor) -> Tensor:
    """In a Llama, llama.cpp rotates neighbouring channels, where transformers pairs the halves of a head."""
    if ARCHITECTURES[config.model_type] != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return tensor
    return torch.unflatten(tensor, 0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).reshape(tensor.shape)


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
