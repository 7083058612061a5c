"""Tiny models of the dense families, batches for them, and the eager model as their oracle."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from transformers import AutoModelForImageTextToText, Gemma3Config

import tinsmith

from support.tiny_model import VOCABULARY_SIZE, tiny_model

IGNORED = -100
LENGTH = 14
OPS = ("attention", "rope", "rms_norm", "glu", "linear_cross_entropy")
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# Traits so strong that leaving one out would show.
_TRAITS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"tie_word_embeddings": True},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 9, **_MIXED},
    "gemma3_text": {"final_logit_softcapping": 1.5, "query_pre_attn_scalar": 9, **_MIXED},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 6},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
FAMILIES = list(_TRAITS)


def eager_model(family="llama", **changes):
    """In training mode, with weights large enough that attention is far from uniform and no norm is the identity."""
    return _stirred(tiny_model(family, **_TRAITS.get(family, {}) | changes))


def eager_gemma_with_vision():
    text = eager_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=3,
    )
    return _stirred(AutoModelForImageTextToText.from_config(config))


def _stirred(model):
    model.set_attn_implementation("eager")
    return stir(model).train()


@torch.no_grad()
def stir(model, only=""):
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def patched_copy(model, **options):
    twin = copy.deepcopy(model)
    tinsmith.patch(twin, **options)
    return twin


def tokens_of(rows=2, length=LENGTH):
    return torch.randint(4, VOCABULARY_SIZE, (rows, length), generator=torch.Generator().manual_seed(2))


def padded_batch(side="right", length=LENGTH):
    tokens = tokens_of(length=length)
    mask = torch.ones_like(tokens)
    mask[0, slice(0, 5) if side == "left" else slice(-5, None)] = 0
    # What is predicted from padding is arbitrary.
    labels = tokens.where((mask * mask.roll(1, 1)).bool(), IGNORED)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def packed_batch(rows=((6, 1, 7), (9, 5))):
    """The batch, and a padded one with a row for each of its samples."""
    tokens = tokens_of(len(rows), sum(rows[0]))
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    samples = [sample for row, lengths in zip(tokens, rows, strict=True) for sample in row.split(lengths)]
    apart = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return (
        {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, IGNORED)},
        {"input_ids": apart, "attention_mask": (apart > 0).long(), "labels": apart.where(apart > 0, IGNORED)},
    )


def loss_and_gradients(model, batch, device="cpu", **options):
    model.zero_grad()
    loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, **options).loss
    loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {"loss": loss.detach().cpu()} | {
        name: None if each is None else each.cpu() for name, each in trained.items()
    }


def assert_same(found, expected):
    """Each tensor within a hundred or so fp32 roundings of its largest value: two layers of sums of that length."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(each.abs().max() for name, each in expected.items() if name != "loss" and each is not None)
    for name, value in expected.items():
        if value is None:
            assert found[name] is None, name
        else:  # the floor is for gradients that are zero but for rounding, such as that of a key's bias
            assert (found[name] - value).abs().max() <= 2e-5 * max(value.abs().max(), floor), name


def kernels_on(runner):
    """Attention on the CPU is torch's."""
    rows = ["rope", "rms_norm", "glu", "cross_entropy"]
    return rows if runner.counted_as == "cpu" else ["attention", *rows]


@contextlib.contextmanager
def counting_ops():
    calls = Counter()

    def counted(name, op):
        return lambda *args, **kwargs: calls.update([name]) or op(*args, **kwargs)

    with mock.patch.multiple(tinsmith.ops, **{name: counted(name, getattr(tinsmith.ops, name)) for name in OPS}):
        yield calls
