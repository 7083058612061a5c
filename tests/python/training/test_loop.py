import copy
import math
import platform
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tinsmith import devices
from tinsmith.audit import mps_audit
from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.dataset import Dataset
from tinsmith.data.records.types import Pair
from tinsmith.language.task import LanguageTask
from tinsmith.models.scoring import Scorer
from tinsmith.ops.attention import delegation
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss, train
from tinsmith.training.schedule import Schedule

from support.tiny_model import tiny_model, tiny_tokenizer
from support.token_rows import example_of, rows_of

CPU = torch.device("cpu")
FP32 = Precision(CPU, torch.float32)
ENCODER = ChatEncoder(tiny_tokenizer())
EXAMPLES = [
    example_of(ENCODER, Pair(question, answer))
    for question, answer in [("why?", "x"), ("q", "abcdefghijklmnopqrst"), ("a long question" * 3, "yes"), ("", "no")]
]


def schedule_of(row_count=4, **options):
    return Schedule(Settings("model", Path("data"), **options), row_count)


def task_of(model, precision=FP32):
    rows = rows_of(EXAMPLES, 128)
    return LanguageTask(model, ENCODER, Dataset(rows, rows, 0, []), precision)


def loss_and_gradient(task, **options):
    """Of one step over all the examples, which leaves the weights as they were."""
    optimizer, seen = torch.optim.SGD(task.model.parameters()), []
    optimizer.step = lambda: seen.extend(parameter.grad.flatten() for parameter in task.model.parameters())
    (record,) = train(task, optimizer, schedule_of(steps=1, **options))
    return record.loss, torch.cat(seen)


def plain_loss_and_gradient(model):
    """transformers' own loss on each row by itself, with no padding, weighted by the row's share of the targets."""
    model = copy.deepcopy(model)
    total = sum(int(example.trained.sum()) for example in EXAMPLES)
    loss = 0
    for example in EXAMPLES:
        tokens, trained = torch.tensor(example.tokens).long()[None], torch.tensor(example.trained)[None]
        loss += model(tokens, labels=tokens.where(trained, -100)).loss * trained.sum() / total
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("batch_size", "grad_accum"), [(4, 1), (1, 4), (3, 2), (2, 5)])
def test_accumulation_divides_once_by_the_targets_of_the_step(batch_size, grad_accum):
    found = loss_and_gradient(task_of(tiny_model()), batch_size=batch_size, grad_accum=grad_accum)
    torch.testing.assert_close(found, plain_loss_and_gradient(tiny_model()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("model_type", "packed"), [("llama", True), ("cohere", True), ("bloom", False)])
def test_rows_are_packed_for_a_model_that_keeps_them_apart(model_type, packed):
    task, shapes = task_of(tiny_model(model_type)), []
    task.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    task.batch(range(len(EXAMPLES))).summed_loss()
    assert (shapes[-1][0] < len(EXAMPLES)) == packed


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
        ("gemma2", {"final_logit_softcapping": 0.5, "sliding_window": 8}),
        ("cohere", {"logit_scale": 0.25}),
        ("phi", {}),
    ],
    ids=["tied head", "soft cap", "scaled logits", "head with a bias"],
)
def test_the_loss_is_the_models_own(model_type, changes):
    model = tiny_model(model_type, **changes)
    expected = plain_loss_and_gradient(model)
    torch.testing.assert_close(loss_and_gradient(task_of(model)), expected, rtol=1e-5, atol=1e-6)
    assert Scorer(model).skips_positions


def test_a_model_that_mixes_positions_after_its_head_gets_all_its_logits():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.cumsum(1))
    assert not Scorer(model).skips_positions
    expected = plain_loss_and_gradient(model)
    torch.testing.assert_close(loss_and_gradient(task_of(model)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_held_out_loss_is_a_mean_over_targets_without_dropout(batch_size):
    model = tiny_model("gpt2")
    expected, _ = plain_loss_and_gradient(model.eval())
    task = task_of(model)
    model.train()
    assert held_out_loss(task, batch_size) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("place", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(place, recwarn):
    model = tiny_model()
    task, schedule, before = task_of(model), schedule_of(steps=2), copy.deepcopy(model.state_dict())
    if place == "loss":
        fault = model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * math.nan)
    else:
        fault = model.lm_head.weight.register_hook(lambda gradient: gradient * math.nan)
    steps = train(task, make_optimizer(list(model.parameters()), schedule.settings), schedule)
    assert next(steps).skipped
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    fault.remove()
    assert not next(steps).skipped
    assert not torch.equal(model.lm_head.weight, before["lm_head.weight"])


@pytest.mark.parametrize(
    ("fast", "asked", "dtype", "widens"),
    [
        (True, "auto", torch.bfloat16, False),
        (False, "auto", torch.float32, False),
        (False, "bf16", torch.bfloat16, True),
        (True, "fp32", torch.float32, False),
    ],
)
def test_choice_of_dtype(monkeypatch, fast, asked, dtype, widens):
    monkeypatch.setattr(devices, "has_fast_bf16", lambda device: fast)
    assert choose_precision(CPU, asked) == Precision(CPU, dtype, widens)


@pytest.mark.parametrize("ours", [False, True], ids=["torch's attention", "Tinsmith's"])
def test_where_bf16_is_slow_no_product_uses_it(ours, monkeypatch):
    monkeypatch.setattr(delegation, "_prefers_our_cpu_kernel", lambda call, backend: ours)
    dtypes = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # Tinsmith's own attention kernel widens its tiles itself.
            if func.namespace == "aten" and ("mm." in str(func) or "attention" in str(func)):
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    model = tiny_model(dtype=torch.bfloat16)
    expected_loss, expected = plain_loss_and_gradient(copy.deepcopy(model).float())
    with Products():
        loss, gradient = loss_and_gradient(task_of(model, Precision(CPU, torch.bfloat16, fp32_matmuls=True)))
    assert dtypes == {torch.float32}
    assert gradient.dtype == torch.bfloat16
    rounding = torch.finfo(torch.bfloat16).eps
    assert loss == pytest.approx(expected_loss, rel=rounding)
    assert (gradient - expected).norm() <= 2 * rounding * expected.norm()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(rows=st.integers(1, 60), batch_size=st.integers(1, 7), grad_accum=st.integers(1, 3), seed=st.integers(0, 9))
def test_each_epoch_shows_every_row_once(rows, batch_size, grad_accum, seed):
    schedule = schedule_of(rows, epochs=2, batch_size=batch_size, grad_accum=grad_accum, seed=seed)
    seen = {1: [], 2: []}
    for step in range(1, schedule.steps + 1):
        assert 1 <= len(schedule.batches(step)) <= grad_accum
        for batch in schedule.batches(step):
            assert 1 <= len(batch) <= batch_size
            seen[schedule.epoch(step)] += batch
    assert sorted(seen[1]) == sorted(seen[2]) == list(range(rows))
    assert rows < 10 or seen[1] != seen[2]


def test_the_models_mode_is_set_only_when_some_part_is_in_the_other():
    task = task_of(tiny_model().eval())
    steps = train(task, torch.optim.SGD(task.model.parameters()), schedule_of(steps=4))
    with mock.patch.object(task.model, "train", wraps=task.model.train) as setting:
        for between in (int, lambda: held_out_loss(task, 2), task.model.model.layers[0].mlp.eval, int):
            next(steps)
            assert all(each.training for each in task.model.modules())
            between()
    assert [call.args[0] for call in setting.call_args_list] == [True, False, True, True]


def test_the_rate_warms_up_and_falls_to_a_tenth():
    schedule = schedule_of(steps=200, lr=1.0)
    assert [schedule.learning_rate(step) for step in (1, 10, 105, 200)] == pytest.approx([0.1, 1.0, 0.55, 0.1])
    assert schedule_of(steps=1, lr=1.0).learning_rate(1) == 1.0


def test_training_and_answering_are_valid_on_mps():
    with mps_audit() as report:
        device = torch.device("mps")
        task = task_of(tiny_model(dtype=torch.bfloat16).to(device), Precision(device, torch.bfloat16))
        loss_and_gradient(task, batch_size=2, grad_accum=2)
        held_out_loss(task, 4)
        task.answer("q", 2)
    assert not report.findings, report


@pytest.mark.skipif((platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="another allocator")
def test_freed_memory_is_kept_until_it_is_released():
    devices.keep_freed_memory(CPU)
    gradients = [torch.ones(2**20) for _ in range(64)]
    size, held = sum(each.nbytes for each in gradients), devices.memory_in_use(CPU)
    del gradients
    assert devices.memory_in_use(CPU) > held - size // 4
    devices.release_cache(CPU)
    assert devices.memory_in_use(CPU) < held - size // 2
