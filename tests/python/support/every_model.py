"""A tiny model of any causal type in the installed transformers: its default configuration, with the sizes shrunk."""

import dataclasses
import re

import torch
import transformers

from tinsmith.models import wrappers

from support.families import stir
from support.tiny_model import VOCABULARY_SIZE

_MOST_PARAMETERS = 40e6
_MOST_LAYERS = 4
# The first pattern that matches a setting's whole name gives its size.
_SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY_SIZE,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|(in|out)put_embedding_size|word_embed_proj_dim": 64,
    r"lru_width|attention_hidden_size|out_hidden_size|ple_embed_dim|adapter_in_dim": 64,
    r"(moe|shared)\w*intermediate_size|expert_ffn_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|d_inner|dff|dim_ff|feed_forward_size": 96,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"global_head_dim": 32,
    r"\w*head_dim|kv_channels|d_head|dim_head|attention_head_size|mamba_d_head|mamba_headdim": 16,
    r"\w*_rank|hc_lowrank|router_hidden_size|hidden_size_per_layer_input|block_multiple_of": 16,
    r"\w*key_value_heads|num_kv_heads|linear_num_key_heads|n_groups": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"\w*attention_heads|n_heads?|\w*num_heads|\w+_n_heads|linear_num_value_heads": 4,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 8,
    r"sliding_window(_size)?|attention_window_size|window_size|local_attention": 6,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 128,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 256,
    r"\w*(dropout|pdrop|layerdrop|jitter)\w*": 0.0,
}
_LAYER_COUNTS = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth"
_ALWAYS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "is_decoder": True}


def _axes(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": list(sections), **others}}


_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_MLA = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
_MAMBA = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
_SHARING = {
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
}
_GEMMA_4 = _SHARING | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
# What the rules above cannot tell, by the type of a configuration.
_OWN = {
    "gemma4_text": _GEMMA_4 | {"use_double_wide_mlp": True},
    "gemma4_unified_text": _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granitemoehybrid": _MAMBA | {"logits_scaling": 3.0, "position_embedding_type": "rope"},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _axes(3, 3, 2)["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e3, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma3n_text": _SHARING | {"intermediate_size": 96, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()} | _axes(3, 3, 2),
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "n_mamba_heads": 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "num_dense_layers": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "qwen2_vl_text": _axes(2, 3, 3),
    "qwen2_5_vl_text": _axes(2, 3, 3),
    "qwen3_vl_text": _axes(3, 3, 2),
    "qwen3_vl_moe_text": _axes(3, 3, 2),
    "qwen3_5_text": _axes(2, 1, 1, partial_rotary_factor=0.5),
    "qwen3_5_moe_text": _axes(2, 1, 1, partial_rotary_factor=0.5),
}


def model_types():
    """All that `finetune` may be given: transformers' causal models, and the multimodal ones that it runs on text."""
    multimodal = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    wrapped = (kind for kind in multimodal if wrappers.is_wrapper(transformers.CONFIG_MAPPING[kind]))
    return sorted({*transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *wrapped})


def tiny_config(model_type, **changes):
    """`changes` go to the text model's configuration."""
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind(), changes))


def _shrunk(default, changes):
    fields = {each.name for each in dataclasses.fields(default)}
    stored = {name: default.attribute_map.get(name, name) for name in fields}
    values = {name: vars(default)[key] for name, key in stored.items() if key in vars(default)}
    settings = {name: value for name, value in _ALWAYS.items() if name in fields}
    for name, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and type(value) in (int, float) and value:
            settings[name] = size
    settings |= _few_layers(values) | (_MLA if values.get("kv_lora_rank") else {})
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            own = _shrunk(part, changes if name == "text_config" else {})
            settings[name] = own | ({"model_type": part.model_type} if part.model_type else {})
    settings |= _OWN.get(default.model_type, {})
    return settings if "text_config" in settings else settings | changes


def _few_layers(values):
    """One of each kind, where the configuration lists its layers' kinds."""
    counts = {name: each for name, each in values.items() if re.fullmatch(_LAYER_COUNTS, name) and each}
    count = max(counts.values(), default=0)
    lists = {name: each for name, each in values.items() if isinstance(each, list) and len(each) == count > 2}
    kinds = [str([each[index] for each in lists.values()]) for index in range(count)]
    kept = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index][:_MOST_LAYERS]
    kept = kept if len(kept) > 1 else [0, 1]
    return dict.fromkeys(counts, len(kept)) | {name: [each[index] for index in kept] for name, each in lists.items()}


def eager_twin(model_type, *, towers=False, **changes):
    """In the class that `finetune` gives it, or whole if it is to have its `towers`. Stirred, and in training mode."""
    config = tiny_config(model_type, **changes)
    kind = transformers.AutoModelForImageTextToText if towers else wrappers.language_class(config, towers=False)
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            if (count := kind.from_config(config).num_parameters()) > _MOST_PARAMETERS:
                raise ValueError(f"its configuration, shrunk, still has {count:,} parameters")
        torch.manual_seed(0)
        return stir(kind.from_config(config, attn_implementation="eager", dtype=torch.float32)).train()
