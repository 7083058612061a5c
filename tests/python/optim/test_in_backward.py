"""Stepping during the backward pass gives the plain run's weights, or refuses."""

import copy
import gc
import math
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tinsmith.errors import NonFiniteGradientWarning, UsageError
from tinsmith.optim import SGD, AdamW, Lion, step_in_backward

from support.adam import assert_same_state, exact, parameter, random
from support.runners import CPU


class Tied(torch.nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.table = torch.nn.Parameter(random(70, 64))
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2))
        self.unused = torch.nn.Parameter(torch.ones(3))
        self.reentrant = reentrant

    def forward(self):
        hidden = self.table[:9]
        for layer in self.layers:
            if self.reentrant is None:
                hidden = layer(hidden).tanh()
            else:
                hidden = checkpoint(lambda x, layer=layer: layer(x).tanh(), hidden, use_reentrant=self.reentrant)
        return (hidden @ self.table.t()).float().logsumexp(1).mean()


def twins(runner, make=AdamW, reentrant=None, dtype=torch.bfloat16, **options):
    model = Tied(reentrant).to(runner.device, dtype)
    for each in (model, copy.deepcopy(model)):
        groups = [{"params": [each.unused, each.table], "weight_decay": 0.5}, {"params": each.layers.parameters()}]
        yield each, make(groups, lr=0.01, **options)


def assert_same_run(one, other):
    assert all(map(torch.equal, one[0].parameters(), other[0].parameters()))
    assert_same_state(*({"state": dict(each.state_dict()["state"])} for _, each in (one, other)))


def plain_step(model, optimizer):
    model().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("bits", "reentrant", "calls_step"), [(4, None, False), (8, False, True), (16, True, False), (8, True, True)]
)
def test_the_weights_are_those_of_the_plain_run(runner, bits, reentrant, calls_step):
    plain, early = twins(runner, reentrant=reentrant, state_bits=bits)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _, optimizer in (plain, early)]
    step_in_backward(early[1])
    for _ in range(3):
        plain_step(*plain)
        with runner.running("adam"):
            early[0]().backward()
        assert all(each.grad is None for each in early[0].parameters())
        if calls_step:
            early[1].step()
            early[1].zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_run(plain, early)
    assert early[1].state[early[0].table]["step"] == 3


@pytest.mark.parametrize(("make", "options"), [(Lion, {}), (SGD, {"momentum": 0.9}), (SGD, {})])
def test_so_are_those_of_the_other_rules(runner, make, options):
    plain, early = twins(runner, make, **options)
    step_in_backward(early[1])
    for each in (plain, early) * 2:
        with runner.running("momentum"):
            plain_step(*each)
    assert_same_run(plain, early)


def test_a_gradient_is_freed_before_the_next_is_made():
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    gradients, alive = [], []

    def look(weights):
        alive.append(sum(each() is not None for each in gradients))
        gradients.append(weakref.ref(weights.grad))

    for weights in layers.parameters():
        weights.register_post_accumulate_grad_hook(look)
    step_in_backward(AdamW(layers.parameters(), max_grad_norm=1.0))
    layers(torch.ones(8)).sum().backward()
    assert alive == [0, 0, 0, 0]


def test_a_gradient_is_not_copied_on_its_way():
    weights, addresses = parameter(torch.zeros(8), CPU), []
    weights.register_post_accumulate_grad_hook(lambda each: addresses.append(each.grad.data_ptr()))
    step_in_backward(AdamW([weights]))
    doubled = weights * 2
    doubled.grad_fn.register_hook(lambda made, _: addresses.append(made[0].data_ptr()))
    doubled.sum().backward()
    assert addresses[0] == addresses[1]


def test_the_optimizer_lives_as_long_as_its_parameters_and_no_longer():
    model = Tied()
    optimizer = weakref.ref(step_in_backward(AdamW(model.parameters()))._optimizer)
    gc.collect()
    model().backward()
    assert optimizer().state[model.table]["step"] == 1
    table = weakref.ref(model.table)
    del model
    gc.collect()
    assert (optimizer(), table()) == (None, None)


def test_a_second_optimizer_must_wait_for_the_first_ones_handle():
    model = Tied()
    handle, second = step_in_backward(AdamW(model.parameters())), Lion([model.table])
    first = weakref.ref(handle._optimizer)
    with pytest.raises(UsageError, match="another optimizer"):
        step_in_backward(second)
    handle.remove()
    step_in_backward(second)
    handle.remove()
    model().backward()
    assert second.state[model.table]["step"] == 1
    gc.collect()
    assert first() is None


def test_it_can_be_undone_and_survives_loading():
    plain, early = twins(CPU)
    with step_in_backward(early[1]):
        with pytest.raises(UsageError, match="already"):
            step_in_backward(early[1])
        for each in (plain, early):
            plain_step(*each)
            saved = copy.deepcopy(each[1].state_dict())
            saved["param_groups"][1]["lr"] = 0.3
            each[1].load_state_dict(saved)
            plain_step(*each)
    for model, optimizer in (plain, early):
        model().backward()
        model().backward()
        assert model.table.grad is not None
        optimizer.step()
    assert_same_run(plain, early)


def test_parameters_that_are_added_or_thawed_later_are_stepped():
    frozen, late = parameter(torch.zeros(3), CPU).requires_grad_(False), parameter(torch.zeros(3), CPU)
    optimizer = AdamW([frozen], lr=0.5)
    step_in_backward(optimizer)
    assert not frozen.requires_grad
    optimizer.add_param_group({"params": [late], "lr": 0.25})
    (frozen.requires_grad_() + late).sum().backward()
    assert (frozen[0].item(), late[0].item()) == pytest.approx((-0.5, -0.25))


def test_each_tensor_is_clipped_by_itself(runner):
    large, small = (parameter(torch.zeros(4096), runner) for _ in range(2))
    optimizer = AdamW([large, small], betas=(0, 0.9), state_bits=32, max_grad_norm=2.0)
    step_in_backward(optimizer)
    pulls = [random(4096, seed=1), random(4096, seed=2, scale=0.01)]
    with runner.running("adam", "square_sum"):
        sum((each * pull.to(runner.device)).sum() for each, pull in zip((large, small), pulls, strict=True)).backward()
    optimizer.step()
    assert optimizer.last_grad_norm == pytest.approx(torch.cat(pulls).double().norm().item(), rel=1e-6)
    assert torch.allclose(exact(optimizer.state[large]["exp_avg"]), exact(2 * pulls[0] / pulls[0].norm()))
    assert torch.equal(optimizer.state[small]["exp_avg"].cpu(), pulls[1])


def test_a_limit_that_is_not_reached_changes_nothing(runner):
    plain, early = twins(runner, max_grad_norm=1e3)
    step_in_backward(early[1])
    for each in (plain, early):
        plain_step(*each)
    assert_same_run(plain, early)
    assert early[1].last_grad_norm == pytest.approx(plain[1].last_grad_norm, rel=1e-6)


def test_clipping_leaves_a_gradient_that_a_branch_shares():
    inputs, shift = torch.zeros(2, 2, requires_grad=True), parameter(torch.zeros(4), CPU)
    step_in_backward(AdamW([shift], max_grad_norm=0.1))
    ((inputs * 2 + shift.view(2, 2)) * torch.full((2, 2), 3.0)).sum().backward()
    assert inputs.grad.tolist() == [[6, 6], [6, 6]]


@pytest.mark.parametrize(("limit", "fault"), [(None, math.nan), (1e3, math.nan), (1e3, math.inf), (1e3, 1e30)])
def test_a_fault_counts_as_zero_and_with_clipping_its_whole_tensor_does(runner, limit, fault):
    faulty, sound = (parameter(torch.zeros(4096), runner) for _ in range(2))
    optimizer = AdamW([faulty, sound], lr=0.5, max_grad_norm=limit)
    step_in_backward(optimizer)
    pull = torch.ones(4096, device=runner.device)
    pull[0] = fault
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (faulty * pull + sound).sum().backward()
    assert [each.category for each in caught] == [NonFiniteGradientWarning]
    assert [faulty[0].item(), faulty[1].item(), sound[0].item()] == pytest.approx([0, 0 if limit else -0.5, -0.5])
    assert limit is None or not math.isfinite(optimizer.last_grad_norm)


@pytest.mark.parametrize("reentrant", [None, True])
def test_accumulation_is_refused(reentrant):
    model, optimizer = next(twins(CPU, reentrant=reentrant))
    step_in_backward(optimizer)
    model().backward()
    model().backward()
    with pytest.raises(UsageError, match=r"accumulate.* 2 were taken"):
        optimizer.step()
    # Once the loop has shown that it calls step(), the refusal comes before any weight changes.
    plain_step(model, optimizer)
    model().backward()
    before = copy.deepcopy(model)
    with pytest.raises(UsageError, match="accumulate"):
        model().backward()
    assert all(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.filterwarnings("error")
def test_a_pass_that_was_meant_to_be_discarded_brings_a_warning():
    model, optimizer = next(twins(CPU))
    step_in_backward(optimizer)
    model().backward()
    optimizer.zero_grad()  # a loop without step() means nothing by it
    plain_step(model, optimizer)
    model().backward()  # as a generator's loss reaches the discriminator
    with pytest.warns(UserWarning, match="too late"):
        optimizer.zero_grad()


def test_a_weight_that_reentrant_checkpoints_share_is_refused():
    model, optimizer = next(twins(CPU, reentrant=True))
    model.layers[1] = model.layers[0]
    step_in_backward(optimizer)
    with pytest.raises(UsageError, match="use_reentrant=False"):
        model().backward()


def test_a_backward_pass_that_fails_does_not_spoil_the_next(runner):
    first, last = (parameter(torch.zeros(3), runner) for _ in range(2))
    optimizer = AdamW([first, last])
    step_in_backward(optimizer)
    hidden = first * 2
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (hidden + last).sum().backward()
    (first * 2 + last).sum().backward()
    assert [optimizer.state[each]["step"] for each in (first, last)] == [1, 2]


def test_a_gradient_scaler_is_refused():
    model, optimizer = next(twins(CPU, dtype=torch.float32))
    handle = step_in_backward(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    with pytest.raises(UsageError, match="GradScaler"):
        scaler.step(optimizer)
    handle.remove()
    copied = copy.deepcopy((model, optimizer))
    for each in ((model, optimizer), copied):
        plain_step(*each)
    assert_same_run((model, optimizer), copied)


def test_what_it_cannot_step_is_refused_at_once():
    with pytest.raises(UsageError, match="Tinsmith's optimizers"):
        step_in_backward(torch.optim.AdamW(Tied().parameters()))
    with pytest.raises(UsageError, match="float64"):
        step_in_backward(AdamW(Tied().double().parameters()))
    with pytest.raises(UsageError, match="lazy"):
        step_in_backward(AdamW(torch.nn.LazyLinear(3).parameters()))
