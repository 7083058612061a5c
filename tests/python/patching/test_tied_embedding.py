import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.nn.embedding_gradient import shared_gradient

from support.rows import random
from support.tiny_model import VOCABULARY_SIZE, tiny_model

VOCAB_SIZE, WIDTH = 40, 8
TOKENS = torch.tensor([[5, 9, 5, 5, 0, 259, 7, 9], [9, 3, 0, 0, 1, 5, 200, 8]])


class Tables(TorchDispatchMode):
    """Keeps every storage that an op returns with the shape of a model's embedding."""

    def __init__(self, model):
        super().__init__()
        self._weight, self.made = model.lm_head.weight, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if getattr(each, "shape", None) == self._weight.shape and each.data_ptr() != self._weight.data_ptr():
                self.made[each.data_ptr()] = each.untyped_storage()
        return result


def gradient_of(embedding, tokens, lookup):
    rows, head = lookup(embedding, embedding.weight, tokens.to(embedding.weight.device))
    (rows.sin().sum() + head.square().sum()).backward()
    return embedding.weight.grad.cpu().double()


def embed_tied(embedding, weight, tokens):
    with shared_gradient(embedding) as tied:
        return embedding(tokens), tied.weight


def plainly(embedding, weight, tokens):
    return embedding(tokens), weight


def summed(model, device="cpu"):
    tokens = TOKENS.to(device)
    places = torch.arange(tokens.numel(), device=device).view_as(tokens)[:, :-1].flatten()
    return Scorer(model).cross_entropy(Tokens(tokens, None, places, tokens[:, 1:].flatten()))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.sampled_from([None, 0, 3, -VOCAB_SIZE + 1]))
def test_repeated_tokens_and_padding_get_torchs_gradient(runner, tokens, padding):
    embedding = nn.Embedding.from_pretrained(random(VOCAB_SIZE, WIDTH), freeze=False, padding_idx=padding)
    expected = gradient_of(copy.deepcopy(embedding).double(), torch.tensor([tokens]), plainly)
    found = gradient_of(embedding.to(runner.device), torch.tensor([tokens]), embed_tied)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", [{"max_norm": 0.5}, {"scale_grad_by_freq": True}, {"sparse": True}])
def test_unusual_lookups_are_left_to_torch(options):
    embedding, tokens = (
        nn.Embedding.from_pretrained(random(VOCAB_SIZE, WIDTH), False, **options),
        torch.tensor([1, 1, 2]),
    )
    expected = gradient_of(copy.deepcopy(embedding), tokens, plainly)
    assert torch.equal(gradient_of(embedding, tokens, embed_tied), expected)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma", "gemma2", "gemma3_text"])
def test_a_tied_model_gets_the_eager_gradients(runner, model_type, checkpointed):
    model = tiny_model(model_type, tie_word_embeddings=True, pad_token_id=0).train()
    for module in model.modules():
        module.p = 0.0
    eager = copy.deepcopy(model)
    (eager(TOKENS, labels=TOKENS).loss * TOKENS[:, 1:].numel()).backward()
    tinsmith.patch(model.to(runner.device))
    if checkpointed:
        checkpoint_activations(model)
    summed(model, runner.device).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_table_is_made_for_both_gradients(dtype):
    model = tiny_model(tie_word_embeddings=True, dtype=dtype).train()
    tinsmith.patch(model)
    with Tables(model) as tables:
        summed(model).backward()
    assert model.lm_head.weight.grad.shape == (VOCABULARY_SIZE, 64)
    assert len(tables.made.keys() - {model.lm_head.weight.grad.data_ptr()}) == 0


def test_a_backward_pass_may_be_repeated():
    model = tiny_model(tie_word_embeddings=True).train()
    tinsmith.patch(model)
    loss, weight = summed(model), model.lm_head.weight
    first, second = (torch.autograd.grad(3 * loss, weight, retain_graph=again)[0] for again in (True, False))
    assert torch.equal(first, second)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_passes_the_mps_audit(dtype):
    with mps_audit() as report:
        model = tiny_model(tie_word_embeddings=True, pad_token_id=0, dtype=dtype).to("mps").train()
        tinsmith.patch(model)
        summed(model, "mps").backward()
    assert not report.findings, report
