import contextlib
import copy
import ctypes
import functools
import gc
import pickle
import random
import threading
import weakref
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tinsmith
from tinsmith.models.patching import packing
from tinsmith.models.patching.replaying import layers_of
from tinsmith.native import library
from tinsmith.replay import graphs, shelf
from tinsmith.replay import layers as layers_module

from support.every_model import eager_twin
from support.families import eager_model, stir
from support.replay import Twins, batch_of

FAMILIES = (
    "llama gpt2 gemma2 qwen3_5_text qwen3_5_moe_text qwen3_moe qwen3_vl gemma4_text gpt_oss lfm2 smollm3 deepseek_v3"
)
CHECKPOINT = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
either_way = pytest.mark.parametrize("checkpointed", [False, True], ids=["kept", "checkpointed"])


def adapted(model, quantize=None, config=peft.LoraConfig, **options):
    if quantize:
        tinsmith.quantize(model, quantize)
    torch.manual_seed(0)
    return stir(peft.get_peft_model(model, config(r=4, target_modules="all-linear", **options)), ".default").train()


def mlp_of(model, index=0):
    return next(each for name, each in model.named_modules() if name.endswith(f"layers.{index}.mlp"))


@either_way
@pytest.mark.parametrize("family", FAMILIES.split())
def test_a_family_trains_bit_for_bit_on_packed_rows(device, family, checkpointed):
    model = eager_model(family) if family in ("llama", "gpt2", "gemma2") else eager_twin(family)
    twins = Twins(model, checkpointed=checkpointed, device=device)
    for seed in range(4):
        before = twins.replays
        twins.step(batch_of(seed, form="packed"))
    # Two of Gemma 4's layers leave their keys in an argument, for the others.
    eager = 2 * (family == "gemma4_text")
    assert twins.replays - before == 2 * (model.config.get_text_config().num_hidden_layers - eager)
    assert len(twins.layers.refusals) == bool(eager)


@either_way
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "nf4", "lora_alpha": 12},
        {"quantize": "int8", "lora_dropout": 0.3},
        {"use_dora": True},
        {"config": peft.LoKrConfig},
    ],
    ids=["qlora", "dropout", "dora", "lokr"],
)
def test_adapters_train_bit_for_bit(device, options, checkpointed):
    twins = Twins(adapted(eager_model(), **options), checkpointed=checkpointed, device=device)
    for seed in range(4):
        before = twins.replays
        twins.step(batch_of(seed), seed)
    assert (twins.replays - before, twins.layers.refusals) == (4, [])
    if device.type == "cuda" and checkpointed and options.get("quantize") == "nf4":
        assert all(tape.graphs.launches for tape in twins.layers.tapes)


@either_way
def test_a_layer_that_saves_much_gets_no_graph(device, checkpointed, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_SAVED_BYTES", 1000)
    twins = Twins(adapted(eager_model(), "nf4"), checkpointed=checkpointed, device=device)
    with mock.patch.object(graphs, "suits", wraps=graphs.suits) as considered:
        for seed in range(4):
            twins.step(batch_of(seed), seed)
    assert twins.replays
    assert considered.called == checkpointed


def test_a_tape_launches_the_metal_kernels():
    if not library.has_emulator():
        pytest.skip("this build has no emulator")
    twins = Twins(adapted(eager_model(), "nf4"), checkpointed=True)
    with tinsmith.use_backend("emulator"):
        twins.step(batch_of(0, rows=1))
        twins.step(batch_of(1, rows=1))
        launches, replays = torch.ops.tinsmith._launches("glu", "metal"), twins.replays
        twins.replayed(**batch_of(2, rows=1)).loss.backward()
    assert (torch.ops.tinsmith._launches("glu", "metal") - launches, twins.replays - replays) == (4, 4)


def toggle_training(model):
    model.train(not model.training)


def rescale_adapter(model):
    mlp_of(model).up_proj.scaling["default"] *= 1.5


def toggle_adapter(model):
    layer = mlp_of(model).down_proj
    layer.enable_adapters(layer.disable_adapters)


def change_dropout(model):
    dropout = mlp_of(model).gate_proj.lora_dropout["default"]
    dropout.p = 0.5 - dropout.p


def toggle_frozen(model):
    weight = mlp_of(model).up_proj.lora_A["default"].weight
    weight.requires_grad_(not weight.requires_grad)


def exchange_weight(model):
    layer = mlp_of(model).up_proj.base_layer
    layer.weight = torch.nn.Parameter((layer.weight * 0.9).t().contiguous().t(), requires_grad=False)


def move_data(model):
    weight = mlp_of(model).gate_proj.lora_B["default"].weight
    weight.data = weight.data * 0.9


def change_epsilon(model):
    model.base_model.model.model.layers[1].input_layernorm.variance_epsilon += 0.1


def toggle_hook(model):
    mlp = mlp_of(model)
    if mlp._forward_hooks:
        mlp._forward_hooks.clear()
    else:
        mlp.register_forward_hook(lambda _, __, output: 2 * output)


def exchange_module(model):
    mlp = mlp_of(model)
    mlp.act_fn = torch.nn.SiLU() if isinstance(mlp.act_fn, torch.nn.ReLU) else torch.nn.ReLU()


def toggle_checkpoints(model):
    model._set_gradient_checkpointing(not model.base_model.model.model.layers[0].gradient_checkpointing, CHECKPOINT)


CHANGES = [
    lambda model: None,
    *(toggle_training, rescale_adapter, toggle_adapter, change_dropout, toggle_frozen, exchange_weight, move_data),
    *(change_epsilon, toggle_hook, exchange_module, toggle_checkpoints),
]
CONTEXTS = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: tinsmith.use_backend("torch"),
    lambda: torch.autocast("cpu", torch.bfloat16),
]


@pytest.mark.parametrize("change", CHANGES[1:])
def test_a_change_to_the_model_is_seen_at_once(change):
    twins = Twins(adapted(eager_model(), lora_dropout=0.1))
    for seed in range(7):
        if seed in (2, 5):
            for model in twins.models:
                change(model)
        before = twins.replays
        twins.step(batch_of(seed), seed)
    assert twins.replays > before


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(CHANGES),
            st.sampled_from(CONTEXTS),
            st.sampled_from([(2, 12), (3, 8), (1, 12)]),
            st.sampled_from(["plain", "packed", "padded", "late"]),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_no_history_makes_a_tape_freeze_anything(history):
    twins = Twins(adapted(eager_model("mistral"), lora_dropout=0.1))
    for turn, (change, context, shape, form) in enumerate(history):
        for model in twins.models:
            change(model)
        for seed in range(3 * turn, 3 * turn + 3):
            with context():
                twins.step(batch_of(seed, *shape, form), seed)
    assert twins.replays


def test_layers_of_one_kind_share_their_tapes_and_run_no_python(monkeypatch):
    twins = Twins(adapted(eager_model(num_hidden_layers=5), "nf4"), checkpointed=True)
    for seed in range(2):
        twins.step(batch_of(seed))
    monkeypatch.setattr(tinsmith.ops, "attention", None)
    launches = torch.ops.tinsmith._launches("glu", "cpu")
    twins.replayed(**batch_of(2)).loss.backward()  # the cache is off by default
    assert torch.ops.tinsmith._launches("glu", "cpu") == launches + 2 * 5
    assert len(twins.layers.tapes) == 2


def test_layers_that_read_their_index_get_tapes_of_their_own():
    class Indexed(torch.nn.Module):
        def __init__(self, index):
            super().__init__()
            self.layer_idx = index

        def forward(self, x):
            return x * (1, 2, 3)[self.layer_idx]

    model = eager_model(num_hidden_layers=3)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.act_fn = Indexed(index)
    twins = Twins(model)
    for seed in range(4):
        twins.step(batch_of(seed))
    assert (len(twins.layers.tapes), twins.layers.refusals) == (6, [])


class Odd(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.count = body, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.body(self, x)


def counting(self, x):
    self.count += 1
    return x * self.count


def keeping(self, x):
    self.total = x.detach().mean()
    return x * self.total


def summing(self, x):
    return x * self.total.add_(0.5).clone()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (counting, "it changes its attributes"),
        (keeping, "it changes its attributes"),
        (summing, "it changes an argument or a weight in place"),
        (lambda _, x: x * (1 + 0 * random.random()), "draws numbers in Python"),
        (lambda _, x: x * (1 + 0 * np.random.rand()), "draws numbers in Python"),
        (lambda _, x: x / x.detach().abs().max().item(), "it reads a value on the host"),
        (lambda _, x: x / float(x.detach().numpy().max()), "it reads a value on the host (numpy)"),
        (lambda _, x: x * ctypes_value(x), "a replay of it gave other results"),
    ],
)
def test_a_layer_that_cannot_be_replayed_runs_eagerly_and_is_named_once(capsys, body, reason):
    model = eager_model()
    model.model.layers[0].mlp.act_fn = Odd(body)
    twins = Twins(model)
    for seed in range(4):
        before = twins.replays
        twins.step(batch_of(seed))
    assert twins.replays - before == 2  # the other layer
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("a layer is not replayed: ")
    assert reason in line


class Schedule:
    scale = 1.0

    def apply(self, _, x):
        return x * self.scale


def scaled_by(kind):
    """A body for `Odd`, and a function that changes its scale."""
    schedule, table, array, scale = Schedule(), {"scale": 1.0}, np.ones(1), 1.0

    def change():
        nonlocal scale
        schedule.scale = table["scale"] = array[0] = scale = 2.0

    bodies = {
        "method": schedule.apply,
        "partial": functools.partial(Schedule.apply, schedule),
        "default": lambda _, x, table=table: x * table["scale"],
        "array": lambda _, x: x * float(array[0]),
        "variable": lambda _, x: x * scale,
    }
    return bodies[kind], change


@pytest.mark.parametrize("kind", ["method", "partial", "default", "array", "variable"])
def test_a_change_within_an_object_or_a_closure_is_seen_at_once(kind):
    twins, (body, change) = Twins(eager_model()), scaled_by(kind)
    for model in twins.models:
        for layer in model.model.layers:
            layer.mlp.act_fn = Odd(body)
    for seed in range(4):
        if seed == 2:
            change()
        before = twins.replays
        twins.step(batch_of(seed))
    assert (twins.replays - before, twins.layers.refusals) == (4, [])


def test_only_a_call_that_collects_from_a_part_runs_eagerly():
    twins = Twins(eager_twin("qwen3_moe"))
    for seed in range(3):
        before = twins.replays
        twins.step(batch_of(seed))
        states = [model(**batch_of(seed), output_hidden_states=True).hidden_states for model in twins.models]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (twins.replays - before, twins.layers.refusals) == (3 * len(twins.eager.model.layers), [])
    logits = [model(**batch_of(0), output_router_logits=True).router_logits for model in twins.models]
    torch.testing.assert_close(*logits, rtol=0, atol=0)
    assert twins.layers.refusals == ["its Qwen3MoeTopKRouter has a hook"]


@pytest.mark.parametrize("use_cache", [False, True])
def test_another_thread_sees_nothing_of_a_rehearsal(monkeypatch, use_cache):
    twins, tokens, answers = Twins(eager_model().eval()), batch_of(0)["input_ids"], []
    thread = threading.Thread(target=lambda: answers.append(twins.replayed(tokens, use_cache=use_cache).logits))
    record = layers_module.Passes._record

    def interrupted(*args):
        if thread.ident is None:
            thread.start()
            thread.join(0.2)
        record(*args)

    monkeypatch.setattr(layers_module.Passes, "_record", interrupted)
    twins.replayed(tokens, use_cache=False)
    thread.join()
    for model, (logits,) in zip(
        twins.models, ([twins.eager(tokens, use_cache=use_cache).logits], answers), strict=True
    ):
        logits.sum().backward()
        assert all(each.grad is not None for each in model.parameters())
    assert torch.equal(*(mlp_of(model, 1).up_proj.weight.grad for model in twins.models))
    assert (twins.layers.refusals, twins.replays > 0) == ([], True)


def test_a_probe_records_nothing():
    twins = Twins(eager_model(rms_norm_eps=3e-5))  # which no other test has probed
    assert packing.keeps_samples_apart(twins.replayed)
    assert (twins.layers.tapes, twins.layers.refusals) == ([], [])


def test_an_unloaded_adapter_is_freed():
    model = adapted(eager_model())
    tinsmith.patch(model, replay=True)
    model(**batch_of(0))
    weight = weakref.ref(mlp_of(model).up_proj.lora_A["default"].weight)
    model = model.merge_and_unload()
    model(**batch_of(0))
    gc.collect()
    assert weight() is None


def ctypes_value(x):
    """As an extension would read it, unseen by torch."""
    return ctypes.c_float.from_address(x.data_ptr()).value


@pytest.mark.parametrize(
    ("limit", "reason"), [("most_elements", "the device is the limit"), ("MOST_GRADIENT_BYTES", "gradients are large")]
)
def test_long_rows_and_large_gradients_stay_eager(monkeypatch, limit, reason):
    monkeypatch.setattr(layers_module, limit, 100 if limit.isupper() else lambda _: 100)
    twins = Twins(eager_model())
    for seed in range(2):
        twins.step(batch_of(seed))
    (refusal,) = twins.layers.refusals
    assert (reason in refusal, twins.replays) == (True, 0)


def test_the_oldest_tapes_make_room(monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_ENTRIES", 2)
    twins = Twins(eager_model())
    for length in (8, 9, 10, 11, 8):
        twins.step(batch_of(0, length=length))
    assert len(twins.layers.tapes) == 4


@either_way
def test_stepping_in_backward_gives_the_same_weights(checkpointed):
    twins = Twins(eager_model(), checkpointed=checkpointed)
    for model in twins.models:
        with tinsmith.optim.step_in_backward(tinsmith.optim.AdamW(model.parameters(), lr=1e-2, seed=0)):
            for seed in range(3):
                model(**batch_of(seed), use_cache=False).loss.backward()
    torch.testing.assert_close(twins.replayed.state_dict(), twins.eager.state_dict(), rtol=0, atol=0)
    assert twins.replays == 12


@either_way
def test_passes_may_overlap_accumulate_and_repeat(device, checkpointed):
    twins, outcomes = Twins(eager_model(), checkpointed=checkpointed, device=device), []
    for model in twins.models:
        batches = ({name: each.to(device) for name, each in batch_of(seed).items()} for seed in range(4))
        losses = [model(**batch, use_cache=False).logits.square().mean() for batch in batches]
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        outcomes.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*outcomes, **({"rtol": 0, "atol": 0} if device.type == "cpu" else {}))
    assert twins.replays


def test_an_input_that_is_also_used_later_adds_up_its_gradient_in_the_eager_order():
    twins, outcomes = Twins(eager_model()), []
    for model in twins.models * 2:
        x = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        outcomes += torch.autograd.grad((model.model(inputs_embeds=x)[0] * x).sum(), x)
    assert all(torch.equal(each, outcomes[0]) for each in outcomes)
    assert twins.replays == 8


def test_a_second_derivative_is_refused():
    model = Twins(eager_model()).replayed
    outputs = []
    model.model.layers[1].register_forward_hook(lambda *call: outputs.append(call[-1]))
    model(**batch_of(0))
    with pytest.raises(RuntimeError, match="a replayed layer cannot be differentiated twice"):
        torch.autograd.grad(outputs[0].sum(), model.model.layers[1].mlp.up_proj.weight, create_graph=True)


def test_a_cache_that_is_asked_for_is_filled():
    twins = Twins(eager_model())
    prompt = batch_of(0)["input_ids"]
    for _ in range(2):
        assert twins.replayed(prompt, use_cache=True).past_key_values.get_seq_length() == prompt.shape[1]
    answers = [model.eval().generate(prompt, max_new_tokens=5, do_sample=False) for model in twins.models]
    assert torch.equal(*answers)
    assert twins.layers.refusals == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_records_anew(duplicate):
    twins = Twins(eager_model())
    twins.step(batch_of(0))
    twins.models[1] = twins.replayed = duplicate(twins.replayed)
    twins.layers = layers_of(twins.replayed)
    assert not twins.layers.tapes
    twins.step(batch_of(1))
    assert twins.replays


def test_deleting_the_model_frees_its_weights_without_the_collector():
    model = eager_model()
    tinsmith.patch(model, replay=True)
    gc.collect()
    gc.disable()
    try:
        for seed in range(2):
            model(**batch_of(seed)).loss.backward()
        weight, layers = weakref.ref(mlp_of(model, 1).up_proj.weight.untyped_storage()), weakref.ref(layers_of(model))
        del model
        assert (weight(), layers()) == (None, None)
    finally:
        gc.enable()


def test_the_report_counts_the_layers():
    assert "replay (2)" in str(tinsmith.patch(eager_model(), replay=True))
    assert "left: replay in the model" in str(tinsmith.patch(torch.nn.Linear(2, 2), replay=True))
