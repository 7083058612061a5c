"""What a patched model never makes, and what it does not keep for the backward pass."""

import json
import runpy
import sys
import weakref
from pathlib import Path

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.patching import mlp
from tinsmith.models.patching.masks import CausalMask
from tinsmith.nn.checkpoint import recompute_input

from support.families import (
    eager_gemma_with_vision,
    eager_model,
    loss_and_gradients,
    packed_batch,
    padded_batch,
    patched_copy,
)

INNER = 88  # no other axis has this size
LONG = 1500


class Tensors(TorchDispatchMode):
    """Notes the shape of each op's results, and which of their storages are still alive."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.made += [(func, each.shape, weakref.ref(each.untyped_storage())) for each in tensors]
        return result

    def alive(self, width):
        rows = {(2, 14, width), (28, width)}
        return len({id(storage()) for _, shape, storage in self.made if shape in rows and storage() is not None})

    def matmuls(self):
        return sum(func.overloadpacket.__name__ in ("mm", "addmm", "addmm_") for func, _, _ in self.made)


@pytest.mark.parametrize("layout", ["left", "packed", "static cache", "with vision"])
def test_no_mask_or_scores_of_length_squared(layout):
    eager = eager_model("gemma2", max_position_embeddings=2 * LONG)
    model = patched_copy(eager_gemma_with_vision() if layout == "with vision" else eager)
    batch = packed_batch([(700, 800)])[0] if layout == "packed" else padded_batch("left", LONG)
    batch = {name: each[:1] for name, each in batch.items()}
    if layout == "with vision":
        batch["token_type_ids"] = torch.zeros(1, LONG, dtype=torch.long)
    with Tensors() as tensors:
        if layout == "static cache":
            del batch["labels"]
            model.eval().generate(**batch, max_new_tokens=2, cache_implementation="static")
        else:
            loss_and_gradients(model, batch)
    assert max(sum(size >= LONG for size in shape) for _, shape, _ in tensors.made) == 1


@pytest.mark.parametrize("adapter", [None, {}, {"lora_dropout": 0.1}, {"use_dora": True}], ids=str)
def test_of_the_mlp_only_gate_and_up_are_kept(adapter):
    eager = eager_model(intermediate_size=INNER, dtype=torch.bfloat16)
    if adapter is not None:
        eager = peft.get_peft_model(eager, peft.LoraConfig(target_modules=["q_proj", "down_proj"], **adapter))
    model = patched_copy(eager)
    with Tensors() as tensors:
        loss = model(**padded_batch()).loss
    assert tensors.alive(INNER) == 2 * 2
    assert tensors.alive(model.config.vocab_size) == 0
    loss.backward()
    assert tensors.alive(INNER) == 0


@pytest.mark.parametrize(("dropout", "nests"), [(0.0, False), (0.1, True)])
def test_under_a_checkpoint_only_a_down_projection_that_copies_its_input_gets_another(dropout, nests, monkeypatch):
    config = peft.LoraConfig(target_modules=["down_proj"], lora_dropout=dropout)
    model, nested = patched_copy(peft.get_peft_model(eager_model(), config)), []
    checkpoint_activations(model)
    monkeypatch.setattr(mlp, "recompute_input", lambda *args: nested.append(1) or recompute_input(*args))
    loss_and_gradients(model, padded_batch())
    assert bool(nested) == nests


@pytest.mark.parametrize(("adapted", "recomputed"), [(False, 0), (True, 1)])
def test_no_large_matmul_is_recomputed(adapted, recomputed):
    eager = eager_model()
    if adapted:
        eager = peft.get_peft_model(eager, peft.LoraConfig(target_modules=["down_proj"]))
    counts = []
    for model in (patched_copy(eager), eager):
        block = next(module for name, module in model.named_modules() if name.endswith("mlp"))
        with Tensors() as tensors:
            block(torch.ones(2, 14, 64, requires_grad=True)).sum().backward()
        counts.append(tensors.matmuls())
    assert counts[0] == counts[1] + recomputed  # lora_a's


def test_a_model_that_computes_on_the_mask_gets_the_tensor():
    model, masks = patched_copy(eager_model("mistral")), []
    model.model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    batch = padded_batch("left")
    model(**batch)
    (mask,) = masks
    assert isinstance(mask, CausalMask)
    expected = torch.ones(14, 14).tril().triu(-3).bool() & batch["attention_mask"].bool()[:, None, None]
    for found in (mask[:, :], ~~mask, torch.cat([mask]), mask.to(torch.bool), mask.clone(), expected & mask):
        assert torch.equal(found, expected)


def test_the_benchmark_compares_like_with_like(monkeypatch, capsys):
    script = str(Path(__file__).parents[3] / "benchmarks" / "training_step.py")
    stacks = ["--stacks", "plain+torch", "patched+torch", "patched+8bit"]
    monkeypatch.setattr(sys, "argv", [script, "--model=tiny", "--seq-len=16", "--steps=1", "--device=cpu", *stacks])
    runpy.run_path(script, run_name="__main__")
    losses = [json.loads(line)["last_loss"] for line in capsys.readouterr().out.splitlines()]
    assert losses == pytest.approx([losses[0]] * 3, rel=torch.finfo(torch.bfloat16).eps)
