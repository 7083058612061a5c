"""What only the portable path does, and its memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.ops import attention

from support.attention import assert_near, check, heads, random, stored_scores, with_gradients


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0
        self.matmuls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [each.untyped_storage().nbytes() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        if func is torch.ops.aten.bmm.default:
            self.matmuls.append((args[0].shape, args[1].shape))
        return result


@pytest.mark.parametrize("width", [1, 12, 512])
def test_any_width(portable_path, width):
    check(portable_path.device, heads(70, count=1, width=width, dtype=torch.bfloat16))


@pytest.mark.parametrize("shape", [(2, 4, 300, 270), (4, 1, 270), (300, 1), (2, 1, 1, 270), ()], ids=str)
def test_the_gradient_of_a_bias(portable_path, shape):
    # The gradient of a bias that is the same along the keys is zero, which thousands of terms cancel to.
    dtype = torch.float32 if portable_path.device.type == "mps" else torch.float64
    if dtype != torch.float64 and shape[-1:] != (270,):
        pytest.skip("they cancel only in float64, which MPS lacks")
    tensors = heads(300, 270, count=4, key_count=2, dtype=dtype)
    check(portable_path.device, tensors, bias=random(*shape, dtype=dtype).requires_grad_(), softcap=4.0, causal=True)


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0), (2, 0, 5, 5)], ids=str)
def test_empty_tensors(runner, shape):
    batch, count, queries, keys = shape
    tensors = heads(queries, keys, batch=batch, count=count, key_count=1)
    got = with_gradients(attention, tensors, runner.device, causal=True)
    assert [result.shape for result in got] == [tensor.shape for tensor in (tensors[0], *tensors)]
    assert not any(result.any() for result in got)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "dropout_p": 0.1},
        {"causal": True, "key_padding_mask": torch.ones(1, 2048, dtype=torch.bool)},
        {"key_padding_mask": torch.ones(1, 2048, dtype=torch.bool)},
        {"bias": torch.zeros(2048)},
        {"bias": torch.zeros(2048, requires_grad=True), "segment_ids": torch.zeros(1, 2048, dtype=torch.long)},
    ],
    ids=" ".join,
)
def test_nothing_has_the_size_of_the_scores(backend, options):
    with tinsmith.use_backend(backend), Watcher() as watcher:
        with_gradients(attention, heads(2048, batch=1, key_count=1), **options)
    assert 0 < watcher.largest <= 2048 * 2048 // 4


def test_many_lengths_make_few_shapes():
    with tinsmith.use_backend("torch"), Watcher() as watcher:
        for length in range(1, 520, 3):
            attention(*heads(length, batch=1, count=1), causal=True)
    assert 0 < len(set(watcher.matmuls)) <= 50


def dropped_weights(device, count, share):
    """With equal scores and the identity for values, the output is the weights."""
    zeros, identity = torch.zeros(2, 2, count, 8, device=device), torch.eye(count, device=device).expand(2, 2, -1, -1)
    return attention(zeros, zeros, identity, dropout_p=share).cpu() * count


def test_dropout_is_unbiased_and_fresh(portable_path):
    torch.manual_seed(0)
    weights = dropped_weights(portable_path.device, 512, 0.25)
    kept = weights != 0
    assert torch.allclose(weights[kept], torch.tensor(4 / 3))
    assert kept.float().mean() == pytest.approx(0.75, abs=0.002)
    again = dropped_weights(portable_path.device, 512, 0.25) != 0
    for one, other in [(kept, again), kept.unbind(0), kept.unbind(1), kept.chunk(2, 2), kept.chunk(2, 3)]:
        assert (one == other).float().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.005)
    assert not dropped_weights(portable_path.device, 8, 1.0).any()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradients_are_those_of_the_dropout_that_was_drawn(portable_path, checkpointed):
    def dropped(*tensors):
        return attention(*tensors, dropout_p=0.3)

    def oracle(q, k, v):
        return (stored_scores(q, k, torch.eye(300, dtype=q.dtype).expand(2, 2, -1, -1)) * factors) @ v

    torch.manual_seed(1)
    factors = (dropped_weights(portable_path.device, 300, 0.3) != 0).double() / 0.7
    torch.manual_seed(1)
    function = (lambda *tensors: checkpoint(dropped, *tensors, use_reentrant=False)) if checkpointed else dropped
    got = with_gradients(function, heads(300), portable_path.device)
    assert_near(got, with_gradients(oracle, heads(300), dtype=torch.float64), torch.float32)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_audit_finds_nothing(backend, dtype):
    tensors, ids = heads(40, count=4, key_count=2, dtype=dtype), torch.arange(40).expand(2, -1) // 9
    everything = {"causal": True, "window": 9, "softcap": 5.0, "segment_ids": ids, "dropout_p": 0.1}
    with tinsmith.use_backend(backend), mps_audit() as report:
        with_gradients(attention, tensors, "mps", causal=True)
        with_gradients(attention, tensors, "mps", key_padding_mask=ids > 0)
        with_gradients(attention, tensors, "mps", bias=random(40, 40).requires_grad_(), **everything)
    assert not report.findings, str(report)
