"""Which calls go to torch's kernels on MPS, and what they are handed."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tinsmith
from tinsmith.ops import attention
from tinsmith.ops.attention import delegation, kernel, mps_forward

from support.attention import assert_near, heads, random, stored_scores

TORCH_OP = torch.ops.aten._scaled_dot_product_attention_math_for_mps.default
NEVER, FROM_2_16, ALWAYS = (), (True,), (False, True)
needs_a_macs_torch = pytest.mark.skipif(torch.__version__ < "2.14", reason="no Mac is given so old a torch")


class Calls(TorchDispatchMode):
    """Keeps the arguments of each call of torch's op, and computes what its kernels do."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is TORCH_OP:
            self.seen.append(args)
            return delegation.torch_attention(*args, **kwargs), args[0].new_empty(0)
        return func(*args, **(kwargs or {}))


def is_delegated(queries=64, keys=64, width=64, value_width=None, trains=False, backend="auto", **options):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    with tinsmith.use_backend(backend), Calls() as calls:
        tensors = empty(1, 4, queries, width), empty(1, 2, keys, width), empty(1, 2, keys, value_width or width)
        shapes = {"bias": (queries, keys), "sinks": (4,), "key_padding_mask": (1, keys), "segment_ids": (1, keys)}
        options |= {name: empty(*shape, dtype=options[name]) for name, shape in shapes.items() if name in options}
        output = attention(tensors[0].requires_grad_(trains), *tensors[1:], **options)
    assert output.shape == (1, 4, queries, value_width or width)
    return bool(calls.seen)


@needs_a_macs_torch
@pytest.mark.parametrize(
    ("call", "versions"),
    [
        ({"causal": True}, ALWAYS),
        ({"width": 80}, ALWAYS),
        ({"queries": 1, "causal": True, "key_padding_mask": torch.bool}, ALWAYS),
        ({"width": 512}, FROM_2_16),
        ({"width": 192, "value_width": 128}, FROM_2_16),
        ({"queries": 1, "width": 80}, FROM_2_16),
        ({"bias": torch.bfloat16}, FROM_2_16),
        ({"trains": True}, NEVER),
        ({"backend": "native"}, NEVER),
        ({"queries": 20, "causal": True}, NEVER),
        ({"causal": True, "key_padding_mask": torch.bool}, NEVER),
        ({"queries": 1, "width": 80, "key_padding_mask": torch.bool}, NEVER),
        ({"causal": True, "window": 9}, NEVER),
        ({"softcap": 9.0}, NEVER),
        ({"sinks": torch.float32}, NEVER),
        ({"segment_ids": torch.int32}, NEVER),
        ({"queries": 2**16, "keys": 2**16}, NEVER),
    ],
    ids=str,
)
def test_torch_gets_the_calls_for_which_it_stores_no_scores(monkeypatch, call, versions):
    monkeypatch.setattr(kernel, "slice_operations", lambda _: 2**36)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    for is_new in (False, True):
        monkeypatch.setattr(mps_forward, "_TAKES_EVERY_SHAPE", is_new)
        assert is_delegated(**call) == (is_new in versions)


@needs_a_macs_torch
@pytest.mark.parametrize(("most_heads", "slices"), [(36, 1), (25, 2), (9, 6), (3, 18), (1, 36)])
@pytest.mark.parametrize("mask", ["none", "padding", "bias"])
def test_slices_of_whole_heads_end_the_command_buffer(monkeypatch, most_heads, slices, mask):
    clean = heads(20, 30, batch=3, count=12, key_count=3)
    present = random(3, 30) > 0
    options = {"none": {}, "padding": {"key_padding_mask": present}, "bias": {"bias": random(12, 20, 30)}}[mask]
    poison = ~present[:, None, :, None] & (mask == "padding")
    pauses = []
    monkeypatch.setattr(kernel, "slice_operations", lambda _: most_heads * 2 * 20 * 30 * 32)
    monkeypatch.setattr(mps_forward, "end_command_buffer", pauses.append)
    monkeypatch.setattr(delegation, "suits", lambda *_: True)
    monkeypatch.setattr(delegation, "attend", mps_forward.attend)
    with Calls() as calls:
        got = attention(clean[0], *(each.masked_fill(poison, math.nan) for each in clean[1:]), **options)
    assert_near([got], [stored_scores(*(each.double() for each in clean), **options)], torch.float32)
    assert (len(calls.seen), len(pauses)) == (slices, slices if slices > 1 else 0)
    assert max(query.shape[0] * query.shape[1] for query, *_ in calls.seen) <= most_heads


@pytest.mark.parametrize("queries", [1, 40])
def test_results_without_gradients(quick_path, queries):
    """On a Mac, `auto` is torch's kernels here."""
    tensors = heads(queries, 40, count=4, key_count=2, width=64, dtype=torch.bfloat16)
    present = torch.stack([torch.arange(40) > 7, torch.zeros(40, dtype=torch.bool)])
    for options in ({"causal": True}, {"key_padding_mask": present}, {"bias": random(queries, 40).bfloat16()}):
        moved = {name: each.to(quick_path.device) if torch.is_tensor(each) else each for name, each in options.items()}
        got = attention(*(each.to(quick_path.device) for each in tensors), **moved)
        assert_near([got.cpu()], [stored_scores(*(each.double() for each in tensors), **options)], torch.bfloat16)


@pytest.mark.parametrize(("cores", "shares"), [(0, 1), (8, 1), (40, 5)])
def test_a_slice_grows_with_the_cores(monkeypatch, cores, shares):
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: cores)
    monkeypatch.setattr(kernel, "_cores", kernel._cores.__wrapped__)
    assert kernel.slice_operations(torch.device("mps")) == shares * 2**36
