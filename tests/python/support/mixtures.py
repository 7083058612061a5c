"""Tiny mixtures of experts, and oracles for them that take nothing of Tinsmith's but its quantizer of matrices."""

import copy
import functools

import torch

from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight, quantize_weight

from support.published import lively, traits
from support.tiny_model import VOCABULARY_SIZE, tiny_model, tiny_tokenizer

TOKENS = torch.randint(4, VOCABULARY_SIZE, (2, 11), generator=torch.Generator().manual_seed(0))
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
_OTHERS = {
    "deepseek_v3": {**_ROUTED, **_LATENT, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "granitemoe": {"num_local_experts": 5, "intermediate_size": 20},  # a group of 2,048 weights spans two experts
    "nemotron_h": {
        **_ROUTED,
        **MAMBA,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 32,
    },
}
MIXTURES = ("qwen3_moe", "qwen3_5_moe", "gpt_oss", "gemma4_moe", "mixtral", *_OTHERS)


@functools.cache
def _mixture(name):
    model_type, changes = (name, _OTHERS[name]) if name in _OTHERS else traits(name)
    return lively(tiny_model(model_type, **changes, **({"swiglu_limit": 1.0} if name == "gpt_oss" else {})))


def mixture(name):
    """In training mode, with transformers' plain loop over the experts."""
    model = copy.deepcopy(_mixture(name)).train()
    model.config._experts_implementation = "eager"
    return model


def save(name, *, stacked=False):
    """Into base/. Its files hold the experts as that family publishes them, unless they are to be `stacked`."""
    mixture(name).save_pretrained("base", save_original_format=not stacked)
    tiny_tokenizer().save_pretrained("base")
    return "base"


def experts_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Experts")]


def is_stack(name):
    return ".experts." in name and name.endswith("_proj")


@torch.no_grad()
def rounded_to(scheme, model, names):
    """The model, with those weights as the scheme rounds them. Blocks run along an expert's inputs."""
    for name in names:
        weight = model.get_parameter(name)
        if getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
            weight = weight.mT
        quantized = quantize_weight(weight.flatten(0, -2), scheme)
        weight.copy_(dequantize_weight(quantized, QuantizedLayout.of(quantized), weight.dtype).view(weight.shape))
    return model


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits.cpu()


def loss_and_gradients(model):
    tokens = TOKENS.to(model.device)
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    trained = {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach().cpu()} | trained


def assert_near(got, expected, tolerance=2e-4):
    """Of two dicts of tensors, relative to the largest value of each."""
    assert got.keys() == expected.keys()
    for name, each in expected.items():
        slack = tolerance * float(each.abs().max()) + 1e-7
        torch.testing.assert_close(got[name], each, rtol=0, atol=slack, msg=lambda text, name=name: f"{name}: {text}")
