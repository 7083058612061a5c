"""Laying a model's weights out for decoding changes its logits by no more than their format rounds."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tinsmith
from tinsmith.generation.generator import Generator, Request
from tinsmith.generation.matmuls import join_siblings
from tinsmith.generation.weights import prepare_for_decoding
from tinsmith.nn.quantized import QuantizedLinear

from support.adapters import adapted, lokr, lora
from support.families import eager_model, tokens_of
from support.runners import DEVICES, PORTABLE, name_of
from support.tiny_model import tiny_tokenizer

TOKENS = tokens_of(1)


def size_of(model):
    storages = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def assert_decodes_as(model, expected, rows=1, *, is_replayed=True):
    generator = Generator(model, tiny_tokenizer())
    answer = generator.answers([Request(TOKENS[0], 10)] * rows, rows)[0].tokens
    logits = expected(torch.tensor([TOKENS[0].tolist() + answer[:-1]])).logits
    assert (answer, generator.why_eager is None) == (logits[0, -10:].argmax(1).tolist(), is_replayed)


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def matmuls_of_a_step(model):
    stream = Generator(model, tiny_tokenizer(), replay=False).stream([Request(TOKENS[0], 3)])
    next(stream)
    with Counted() as counted:
        next(stream)
    return {name: count for name, count in counted.calls.items() if name in ("mm", "addmm", "quantized_matmul_kernel")}


@torch.no_grad()
def test_on_a_cpu_a_step_has_no_matmul_of_torchs():
    model = eager_model().eval()
    prepare_for_decoding(model)
    assert matmuls_of_a_step(model) == {"quantized_matmul_kernel": 2 * 4 + 1}


@pytest.mark.parametrize("runner", [PORTABLE], ids=name_of, indirect=True)  # where, as on a GPU, torch multiplies
@pytest.mark.usefixtures("runner")
@torch.no_grad()
def test_siblings_share_a_matmul_and_no_weight_is_held_twice():
    eager = eager_model().eval()
    model = copy.deepcopy(eager)
    prepare_for_decoding(model)
    join_siblings(model)
    assert size_of(model) == size_of(eager)
    assert matmuls_of_a_step(model) == {"addmm": 2 * 4, "mm": 1}
    assert_decodes_as(model, eager)
    # Once the layers have memory of their own again, the joined copy is stale.
    for each in (eager, model):
        each.double().float().model.layers[0].mlp.up_proj.weight.neg_()
    assert_decodes_as(model, eager)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [None, "nf4"])
@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", lora()), ("llama", lora(use_dora=True)), ("gpt2", lora(fan_in_fan_out=True)), ("qwen3", lokr())],
)
@torch.no_grad()
def test_an_adapter_is_merged_unless_its_base_is_quantized(family, config, scheme, device):
    base = eager_model(family)
    eager = adapted(tinsmith.quantize(base, scheme) if scheme else base, config).get_base_model().eval()
    model = copy.deepcopy(eager).to(device)
    prepare_for_decoding(model)
    assert any("base_layer" in each._modules for each in model.modules()) == bool(scheme)
    torch.testing.assert_close(model(TOKENS.to(device)).logits.cpu(), eager(TOKENS).logits, atol=1e-4, rtol=1e-4)
    # DoRA reads the whole weight for its norm, so a quantized one is dequantized in each step.
    assert_decodes_as(model, eager, is_replayed=not (scheme and getattr(config, "use_dora", False)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])  # untied; tied and scaled; tied
@torch.no_grad()
def test_a_quantized_head_and_its_tied_embedding_have_the_same_int8_values(family, device):
    eager = tinsmith.quantize(eager_model(family).eval(), "nf4")
    model = copy.deepcopy(eager).to(device)
    prepare_for_decoding(model, quantizes_head=True)
    head = eager.get_output_embeddings().weight
    assert size_of(model) < size_of(eager) - 0.7 * head.nbytes
    head.copy_(QuantizedLinear.from_weight(head, None, "int8").dequantized())
    torch.testing.assert_close(model(TOKENS.to(device)).logits.cpu(), eager(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert_decodes_as(model, eager, rows=2)
