"""Only the one instance changes, and it still serves transformers' own tools."""

import copy
import functools
import gc
import inspect
import io
import weakref

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    Cache,
    CompileConfig,
    ContinuousBatchingConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)
from transformers.models.llama import modeling_llama

import tinsmith
from tinsmith.nn.instances import with_globals

from support.families import (
    FAMILIES,
    IGNORED,
    OPS,
    assert_same,
    counting_ops,
    eager_model,
    loss_and_gradients,
    packed_batch,
    padded_batch,
    patched_copy,
    tokens_of,
)


def test_classes_globals_and_a_shared_configuration_are_untouched():
    def definitions():
        classes = [each for each in vars(modeling_llama).values() if inspect.isclass(each)]
        return dict(vars(modeling_llama)), [getattr(each, "forward", None) for each in classes]

    other = eager_model()
    model, before = LlamaForCausalLM(other.config), definitions()
    tinsmith.patch(model)
    assert definitions() == before
    assert other.config._attn_implementation == "eager"
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    with counting_ops() as calls:
        other(**padded_batch())
    assert not calls


def test_with_globals_reaches_through_decorators_and_leaves_the_original():
    def doubled(function):
        return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))

    @doubled
    @doubled
    def original(a, b=10, *, c=100):
        return IGNORED + a + b + c

    rebound = with_globals(original, {"IGNORED": 0})
    assert (rebound(1), inspect.unwrap(rebound)(1), original(1)) == (444, 111, 4 * (IGNORED + 111))
    assert (rebound.__qualname__, inspect.signature(rebound)) == (original.__qualname__, inspect.signature(original))


def test_weights_and_saved_files_are_as_they_were(tmp_path):
    model = eager_model("qwen3")
    model.save_pretrained(tmp_path / "before")
    parameters, names, text = list(model.parameters()), list(model.state_dict()), repr(model)
    random_state = torch.get_rng_state()
    assert tinsmith.patch(model) == tinsmith.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), repr(model)) == (names, text)
    model.save_pretrained(tmp_path / "after")
    before, after = ({each.name: each.read_bytes() for each in folder.iterdir()} for folder in tmp_path.iterdir())
    assert before == after
    with counting_ops() as calls:
        AutoModelForCausalLM.from_pretrained(tmp_path / "after")(**padded_batch())
    assert not calls


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    eager = eager_model("phi3")
    model = patched_copy(eager)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    with counting_ops() as calls:
        assert_same(loss_and_gradients(twin, padded_batch()), loss_and_gradients(eager, padded_batch()))
    assert set(calls) == set(OPS)


def test_deleting_the_model_frees_it_at_once():
    model = patched_copy(eager_model())
    loss_and_gradients(model, padded_batch())
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def assert_generate_alike(eager, device="cpu", **options):
    batch = padded_batch("left")
    inputs = {name: batch[name].to(device) for name in ("input_ids", "attention_mask")}
    if "prompt_lookup_num_tokens" in options:
        inputs = {"input_ids": inputs["input_ids"][1:, :7].repeat(1, 2)}
    options |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    options.setdefault("disable_compile", True)
    eager.eval().to(device)
    with counting_ops() as calls:
        found, expected = (model.generate(**inputs, **options) for model in (patched_copy(eager), eager))
    assert calls["attention"]
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, cache):
    assert_generate_alike(eager_model(family), cache_implementation=cache)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
    ],
    ids=lambda options: " ".join(options),
)
def test_other_ways_to_generate(options):
    assert_generate_alike(eager_model("gemma2"), **options)


def test_generate_with_a_compiled_decoding_step():
    settings = CompileConfig(fullgraph=True, backend="eager", mode=None)
    settings._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": settings, "disable_compile": False}
    assert_generate_alike(eager_model(num_hidden_layers=1), **options)


def test_generate_on_each_back_end(runner):
    assert_generate_alike(eager_model("gemma2"), runner.device)


def test_generate_with_the_caches_of_a_device(real_device, monkeypatch):
    # transformers 5.17 may fetch a layer back before it has been copied out, with any attention.
    prefetch = Cache.prefetch
    monkeypatch.setattr(Cache, "prefetch", lambda *arguments: torch.cuda.synchronize() or prefetch(*arguments))
    for cache in ("offloaded", "offloaded_static") if real_device.type == "cuda" else ("static",):
        assert_generate_alike(eager_model("qwen2"), real_device, cache_implementation=cache)


def test_the_paged_cache_gets_transformers_attention_while_it_runs():
    model = patched_copy(eager_model()).eval()
    expected = model.generate(tokens_of(1), max_new_tokens=3)[0, -3:].tolist()
    sizes = ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=32)
    results = model.generate_batch(
        tokens_of(1).tolist(), max_new_tokens=3, continuous_batching_config=sizes, progress_bar=False
    )
    assert [each.generated_tokens for each in results.values()] == [expected]
    assert model.config._attn_implementation == "tinsmith"


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_logits_come_back_outside_training_or_if_asked_for(family):
    eager, batch = eager_model(family), {"input_ids": tokens_of(), "labels": tokens_of()}
    batch["output_hidden_states"] = True
    expected = eager(**batch)
    with torch.no_grad():
        outputs = [patched_copy(eager)(**batch)]
    outputs += [patched_copy(eager).eval()(**batch), patched_copy(eager, keep_logits=True)(**batch)]
    for found in outputs:
        assert type(found) is type(expected)
        assert found.keys() == expected.keys()
        for name in ("loss", "logits", "hidden_states"):
            torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-5)
    found = patched_copy(eager)(batch.pop("input_ids"), **batch, return_dict=False)
    torch.testing.assert_close(found[:2], expected[:2])


def test_asking_for_attention_weights_warns_and_the_remedy_works():
    model = patched_copy(eager_model())
    with pytest.warns(UserWarning, match="set_attn_implementation"):
        model(tokens_of(), output_attentions=True)
    model.set_attn_implementation("eager")
    assert len(model(tokens_of(), output_attentions=True).attentions) == 2


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_no_targets_give_zero_loss_and_gradient(count):
    batch = {"input_ids": tokens_of(), "labels": torch.full_like(tokens_of(), IGNORED)}
    found = loss_and_gradients(patched_copy(eager_model()), batch, num_items_in_batch=count)
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 100},
        {"shift_labels": tokens_of().flip(1)},
        {"ignore_index": int(tokens_of()[0, 3])},
        {"logits_to_keep": 4, "shift_labels": tokens_of(length=4)},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_options_of_transformers_loss(options):
    eager, batch = eager_model(), {"input_ids": tokens_of(), "labels": tokens_of()}
    assert_same(loss_and_gradients(patched_copy(eager), batch, **options), loss_and_gradients(eager, batch, **options))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trainer_weighs_micro_batches_of_1_and_20_targets_as_it_does_unpatched(tmp_path):
    rows = [{"input_ids": row, "labels": row.clone(), "unused": 0} for row in tokens_of(length=21)]
    rows[0]["labels"][:-1] = IGNORED
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.1, optim="sgd", use_cpu=True, **options)

    def train(model):
        trainer = Trainer(model, arguments, train_dataset=rows)
        loss = torch.tensor(trainer.train().training_loss)
        return model.state_dict() | {"loss": loss, "logits": torch.tensor(trainer.predict(rows).predictions[0][0])}

    eager = eager_model()
    with counting_ops() as calls:
        found = train(patched_copy(eager))
    assert_same(found, train(eager))
    assert set(calls) == set(OPS)


def test_torch_compile_takes_the_whole_model():
    eager = eager_model("mistral", num_hidden_layers=1)
    ours, theirs = packed_batch()
    model = patched_copy(eager)
    # Older compilers cannot look into the closures that describe the mask, and break the graph there.
    model.compile(backend="aot_eager", fullgraph=torch.__version__ >= "2.16")
    assert_same(loss_and_gradients(model, ours, use_cache=False), loss_and_gradients(eager, theirs))
