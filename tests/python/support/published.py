"""A tiny model of each family, saved with the traits that its real files have."""

import functools
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tinsmith.models import families

from support.tiny_model import VOCABULARY_SIZE, tiny_model, tiny_tokenizer

END_OF_TURN_ID = 3
SCALED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}
_AXES = {"rope_parameters": _HYBRID["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
_GEMMA_3 = {
    **_SLIDING,
    "query_pre_attn_scalar": 9,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    },
}
_GEMMA_4 = {**_SLIDING, "global_head_dim": 32, "pad_token_id": 2, "vocab_size_per_layer_input": VOCABULARY_SIZE}
_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
_VL_ROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
# Each has whatever sets it apart turned on. The first of each pair is the type of the text model.
TINY_MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-3": (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
            "tie_word_embeddings": True,
        },
    ),
    "mistral": (
        "mistral",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}, "intermediate_size": 100},
    ),
    "ministral": ("ministral", {**_SLIDING, "sliding_window": 96}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3": (
        "phi3",
        {
            "original_max_position_embeddings": 32,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75, **_LONG},
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen2_moe": ("qwen2_moe", _SHARED),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED),
    "qwen3_5": ("qwen3_5_text", _HYBRID | _AXES | {"tie_word_embeddings": True}),
    "qwen3_5_text": ("qwen3_5_text", _HYBRID | _AXES),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _AXES | _SHARED),
    "gemma3": ("gemma3_text", _GEMMA_3),
    "gemma3_text": ("gemma3_text", _GEMMA_3),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "num_hidden_layers": 4,
            "layer_types": 2 * _SLIDING["layer_types"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_SLIDING,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": {"rope_type": "yarn", **SCALED},
        },
    ),
    "gpt2": ("gpt2", {"n_ctx": 128}),
    "glm4_moe": ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "mistral3": (
        "ministral3",
        {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.3, **SCALED, **_MSCALES}},
    ),
    "qwen3_vl": ("qwen3_vl_text", {"head_dim": 16, "rope_parameters": _VL_ROPE}),
    "gemma4_unified": (
        "gemma4_unified_text",
        _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "intermediate_size": 140, "block_multiple_of": 32}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 32,
            "v_head_dim": 24,
        },
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 8,
            "num_local_experts": 4,
            "shared_intermediate_size": 64,
            "position_embedding_type": "nope",
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "layers_block_type": ["mamba", "moe", "attention", "mlp"],
            "num_hidden_layers": 4,
            "n_groups": 2,
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 16,
            "chunk_size": 8,
            "n_routed_experts": 4,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 64,
        },
    ),
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "qwen3_5": {"vision_config": _QWEN_TOWER | {"patch_size": 2, "num_position_embeddings": 4}},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER | {"patch_size": 2, "num_position_embeddings": 4}},
    "gemma3": {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 16},
    },
    "mistral3": {"vision_config": _TOWER | {"head_dim": 8, "image_size": 8, "patch_size": 4}},
    "qwen3_vl": {
        "vision_config": _QWEN_TOWER | {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    },
}


def tiny_models(part):
    """The names of those whose spec has this part, such as "gguf". A type without one is there too, and fails."""
    kinds = [kind for family in families.FAMILIES if getattr(family, part) for kind in family.model_types]
    return [name for kind in kinds for name in [key for key, each in TINY_MODELS.items() if each[0] == kind] or [kind]]


def traits(name):
    """The type of a tiny model's text model, and the changes to its configuration."""
    if name not in TINY_MODELS:
        pytest.fail(f"the family {name} has no tiny model; add a line to TINY_MODELS in {__file__}", pytrace=False)
    return json.loads(json.dumps(TINY_MODELS[name]))


@torch.no_grad()
def lively(model):
    """With no weight left at 0 or 1, and attention sharp enough for positions to matter."""
    generator = torch.Generator().manual_seed(1)
    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor += (0.15 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
    return model.eval()


@functools.cache
def _model(family):
    model_type, changes = traits(family)
    # Qwen3-VL's text model has no class with a head, and is a Qwen3 with three axes of positions.
    model = tiny_model("qwen3" if model_type == "qwen3_vl_text" else model_type, **changes)
    if family in MULTIMODAL:
        text, ties = model.config.to_dict() | {"model_type": model_type}, model.config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            family, text_config=text, tie_word_embeddings=ties, **MULTIMODAL[family]
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_config(config)
    return lively(model)


def publish(family, folder, *, dtype=torch.float32, tokenizer=None):
    """Writes the folder, and returns it. Its model stops at the end of a turn."""
    folder, model = Path(folder), _model(family)
    # The real Qwen3.5 has its experts in stacks.
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    # As in the real ones, a few small tensors are wider than the rest.
    wide = {key: each for key, each in tensors.items() if key.endswith(("A_log", "e_score_correction_bias"))}
    tensors = {key: each.to(dtype) for key, each in tensors.items()} | wide
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    change_json(folder / "config.json", dtype=str(dtype).removeprefix("torch."))
    change_json(folder / "generation_config.json", eos_token_id=[1, END_OF_TURN_ID], _from_model_config=None)
    if family == "granitemoehybrid":  # transformers saves other names for them, which mlx-lm does not know
        change_json(folder / "config.json", layer_types=traits(family)[1]["layer_types"])
    if family in MULTIMODAL:
        change_json(folder / "preprocessor_config.json", image_mean=[0.5, 0.4, 0.3])
    return folder


def read_json(path):
    return json.loads(Path(path).read_text())


def change_json(path, **changes):
    """None removes a key."""
    values = (read_json(path) if Path(path).exists() else {}) | changes
    Path(path).write_text(json.dumps({key: each for key, each in values.items() if changes.get(key, 1) is not None}))


def load_published(folder, **options):
    """By transformers alone, as the class that config.json names. Every weight must have been in the files."""
    (name,) = read_json(Path(folder, "config.json"))["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
