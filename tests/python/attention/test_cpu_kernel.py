"""What only the CPU's kernel does: its share of the calls, and its split among threads."""

import pytest
import torch

import tinsmith
from tinsmith.ops import attention

from support.attention import check, heads, random, with_gradients
from support.runners import CPU


@pytest.mark.parametrize(
    ("queries", "keys", "options", "ours"),
    [
        (256, 256, {"causal": True}, True),
        (257, 257, {"causal": True}, False),
        (300, 300, {"causal": True, "segment_ids": torch.arange(300)[None] // 70}, True),
        (1, 40, {}, False),
        (40, 40, {"bias": random(40, 40)}, False),
    ],
)
def test_auto_takes_it_for_short_rows_and_for_what_torch_cannot_do(queries, keys, options, ours):
    before = CPU.launches("attention")
    with tinsmith.use_backend("auto"):
        check("cpu", heads(queries, keys), **options)
    assert CPU.launches("attention") - before == (2 if ours else 0)


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize(("queries", "options"), [(300, {"causal": True}), (300, {"bias": random(300, 300)}), (1, {})])
def test_auto_takes_it_where_torch_would_emulate_bf16(monkeypatch, is_fast, queries, options):
    monkeypatch.setattr("tinsmith.devices.has_fast_bf16", lambda device: is_fast)
    options = {name: each.bfloat16() if name == "bias" else each for name, each in options.items()}
    before = CPU.launches("attention")
    with tinsmith.use_backend("auto"):
        check("cpu", heads(queries, 300, dtype=torch.bfloat16), **options)
    assert CPU.launches("attention") - before == (0 if is_fast or queries == 1 else 2)


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=str)
def test_native_leaves_what_it_cannot_do_to_the_other_paths(options):
    before = CPU.launches("attention")
    with CPU.active():
        check("cpu", heads(9, width=12), **options)
    assert CPU.launches("attention") == before


def test_parts_add_up_to_the_same_bits_on_any_number_of_threads():
    tensors, threads, results = heads(700, batch=1, count=3, key_count=1), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with CPU.running("attention"):
                results.append(check("cpu", tensors, causal=True))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_memory_that_is_not_aligned():
    tensors = heads(20)
    shifted = [torch.from_numpy(torch.cat([each.new_zeros(1), each.flatten()]).numpy()[1:]) for each in tensors]
    assert all(each.data_ptr() % 16 for each in shifted)
    with CPU.running("attention"):
        found = with_gradients(attention, [each.view_as(like) for each, like in zip(shifted, tensors, strict=True)])
        assert all(map(torch.equal, found, with_gradients(attention, tensors)))


def test_torch_func_still_gets_torchs_kernel():
    q, k, v = heads(20)
    found = torch.func.grad(lambda each: attention(each, k, v).sum())(q)
    torch.testing.assert_close(found, torch.autograd.grad(attention(q.requires_grad_(), k, v).sum(), q)[0])
