"""Tinsmith's activation checkpoint, against the same call without one."""

import functools
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint as torchs

from tinsmith.models.loading import checkpoint_activations
from tinsmith.nn.checkpoint import checkpoint

from support.families import assert_same, eager_model, loss_and_gradients, padded_batch, patched_copy

LAYERS = {"linear": lambda: nn.Linear(8, 8), "tanh": nn.Tanh, "dropout": nn.Dropout, "norm": lambda: nn.LayerNorm(8)}


def direct(function, *inputs):
    return function(*inputs)


def gradients(wrap, block, device="cpu", autocast=False):
    """Then a sample from the generator, which the recomputation must have left where it was."""
    torch.manual_seed(0)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        total = wrap(block, x).float().square().sum()
    between = torch.rand(3, device=device)
    return total, *torch.autograd.grad(total, [x, *block.parameters()]), between, torch.rand(3, device=device)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=6), st.booleans())
def test_the_gradients_are_those_without_it(names, autocast):
    block = nn.Sequential(*(LAYERS[name]() for name in names))
    assert_equal(gradients(checkpoint, block, autocast=autocast), gradients(direct, block, autocast=autocast))


@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_on_a_device(real_device, autocast):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to(real_device)
    assert_equal(gradients(checkpoint, block, real_device, autocast), gradients(direct, block, real_device, autocast))


def test_a_backward_pass_under_autocast_recomputes_without_it():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8, requires_grad=True)
    totals = [wrap(layer, x).sum() for wrap in (checkpoint, direct)]
    with torch.autocast("cpu"):
        assert_equal(*(torch.autograd.grad(total, x) for total in totals))


def test_autocast_is_restored_for_a_device_that_holds_no_input():
    seen = []
    x = torch.ones(2, requires_grad=True)
    with torch.autocast("mps", torch.float16):
        total = checkpoint(lambda each: seen.append(torch.is_autocast_enabled("mps")) or each.exp(), x).sum()
    total.backward()
    assert seen == [True, True]


def test_a_recomputation_that_inherits_autocast_leaves_no_cast_weights_behind():
    layer, x = nn.Linear(8, 8, bias=False), torch.ones(4, 8, requires_grad=True)
    with torch.autocast("cpu"):
        total = checkpoint(layer, x).sum()
    torch.set_autocast_enabled("cpu", True)  # as on a device's thread: enabled, but inside no context
    try:
        total.backward()
    finally:
        torch.set_autocast_enabled("cpu", False)
    nn.init.zeros_(layer.weight)
    with torch.autocast("cpu"):
        assert not layer(x).any()


def test_fake_tensors_need_no_generator():
    with FakeTensorMode():
        assert checkpoint(torch.exp, torch.ones(2, device="cuda")).is_cuda


def test_a_default_device_that_was_set_for_good_holds_in_the_recomputation():
    seen = []
    x = torch.ones(2, requires_grad=True)
    torch.set_default_device("meta:0")
    try:
        checkpoint(lambda each: seen.append(torch.empty(0).device.type) or each.exp(), x).sum().backward()
    finally:
        torch.set_default_device(None)
    assert seen == ["meta", "meta"]


def test_the_default_device_is_that_of_the_first_run():
    seen = []
    x = torch.ones(2, requires_grad=True)
    with torch.device("meta"):
        total = checkpoint(lambda each: seen.append(torch.empty(0).device.type) or each.exp(), x).sum()
    total.backward()
    assert seen == ["meta", "meta"]


@pytest.mark.parametrize("outer", [checkpoint, lambda *each: torchs.checkpoint(*each, use_reentrant=False)])
def test_nothing_is_kept_but_the_outermost_inputs_and_nothing_after_the_backward_pass(outer):
    made = []

    def noted(tensor):
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def block(x):
        return checkpoint(lambda y: noted(y.exp()).sin(), noted(x.tanh())).sum()

    x = torch.randn(5, requires_grad=True)
    gc.disable()
    try:
        total = outer(block, x)
        assert [each() for each in made] == [None] * 2
        total.backward()
        assert len(made) > 2
        assert [each() for each in made] == [None] * len(made)
    finally:
        gc.enable()
    assert_equal((x.grad,), torch.autograd.grad(x.tanh().exp().sin().sum(), x))


@pytest.mark.parametrize(("early_stop", "runs"), [(True, 1), (False, 2)])
def test_the_recomputation_stops_at_the_last_saved_tensor_unless_torch_is_told_otherwise(early_stop, runs):
    reached = []
    x = torch.ones(2, requires_grad=True)
    with torchs.set_checkpoint_early_stop(early_stop):
        total = checkpoint(lambda each: (each.exp(), reached.append(1))[0], x).sum()
    total.backward()
    assert len(reached) == runs


def test_a_selective_checkpoint_inside_it():
    policy = functools.partial(torchs.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def nested(function, x):
        return checkpoint(lambda y: torchs.checkpoint(function, y, use_reentrant=False, context_fn=policy), x)

    assert_equal(gradients(nested, block), gradients(direct, block))


def test_a_retained_graph_and_a_second_derivative():
    def derivatives(wrap):
        x = torch.linspace(0, 1, 5, requires_grad=True)
        total = wrap(lambda each: each.exp().sin(), x).sum()
        (once,) = torch.autograd.grad(total, x, retain_graph=True)
        (again,) = torch.autograd.grad(total, x, create_graph=True)
        return once, again, *torch.autograd.grad(again.sum(), x)

    assert_equal(derivatives(checkpoint), derivatives(direct))


def test_an_input_that_was_written_to_is_refused():
    x = torch.ones(2, requires_grad=True).clone()
    total = checkpoint(torch.exp, x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("second", [lambda x: x[:1].exp().sin(), lambda x: x.double().exp().sin(), torch.exp])
def test_a_call_that_runs_differently_the_second_time_is_refused(second):
    functions = [second, lambda x: x.exp().sin()]
    total = checkpoint(lambda x: functions.pop()(x), torch.ones(2, requires_grad=True)).sum()
    with pytest.raises(torchs.CheckpointError, match="saved other tensors"):
        total.backward()


def test_reading_a_saved_tensor_twice_is_refused():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
        backward = staticmethod(lambda ctx, gradient: gradient * (ctx.saved_tensors[0] + ctx.saved_tensors[0]))

    with pytest.raises(torchs.CheckpointError, match="only once"):
        checkpoint(Twice.apply, torch.ones(2, requires_grad=True)).sum().backward()


def test_a_compiled_block_inside_it():
    def broken(x):
        x = x.exp().sin()
        torch._dynamo.graph_break()
        return x.tanh()

    block = nn.Sequential(nn.Linear(8, 8))
    block.register_forward_hook(lambda module, _, output: torch.compile(broken, backend="aot_eager")(output))
    assert_equal(gradients(checkpoint, block), gradients(direct, block))


def test_a_backward_pass_in_a_compiled_function():
    x = torch.ones(3, requires_grad=True)
    total = checkpoint(lambda each: (each.exp().sin() * each).tanh(), x).sum()
    torch.compile(lambda each: each.backward(), backend="aot_eager")(total)
    assert_equal((x.grad,), torch.autograd.grad((x.exp().sin() * x).tanh().sum(), x))


def test_its_hooks_are_not_compiled_with_a_block_that_falls_back_to_eager():
    def block(x):
        for _ in range(3):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    graphs = []
    compiled = torch.compile(block, backend=lambda graph, _: graphs.append(graph.code) or graph)
    checkpoint(compiled, torch.ones(3, requires_grad=True)).sum().backward()
    assert not [each for each in graphs if "detach" in each]


@pytest.mark.parametrize(("options", "calls"), [({}, 0), ({"determinism_check": "none"}, 2)])
def test_a_patched_model_takes_it_unless_torchs_was_given_options(options, calls, monkeypatch):
    eager, frames = eager_model(), []
    model = patched_copy(eager)
    if options:
        model.gradient_checkpointing_enable({"use_reentrant": False} | options)
    else:
        checkpoint_activations(model)
    make = torchs._CheckpointFrame
    monkeypatch.setattr(torchs, "_CheckpointFrame", lambda *each: frames.append(1) or make(*each))
    assert_same(loss_and_gradients(model, padded_batch()), loss_and_gradients(eager, padded_batch()))
    assert len(frames) == calls
