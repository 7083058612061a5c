"""Undoes what mlx-lm's `sanitize` did to a model's names and values as it converted it.

Some of that leaves no trace in a name or a shape, such as the 1 that is added to Qwen3.5's norms, or the multipliers
that are folded into Falcon-H1's weights. So a type that is not listed here is refused.
"""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from tinsmith.errors import Phrase, UsageError
from tinsmith.models.files.formats.codes import damaged, take
from tinsmith.models.files.stored_tensor import StoredTensor, Tensors, rowwise, transposed, unstacked

Step = Callable[[Tensors], None]

_SHIFTED_NORMS = re.compile(r"(?:\.(?:input_layernorm|post_attention_layernorm|[qk]_norm)|^model\.norm)\.weight$")
_GLU = ("gate_proj", "up_proj", "down_proj")


def check_known(model_type: str) -> None:
    if model_type not in _STEPS:
        cause = f"it was converted for MLX, and Tinsmith cannot undo what mlx-lm changes in a {model_type} model"
        raise UsageError(cause, Phrase("give {model} the original, which its model card names"))


def restore(tensors: Tensors, model_type: str) -> None:
    """Gives the dequantized `tensors` of a text model the names, shapes and values that transformers publishes."""
    check_known(model_type)
    for step in _STEPS[model_type]:
        step(tensors)


def _starts(tensors: Tensors, end: str) -> list[str]:
    """What comes before `end` in each key that has it."""
    return [key.removesuffix(end) for key in tensors if key.endswith(end)]


def _turned_convolutions(tensors: Tensors) -> list[str]:
    """MLX has [channels, width, 1] where torch has [channels, 1, width]."""
    found = ((key, each.shape) for key, each in tensors.items() if key.endswith(("conv1d.weight", "conv.weight")))
    return [key for key, shape in found if len(shape) == 3 and shape[2] == 1]


def _convolutions(tensors: Tensors) -> None:
    for key in _turned_convolutions(tensors):
        channels, width, _ = tensors[key].shape
        tensors[key] = rowwise((channels, 1, width), lambda rows: rows.mT, tensors[key])


def _shifted_norms(tensors: Tensors) -> None:
    """mlx-lm itself tells by the convolutions whether the 1 has been added."""
    if _turned_convolutions(tensors):
        for key in list(filter(_SHIFTED_NORMS.search, tensors)):
            tensors[key] = rowwise(tensors[key].shape, lambda weight: weight - 1, tensors[key])


def _from_whole(shape: tuple[int, ...], function: Callable[..., Tensor], *parts: StoredTensor) -> StoredTensor:
    """For a matrix whose rows do not come from the same rows of its parts."""

    def rows(start: int, stop: int) -> Tensor:
        return function(*(each.read() for each in parts))[start:stop].contiguous()

    return StoredTensor(torch.Size(shape), parts[0].dtype, rows)


def _take_stack(tensors: Tensors, key: str) -> StoredTensor:
    if len((stack := take(tensors, key)).shape) != 3 or not stack.shape.numel():
        raise damaged(key, "is not a stack of matrices")
    return stack


def _split_experts(tensors: Tensors, names: tuple[str, ...] = _GLU, in_mlx: tuple[str, ...] = _GLU) -> None:
    """For a family that is published with a key for each expert."""
    for name, stacked in zip(names, in_mlx, strict=True):
        for block in _starts(tensors, end := f".switch_mlp.{stacked}.weight"):
            stack = _take_stack(tensors, block + end)
            tensors |= {f"{block}.experts.{n}.{name}.weight": each for n, each in enumerate(unstacked(stack))}


def _join_experts(
    tensors: Tensors, in_mlx: str = "switch_mlp", names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
) -> None:
    """For one that is published with two stacks, the first of which has the gate's rows and then the others."""
    for block in _starts(tensors, end := f".{in_mlx}.gate_proj.weight"):
        gate = _take_stack(tensors, block + end)
        up, (count, outputs, inputs) = take(tensors, f"{block}.{in_mlx}.up_proj.weight", shape=gate.shape), gate.shape
        tensors[f"{block}.{names[0]}"] = rowwise((count, 2 * outputs, inputs), lambda *two: torch.cat(two, 1), gate, up)
        tensors[f"{block}.{names[1]}"] = _take_stack(tensors, f"{block}.{in_mlx}.down_proj.weight")


def _gpt_oss_experts(tensors: Tensors) -> None:
    """transformers has [experts, in, out], with the gate's outputs at the even places."""

    def interleaved(gate: StoredTensor, up: StoredTensor) -> StoredTensor:
        return rowwise((*gate.shape[:-1], 2 * gate.shape[-1]), lambda *two: torch.stack(two, -1), gate, up)

    for experts in _starts(tensors, ".gate_proj.weight"):
        gate, up, down = (transposed(unstacked(_take_stack(tensors, f"{experts}.{name}.weight"))) for name in _GLU)
        biases = [take(tensors, f"{experts}.{name}.bias") for name in _GLU]
        if gate.shape != up.shape or biases[0].shape != biases[1].shape:
            raise damaged(f"{experts}.up_proj", "does not have the shape of gate_proj")
        tensors[f"{experts}.gate_up_proj"], tensors[f"{experts}.down_proj"] = interleaved(gate, up), down
        tensors[f"{experts}.gate_up_proj_bias"], tensors[f"{experts}.down_proj_bias"] = (
            interleaved(*biases[:2]),
            biases[2],
        )


def _latent_attention(tensors: Tensors) -> None:
    """mlx-lm splits kv_b_proj into each head's keys, transposed, and its values."""
    for attention in _starts(tensors, ".embed_q.weight"):
        keys, values = (_take_stack(tensors, f"{attention}.{name}.weight") for name in ("embed_q", "unembed_out"))
        heads, rank, width = keys.shape
        if values.shape[::2] != (heads, rank):
            raise damaged(f"{attention}.unembed_out", "does not fit embed_q")
        shape = (heads * (width + values.shape[1]), rank)
        joined = _from_whole(shape, lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1), keys, values)
        tensors[f"{attention}.kv_b_proj.weight"] = joined


def _granite_mlp(tensors: Tensors) -> None:
    for layer in _starts(tensors, ".mlp.gate_proj.weight"):
        gate = take(tensors, f"{layer}.mlp.gate_proj.weight")
        up = take(tensors, f"{layer}.mlp.up_proj.weight", shape=gate.shape)
        joined = _from_whole((2 * gate.shape[0], *gate.shape[1:]), lambda *two: torch.cat(two), gate, up)
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = joined
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = take(tensors, f"{layer}.mlp.down_proj.weight")


def _lfm2_mlp(tensors: Tensors) -> None:
    for name, in_mlx in zip(_NUMBERED, _GLU, strict=True):
        for layer in _starts(tensors, end := f".feed_forward.{in_mlx}.weight"):
            tensors[f"{layer}.feed_forward.{name}.weight"] = tensors.pop(layer + end)


def _gpt2(tensors: Tensors) -> None:
    for key in [key for key in tensors if key.startswith("model.")]:
        tensor = tensors.pop(key)
        if key.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            tensor = _from_whole(tuple(reversed(tensor.shape)), torch.t, tensor)
        tensors[key.removeprefix("model.")] = tensor


_NUMBERED = ("w1", "w3", "w2")
_numbered_experts = functools.partial(_split_experts, names=_NUMBERED)
_granite_experts = functools.partial(_join_experts, names=("input_linear.weight", "output_linear.weight"))
_UNCHANGED = (
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "glm", "glm4"),
    *(
        "gpt_bigcode",
        "granite",
        "helium",
        "hunyuan_v1_dense",
        "llama",
        "ministral",
        "ministral3",
        "mistral",
        "nemotron",
    ),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
_STEPS: dict[str, tuple[Step, ...]] = {
    **dict.fromkeys(_UNCHANGED, ()),
    **dict.fromkeys(("deepseek_v2", "glm4_moe", "olmoe", "qwen2_moe", "qwen3_moe"), (_split_experts,)),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), (_split_experts, _latent_attention)),
    **dict.fromkeys(
        ("gemma4_text", "gemma4_unified_text"), (functools.partial(_join_experts, in_mlx="experts.switch_glu"),)
    ),
    "gpt2": (_gpt2,),
    "gpt_oss": (_gpt_oss_experts,),
    "granitemoe": (_granite_experts,),
    "granitemoehybrid": (_convolutions, _granite_experts, _granite_mlp),
    "lfm2": (_convolutions,),
    "lfm2_moe": (_convolutions, _numbered_experts, _lfm2_mlp),
    "mixtral": (_numbered_experts,),
    "nemotron_h": (_convolutions, functools.partial(_split_experts, names=_GLU[1:], in_mlx=("fc1", "fc2"))),
    "qwen3_5_text": (_shifted_norms, _convolutions),
    "qwen3_5_moe_text": (_shifted_norms, _convolutions, _join_experts),
    "qwen3_next": (_shifted_norms, _convolutions, _split_experts),
}
