"""Large frozen embeddings stay in their file, and nothing but the memory can tell."""

import copy
import io
import math
import os

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.models import deferring
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import open_model
from tinsmith.nn.deferred import DeferredParameter

from support import quantized_bases
from support.families import tokens_of
from support.published import publish
from support.tiny_model import VOCABULARY_SIZE, save_tiny_model, tiny_model


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(deferring, "LEAST_TABLE_ELEMENTS", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16)


def load(folder, **options):
    return tinsmith.from_pretrained(folder, **{"quantize": "int8", "dtype": "float32", "device": "cpu"} | options)


def in_memory(folder, dtype=torch.float32):
    return tinsmith.quantize(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), "int8")


def on_disk(model):
    return [name for name, each in model.named_parameters() if isinstance(each, DeferredParameter)]


@torch.no_grad()
def logits(model, device="cpu"):
    return model(tokens_of().to(device)).logits


def with_adapter(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)
    return peft.get_peft_model(model, config)


def step(model):
    optimizer = tinsmith.optim.AdamW(model.parameters(), lr=0.01)
    model.train()(tokens_of(), labels=tokens_of()).loss.backward()
    optimizer.step()
    return logits(model.eval())


@pytest.fixture(scope="module")
def layers(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferring, "LEAST_TABLE_ELEMENTS", 0)
        return [each.get_input_embeddings().requires_grad_(False) for each in (load(folder), in_memory(folder))]


@given(st.lists(st.integers(0, VOCABULARY_SIZE - 1) | st.integers(0, 4), max_size=40), st.booleans())
def test_a_lookup_gives_the_rows_bit_for_bit(layers, tokens, narrow):
    ours, theirs = layers
    tokens = torch.tensor(tokens, dtype=torch.int32 if narrow else torch.int64).repeat(2, 1).t()
    assert torch.equal(ours(tokens), theirs(tokens))
    assert torch.equal(ours.weight[tokens - 3], theirs.weight[tokens - 3])
    assert on_disk(ours) == ["weight"]
    with torch._C.DisableTorchFunctionSubclass():
        assert ours.weight.untyped_storage().nbytes() == 4


def test_a_token_with_no_row_is_refused(layers):
    with pytest.raises(IndexError, match="260 is out of range"):
        layers[0](torch.tensor([1, VOCABULARY_SIZE]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemma_4s_scaled_table_stays_and_its_tied_one_does_not(runner, tmp_path, dtype):
    model = load(publish("gemma4", tmp_path), dtype=dtype, device=runner.device)
    expected = in_memory(tmp_path, dtype).to(runner.device)
    assert torch.equal(logits(model, runner.device), logits(expected, runner.device))
    assert [name.split(".")[-2] for name in on_disk(model)] == ["embed_tokens_per_layer"]


@pytest.mark.parametrize("library", ["bitsandbytes_4bit", "mlx"])
def test_another_librarys_table_stays_as_planned(tmp_path, monkeypatch, library):
    getattr(quantized_bases, library)(tmp_path / "base")
    model = load(tmp_path / "base", quantize=None)
    planned = load_weights(open_model(str(tmp_path / "base")), torch.float32, torch.device("meta"))
    monkeypatch.setattr(deferring, "LEAST_TABLE_ELEMENTS", math.inf)
    assert torch.equal(logits(model), logits(load(tmp_path / "base", quantize=None)))
    assert len(on_disk(model)) == len(on_disk(planned)) == 1


def test_a_small_table_and_an_unquantized_model_are_in_memory(folder, monkeypatch):
    assert on_disk(load(folder, quantize=None)) == []
    monkeypatch.setattr(deferring, "LEAST_TABLE_ELEMENTS", 64 * VOCABULARY_SIZE + 1)
    assert on_disk(load(folder)) == []


def test_it_stays_through_an_adapters_whole_life(folder, tmp_path):
    model, expected = with_adapter(load(folder)), with_adapter(in_memory(folder))
    for each in (model, expected):
        tinsmith.patch(each)
        each.half().float().to("cpu")
    assert torch.equal(step(model), step(expected))
    model.save_pretrained(tmp_path)
    assert torch.equal(*(each.generate(tokens_of(), max_new_tokens=3) for each in (model, expected)))
    copied = copy.deepcopy(model)
    assert torch.equal(logits(copied), logits(expected))
    assert [len(on_disk(each)) for each in (model, copied, load(tmp_path))] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"trainable_token_indices": [3, 5, 7]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_peft_trains_merges_and_saves_the_embedding(folder, tmp_path, options):
    model, expected = with_adapter(load(folder), **options), with_adapter(in_memory(folder), **options)
    assert torch.equal(step(model), step(expected))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(expected))
    assert torch.equal(logits(tinsmith.merge(model)), logits(tinsmith.merge(expected)))


def resized(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(VOCABULARY_SIZE + 4, mean_resizing=False)
    return model


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def written(model):
    model.get_input_embeddings().weight.data[tokens_of()[0, 0]] = 1
    return model


def reloaded(model):
    state = model.requires_grad_(False).state_dict()
    model.load_state_dict(state | {"model.embed_tokens.weight": 2 * state["model.embed_tokens.weight"]})
    return model


def trained(model):
    step(model)
    return model


@pytest.mark.parametrize("use", [resized, pickled, written, reloaded, trained])
def test_whatever_needs_the_whole_table_brings_it_in(folder, use):
    model = use(load(folder))
    assert type(model.get_input_embeddings().weight) is nn.Parameter
    assert torch.equal(logits(model), logits(use(in_memory(folder))))


def test_a_table_that_came_in_under_inference_mode_can_train(folder):
    model = load(folder)
    with torch.inference_mode():
        model.get_input_embeddings().weight.sum()
    assert torch.equal(step(model), step(in_memory(folder)))


def test_a_model_can_be_saved_over_its_own_files(tmp_path):
    expected = logits(model := load(save_tiny_model(tmp_path)).requires_grad_(False))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(load(tmp_path)), expected)


def test_it_compiles(folder):
    model = load(folder)
    assert torch.equal(logits(torch.compile(model, backend="eager")), logits(in_memory(folder)))


def test_a_file_that_is_replaced_changes_nothing_and_one_that_is_overwritten_is_refused(tmp_path):
    file = save_tiny_model(tmp_path / "base") / "model.safetensors"
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    other = (tmp_path / "other" / file.name).read_bytes()
    expected = logits(model := load(file.parent))
    file.unlink()
    file.write_bytes(other)
    assert torch.equal(logits(model), expected)

    os.utime(file, (1, 1))  # a file's clock is coarse
    model = load(file.parent)
    file.write_bytes(other)
    with pytest.raises(UsageError, match=r"model\.safetensors has been written to"):
        logits(model)


def test_it_passes_the_mps_audit(folder):
    with mps_audit() as report:
        model = with_adapter(load(folder).to("mps"))
        tinsmith.patch(model)
        model(tokens_of().to("mps"), labels=tokens_of().to("mps")).loss.backward()
    assert on_disk(model)
    assert not report.findings, report
