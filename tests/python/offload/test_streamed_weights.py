"""Streaming through the loader, against the same model in memory."""

import fcntl
import gc
import os
import shutil
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.models import weight_cache
from tinsmith.models.adapters.injection import AdapterOptions, add_adapter
from tinsmith.models.files.stored_tensor import TensorFile
from tinsmith.models.loading import checkpoint_activations, keep_activations, load_weights
from tinsmith.models.opening import open_source
from tinsmith.models.patching.replaying import layers_of, replay_layers, replayable_layers
from tinsmith.models.streamed_loading import Streaming
from tinsmith.nn import weight_stream
from tinsmith.nn.streamed import StreamedWeight
from tinsmith.nn.weight_stream import repeated_blocks, spread, stream_of
from tinsmith.planning.streaming import stream_uses

from support import quantized_bases
from support.published import lively, traits
from support.runners import DEVICES
from support.tiny_model import VOCABULARY_SIZE, tiny_model

LAYERS = 4
TOKENS = torch.randint(4, VOCABULARY_SIZE, (3, 2, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def save(name="llama", dtype=torch.float32, seed=0, **options):
    model_type, changes = traits(name)
    if kinds := changes.get("layer_types"):
        changes = changes | {"layer_types": (LAYERS * kinds)[:LAYERS]}
    model = lively(tiny_model(model_type, seed=seed, **changes | {"num_hidden_layers": LAYERS}))
    model.to(dtype).save_pretrained("base", **options)


def load(streamed, quantize=None, device="cpu", dtype=torch.float32, folder="base"):
    source = open_source(folder, AutoModelForCausalLM, lambda *_: None, None)
    streaming = Streaming(Path("cache"), lambda _: streamed)
    return load_weights(source, dtype, torch.device(device), quantize, trainable=True, streaming=streaming)


def adapted(model, method="lora", kept=None, replay=False, **options):
    add_adapter(model, AdapterOptions(method, rank=4, **options), seed=0, task_type="CAUSAL_LM")
    tinsmith.patch(model.train())
    if replay:
        replay_layers(model, graphs=False)
    if kept is not None:
        checkpoint_activations(model)
        keep_activations(list(replayable_layers(model).values()), kept)
    return model


def trained(model):
    """The losses of some steps, with a pass without gradients between them, and what they leave in the adapter."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    results = []
    for tokens in TOKENS.to(model.device):
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        with torch.no_grad():
            for each in parameters:
                each -= each.grad.sign() / 100
                each.grad = None
            results += [loss.detach(), model(tokens, labels=tokens, use_cache=False).loss]
    return [*results, *parameters]


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    assert all(map(torch.equal, found, expected))


def streamed_names(model):
    return [name for name, each in model.state_dict().items() if isinstance(each, StreamedWeight)]


def cached():
    return sorted(Path("cache").rglob("*.safetensors"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "quantize", "streamed", "options"),
    [
        ("llama", "none", 4, {}),
        ("llama", "nf4", 3, {"kept": 2, "replay": True}),
        ("llama", "int8", 4, {"kept": 0, "dora": True}),
        ("llama", "none", 4, {"dora": True, "replay": True}),
        ("llama", "nf4", 4, {"method": "lokr"}),
        ("qwen3_moe", "none", 4, {"kept": 1}),
        ("qwen3_moe", "nf4", 3, {"target_layers": ("q_proj", "gate_up_proj")}),
        ("gpt_oss", "int8", 4, {"kept": 0}),
        ("qwen3_5_text", "nf4", 4, {"kept": 0}),
        ("gemma4", "none", 4, {}),  # whose last layers take their keys from earlier ones
    ],
)
def test_training_is_bit_for_bit_the_same(name, quantize, streamed, options, device):
    save(name)
    expected = trained(adapted(load(0, quantize, device), **options))
    model = adapted(load(streamed, quantize, device), **options)
    assert len(stream_of(model)) == streamed
    assert_same(trained(model), expected)
    assert len(cached()) == LAYERS * (quantize != "none")
    if options.get("replay"):
        assert layers_of(model).tapes
        assert not layers_of(model).refusals


def test_with_two_slots_as_on_a_card(monkeypatch):
    save()
    expected, on_a_card = trained(adapted(load(0))), weight_stream.Buffers.of
    monkeypatch.setattr(weight_stream.Buffers, "of", lambda blocks, _: on_a_card(blocks, "cuda"))
    assert_same(trained(adapted(load(LAYERS))), expected)


def test_two_forward_passes_may_share_a_backward_pass():
    def gradients(model):
        sum(model(tokens, labels=tokens, use_cache=False).loss for tokens in TOKENS[:2]).backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    save()
    assert_same(gradients(adapted(load(LAYERS))), gradients(adapted(load(0))))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_weights_in_another_dtype_are_cached_and_saved_quantized_ones_are_not(name):
    save(name, torch.bfloat16)
    assert_same(*([load(count)(TOKENS[0]).logits] for count in (2, 0)))
    assert len(cached()) == LAYERS
    shutil.rmtree("cache")
    tinsmith.from_pretrained("base", quantize="nf4", dtype="float32", device="cpu").save_pretrained("quantized")
    model = load(LAYERS, folder="quantized")
    assert_same([model(TOKENS[0]).logits], [load(0, "nf4")(TOKENS[0]).logits])
    assert stream_of(model).traffic[0] > 0
    assert cached() == []


@pytest.mark.parametrize("publish", [quantized_bases.fp8, quantized_bases.mxfp4])
def test_another_librarys_format_streams_from_the_cache(publish):
    publish(Path("base"))
    assert_same(*([load(count)(TOKENS[0]).logits] for count in (2, 0)))
    assert len(cached()) == 2


def test_what_transformers_converts_streams_too(monkeypatch):
    save("qwen3_moe")
    monkeypatch.setattr("tinsmith.models.expert_loading.stored_stacks", lambda *_: {})
    model = load(LAYERS)
    assert "model.layers.0.mlp.experts.gate_up_proj" in streamed_names(model)
    assert_same([model(TOKENS[0]).logits], [load(0)(TOKENS[0]).logits])


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_the_plan_counts_what_is_held_and_what_is_read(quantize):
    def held(model):
        tensors = [*model.parameters(), *model.buffers()]
        return sum(each.nbytes for each in tensors if not isinstance(each, StreamedWeight))

    save()
    use = stream_uses(adapted(load(0, quantize, "meta")), "cpu", frozen_only=True)[3]
    model = adapted(load(3, quantize))
    stream = stream_of(model)
    slots = sum(each.nbytes for slot in stream._slots for each in slot)
    assert held(adapted(load(0, quantize))) - held(model) - slots == use.saved
    assert {name.split(".")[2] for name in streamed_names(model)} == {"0", "2", "3"}

    model(TOKENS[0], labels=TOKENS[0]).loss.backward()
    ops = weight_stream.library.ops()
    with mock.patch.object(ops, "_weights_deliver", wraps=ops._weights_deliver) as deliveries:
        model(TOKENS[0], labels=TOKENS[0]).loss.backward()
    assert deliveries.call_count * slots == use.both
    assert stream.traffic[1] == 0


def test_outside_its_turn_a_weight_reads_right_and_refuses_a_change():
    save()
    model, whole = load(LAYERS), load(0)
    model(TOKENS[0])
    assert_same(*(list(each.state_dict().values()) for each in (model, whole)))
    with pytest.raises(UsageError, match="streams from disk cannot be changed"):
        model.model.layers[0].mlp.up_proj.weight.data.mul_(2)


def test_the_stream_goes_with_its_model():
    save()
    model = load(LAYERS)
    stream = weakref.ref(stream_of(model))
    model(TOKENS[0])
    del model
    gc.collect()
    assert stream() is None


def test_a_base_that_is_overwritten_ends_the_run():
    save()
    model = load(LAYERS)
    with Path("base/model.safetensors").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(UsageError, match=r"model\.safetensors has been written to"):
        model(TOKENS[0])


def test_it_passes_the_audit():
    save()
    with mps_audit() as report:
        trained(adapted(load(LAYERS, "nf4"), kept=1))
    assert not report.findings, report


def test_blocks_are_found_in_any_module():
    def block():
        return nn.ModuleDict({"out": nn.ModuleList([nn.Linear(2, 2), nn.Dropout()])})

    stage = nn.ModuleDict({"inner": nn.ModuleList([block(), block()])})
    model = nn.ModuleDict({"stages": nn.ModuleList([stage]), "last": nn.ModuleList([block()]), "head": nn.Linear(2, 2)})
    assert list(repeated_blocks(model)) == ["stages.0.inner.0", "stages.0.inner.1", "last.0"]
    assert (spread(3, 9), spread(4, 4)) == ([1, 4, 7], [0, 1, 2, 3])


# The cache.


def test_a_later_run_reads_none_of_the_bases_matrices_and_writes_nothing(monkeypatch):
    save()
    load(1, "nf4")
    before = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*") if path.is_file()}
    tensors = TensorFile(Path("base/model.safetensors")).tensors()
    matrices = {each.offset for key, each in tensors.items() if key.endswith("_proj.weight")}
    monkeypatch.setattr("tinsmith.models.files.provenance.checksums", None)
    with mock.patch.object(TensorFile, "fill", autospec=True, side_effect=TensorFile.fill) as fill:
        model = load(2, "nf4")
    offsets = {call.args[2] for call in fill.call_args_list if call.args[0].path.parent.name == "base"}
    assert offsets
    assert offsets.isdisjoint(matrices)
    trained(adapted(model))
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*") if path.is_file()} == before


def test_another_base_scheme_or_dtype_has_its_own_files():
    save()
    load(1, "nf4"), load(1, "int8"), load(1, "nf4", dtype=torch.bfloat16)
    save(seed=1)
    assert_same(*([load(count, "nf4")(TOKENS[0]).logits] for count in (LAYERS, 0)))
    assert len(cached()) == 4 * LAYERS


def test_what_a_killed_run_left_is_completed():
    save()
    load(1, "nf4")
    whole, cut, missing, _ = files = cached()
    contents, written = [each.read_bytes() for each in files], whole.stat().st_mtime_ns
    names = {each.name for each in whole.parent.iterdir()}
    os.truncate(cut, 2000)
    missing.rename(missing.with_name(".some.safetensors.tinsmith-new"))
    load(1, "nf4")
    assert [each.read_bytes() for each in files] == contents
    assert whole.stat().st_mtime_ns == written
    assert {each.name for each in whole.parent.iterdir()} == names


@pytest.mark.parametrize("harm", ["bytes", "another layer's file", "seal"])
def test_a_damaged_file_is_made_again_and_a_touched_one_is_kept(harm):
    save()
    load(1, "nf4")
    damaged, touched, *_ = files = cached()
    contents = [each.read_bytes() for each in files]
    if harm == "seal":
        damaged.with_suffix(".seal").write_bytes(b"\xff")
    damaged.write_bytes(contents[1] if harm == "another layer's file" else contents[0][:-64] + bytes(range(64)))
    for each in (damaged, touched):
        os.utime(each, ns=(1, 10**9))
    load(1, "nf4")
    assert [each.read_bytes() for each in files] == contents
    assert touched.stat().st_mtime_ns == 10**9
    with mock.patch.object(weight_cache, "_seal") as seal:  # which follows every reading of a whole file
        load(1, "nf4")
    assert not seal.called


def test_a_second_process_waits_and_then_takes_the_first_ones_files(monkeypatch):
    entry, waiting = weight_cache.Entry("key", 4, lambda: {"weight": torch.ones(1)}), threading.Event()
    weight_cache.cached_blocks(Path("first"), [entry])
    monkeypatch.setattr(weight_cache, "note", lambda _: waiting.set())
    Path("cache").mkdir()
    found = []
    second = threading.Thread(
        target=lambda: found.extend(weight_cache.cached_blocks(Path("cache"), [entry._replace(make=None)]))
    )
    with Path("cache/lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second.start()
        assert waiting.wait(60)
        shutil.copytree("first", "cache", dirs_exist_ok=True)
    second.join()
    assert found[0]["weight"].read() == 1


def test_a_full_disk_is_refused_before_anything_is_written(monkeypatch):
    save()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=100_000))
    with pytest.raises(UsageError, match=r"they take 0\.4 MB, and 0\.1 MB are free.*TINSMITH_CACHE_DIR"):
        load(1, "nf4")
    assert cached() == []


def test_a_cache_that_has_long_gone_unused_makes_room():
    save()
    load(1, "nf4")
    (own := cached()[0].with_name("notes.txt")).write_text("mine")
    os.utime(own.parent, (0, 0))
    load(1, "int8")
    assert list(own.parent.iterdir()) == [own]
    assert len(cached()) == LAYERS
