import gc
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tinsmith import ops
from tinsmith.native import watchdog
from tinsmith.replay import tape as tape_module
from tinsmith.replay.steps import Steps

STEPS = 7


def compared(device, body):
    """Takes steps of `body(x, weight, position, cache)` eagerly and from a tape. Returns its owner, and the calls."""
    outcomes = []
    for steps in (None, Steps()):
        torch.manual_seed(0)
        x, weight = torch.randn(4, 8).to(device), torch.randn(8, 8).to(device)
        position, cache = torch.zeros(1, dtype=torch.int64, device=device), torch.zeros(STEPS, 8, device=device)
        calls, outputs = [], []

        def function(x=x, weight=weight, position=position, cache=cache, calls=calls):
            calls.append(None)
            result = body(x, weight, position, cache)
            position.add_(1)
            return result if isinstance(result, tuple | list) else [result]

        run = steps.bind(function, "key", weights=[weight], caches=[cache], state=[x, position]) if steps else function
        for _ in range(STEPS):
            x.copy_(torch.randn(4, 8))
            outputs += [each.clone() for each in (*run(), x, cache)]
        outcomes.append(outputs)
    for eager, replayed in zip(*outcomes, strict=True):
        torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    return steps, len(calls)


IN_CPP = {
    "products": lambda x, w, *_: (x @ w.t(), torch.addmm(w[0], x, w, beta=0.5, alpha=3), torch.bmm(x[None], w[None])),
    "products into a tensor": lambda x, w, *_: torch.mm(x, w, out=x.new_empty(4, 8)).addmm_(x, w.t(), beta=2),
    "sums": lambda x, w, *_: (x + w[:4], x - 0.1, torch.add(x, w[1], alpha=0.3), torch.sub(x, w[1], alpha=7)),
    "numbers": lambda x, w, position, _: (x * 0.1, x / 3, (x.bfloat16() * 1.001), position * 3),
    "views": lambda x, w, *_: (x.t()[2:, 1::2].unsqueeze(0).expand(3, -1, -1).exp(), w[3].sin(), x[:0].exp()),
    "views in place": lambda x, *_: x.exp().unsqueeze_(0).transpose_(1, 2).sin(),
    "another dtype's view": lambda x, *_: x.exp().view(torch.int32)[1:].bitwise_not().view(torch.float32)[1:].abs(),
    "a product's bits, while another is made": lambda x, w, *_: (x @ w).view(torch.int32) ^ (x @ w.t()).int(),
    "lists": lambda x, w, *_: (torch.cat([x, w]), *torch.split_with_sizes_copy(x, [1, 3])),
    "several results": lambda x, *_: (*x.topk(2), *x.max(1)),
    "options": lambda x, *_: (x.sum((0,), dtype=torch.float32), x.t().clone(memory_format=torch.contiguous_format)),
    "texts": lambda x, *_: (functional.gelu(x, approximate="tanh"), x.div(x.exp(), rounding_mode="floor")),
    "factories": lambda x, *_: (torch.ones(3, device=x.device), torch.zeros_like(x, dtype=torch.int32)),
    "a constant that is written": lambda x, *_: torch.tensor([1.0, 2.0], device=x.device).mul_(x[0, :2]),
    "indices": lambda x, w, position, _: (w[position], w[:, position], functional.embedding(position, w)),
    "a cache": lambda x, w, position, cache: cache.index_copy_(0, position, x[:1]).sum(0),
    "state": lambda x, w, *_: x.mul_(w[0]).exp(),
    "our kernels": lambda x, w, *_: (ops.rms_norm(x, w[0]), ops.glu(x, x.exp())),
}
IN_PYTHON = {
    "scalars": lambda x, *_: (x.clamp(-1, 0.5), x.pow(2), x.masked_fill(x > 0, -3)),
    "numbers that promote": lambda x, w, position, _: (position * 0.5, x.bfloat16().sum() * 2.5, (x > 0) * 2),
    "dropout": lambda x, *_: functional.dropout(x, 0.5) + torch.rand(8, device=x.device),
}
STRANGER = torch.ones(8)
REFUSED = {
    "reads a value on the host (aten._local_scalar_dense": lambda x, *_: x * x[0, 0].item(),
    "reads a value on the host (tolist": lambda x, *_: x * x[0].tolist()[0],
    "reads a value on the host (aten.equal": lambda x, *_: x * torch.equal(x, x.abs()),
    "values decide one of its shapes": lambda x, *_: (x > 0).nonzero().sum(),
    "indexes by a mask": lambda x, *_: x[x > 0].sum(),
    "neither an argument nor its own": lambda x, *_: x * STRANGER.to(x.device),
    "changes an argument or a weight in place": lambda x, w, *_: x @ w.mul_(0.5),
    "resizes a tensor": lambda x, *_: torch.exp(x, out=x.new_empty(0)),
    "a generator of its own": lambda x, *_: torch.rand(3, generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("name", [*IN_CPP, *IN_PYTHON])
def test_a_step_is_replayed_bit_for_bit_without_its_python(device, name):
    steps, calls = compared(device, (IN_CPP | IN_PYTHON)[name])
    (tape,) = steps.tapes
    assert (calls, tape.replays, steps.refusals) == (3, STEPS - 2, [])
    assert (tape.python_calls == 1) == (name in IN_CPP)  # the one that counts the position
    if device.type == "cuda" and tape.graphs:
        assert tape.graphs.launches == STEPS - 3


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_tape_would_freeze_runs_eagerly_and_is_named(device, reason, mode):
    with mode():
        steps, _ = compared(device, REFUSED[reason])
    (refusal,) = steps.refusals
    assert reason in refusal
    assert not steps.tapes


def test_the_first_replay_shows_state_that_python_keeps():
    x, counts = torch.ones(3), iter(range(1, 100))
    steps = Steps()
    run = steps.bind(lambda: [x * next(counts)], "key", weights=[x])
    values = [run()[0][0].item() for _ in range(6)]
    assert values == sorted(set(values))
    assert steps.refusals == ["a replay of it gave other results than the eager pass"]


def test_a_tape_serves_other_tensors_only_if_they_lie_alike():
    steps, pool = Steps(), torch.randn(64)
    pairs = [(pool[:4], pool[:4][:]), (pool[:4], pool[8:12]), (pool[4:8], pool[16:20]), (pool[:8:2], pool[8:12])]
    for first, second in pairs:
        run = steps.bind(lambda first=first, second=second: [first - second.exp()], "key", weights=[first, second])
        for _ in range(4):
            assert torch.equal(run()[0], first - second.exp())
    assert [tape.replays for tape in steps.tapes] == [2, 6, 2]


@pytest.mark.parametrize("op", [lambda x, index: x.index_select(0, index), lambda x, index: x.index_fill(0, index, 1)])
def test_an_error_in_a_replay_is_torchs_own(op):
    x, index, steps = torch.ones(3), torch.zeros(1, dtype=torch.int64), Steps()
    run = steps.bind(lambda: [op(x, index)], "key", weights=[x, index])
    for _ in range(4):
        run()
    index.fill_(9)
    with pytest.raises(IndexError, match="out of"):
        run()
    index.fill_(1)
    assert torch.equal(run()[0], op(x, index))
    assert steps.tapes[0].replays == 4


def test_a_mode_sees_every_call():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x, seen = torch.ones(3), []
    run = Steps().bind(lambda: [x.exp()], "key", weights=[x])
    for _ in range(4):
        run()
    with Counting():
        run()
    assert seen == [torch.ops.aten.exp.default]


def test_a_replay_ends_the_command_buffers_that_the_step_did(monkeypatch):
    x, ends, steps = torch.ones(3), [], Steps()
    monkeypatch.setattr(torch.mps, "synchronize", lambda: ends.append(None))
    run = steps.bind(lambda: [watchdog.end_command_buffer(torch.device("mps")) or x.exp()], "key", weights=[x])
    for _ in range(3):
        run()
    ends.clear()
    run()
    assert (len(ends), steps.tapes[0].replays) == (1, 2)


def test_a_tape_keeps_no_tensor_alive_and_is_freed_with_its_owner():
    x, steps = torch.ones(3), Steps()
    run = steps.bind(lambda x=x: [x.exp().sin(), x.clamp(0, 1)], "key", weights=[x])
    gc.disable()
    try:
        for _ in range(4):
            run()
        tensor, count = weakref.ref(x.untyped_storage()), len(tape_module._tapes)
        del x, run
        assert tensor() is None
        del steps
        assert len(tape_module._tapes) == count - 1
    finally:
        gc.enable()


def test_a_tape_that_is_freed_during_a_recording_leaves_no_trace():
    older = [compared("cpu", lambda x, *_: x.sin())[0] for _ in range(2)]

    def body(x, *_):
        if older and torch._C._len_torch_dispatch_stack():
            older.clear()
            gc.collect()
        return x.cos()

    steps, _ = compared("cpu", body)
    assert (older, steps.refusals, len(steps.tapes)) == ([], [], 1)
