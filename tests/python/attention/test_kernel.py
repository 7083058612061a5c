"""The GPU kernel's slices, skipping, checks and self-test."""

import contextlib
import math
import re

import pytest
import torch

import tinsmith
from tinsmith.doctor import self_tests
from tinsmith.errors import KernelFallbackWarning, KernelUnavailableError
from tinsmith.native import library, routing
from tinsmith.ops import attention
from tinsmith.ops.attention import kernel
from tinsmith.ops.attention.self_test import ATTENTION, Variant

from support.attention import check, heads, random, with_gradients

VARIANT = Variant(torch.bfloat16, 64)


@pytest.mark.parametrize("queries", [1, 260])
def test_slices_change_no_bit_and_end_the_command_buffer(kernel_path, monkeypatch, queries):
    tensors = heads(queries, 260, key_count=1, dtype=torch.bfloat16)
    check(kernel_path.device, tensors)  # the self-test is over before launches are counted
    launches_at_pauses = []
    monkeypatch.setattr(
        kernel, "end_command_buffer", lambda _: launches_at_pauses.append(kernel_path.launches("attention"))
    )
    with kernel.as_on_metal():
        whole = check(kernel_path.device, tensors, causal=True)
    assert not launches_at_pauses
    for operations, least_pauses in [(1, 11), (2**24 // (1 if queries > 1 else 20), 4)]:
        launches_at_pauses.clear()
        with kernel.as_on_metal(operations):
            sliced = with_gradients(attention, tensors, kernel_path.device, causal=True)
        assert all(map(torch.equal, sliced, whole))
        assert len(launches_at_pauses) >= least_pauses
        assert len(set(launches_at_pauses)) == len(launches_at_pauses)


def test_short_samples_are_done_in_the_first_few_slices(kernel_path, monkeypatch):
    """The first 1,024 tokens are in short samples. One more has the rest, which waits for the cautious slices."""
    length, device = 1216, kernel_path.device
    tensors = heads(length, batch=1, count=1, dtype=torch.bfloat16)
    options = {"causal": True, "segment_ids": (torch.arange(length)[None] // 16).clamp(max=64)}
    with kernel.as_on_metal():
        whole = check(device, tensors, **options)
    output, done = torch.full_like(whole[0], math.nan, device=device), []
    monkeypatch.setattr(kernel, "empty_results", lambda _: (output, torch.empty(1, 1, length, 2, device=device)))
    monkeypatch.setattr(kernel, "end_command_buffer", lambda _: done.append(int(output[..., 0].isfinite().sum())))
    one_group = 64 * length * 4 * 64  # of the 19, if one sample filled the row
    with kernel.as_on_metal(one_group):
        sliced = with_gradients(attention, tensors, device, **options)
    assert all(map(torch.equal, sliced, whole))
    assert 1024 <= done[2] < length


@pytest.mark.parametrize("width", [16, 128])
def test_few_keys_share_their_query_heads_among_groups(kernel_path, monkeypatch, width):
    splits, choose = [], kernel._head_splits
    monkeypatch.setattr(kernel, "_LEAST_SPLIT_ROWS", 0)
    monkeypatch.setattr(kernel, "_cores", lambda _: 2)
    monkeypatch.setattr(kernel, "_head_splits", lambda call: splits.append(choose(call)) or splits[-1])
    tensors = heads(40, count=12, key_count=2, width=width, value_width=8, dtype=torch.bfloat16)
    tensors = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in tensors]
    check(kernel_path.device, tensors, causal=True, segment_ids=torch.arange(40)[None] // 25, bias=random(12, 1, 40))
    assert splits == [3]


def test_mps_is_synchronized_between_slices(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append(None))
    kernel.end_command_buffer(torch.device("cpu"))
    kernel.end_command_buffer(torch.device("mps"))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "window": 1}, {"segment_ids": torch.arange(1024)[None] // 512}],
    ids=["window", "segments"],
)
@pytest.mark.parametrize("half", [slice(0, 512), slice(512, 1024)], ids=["first", "second"])
def test_tiles_that_are_hidden_whole_are_skipped(path, options, half):
    """A tile that was only masked would spread its NaN, as zero times NaN."""
    tensors = heads(1024, batch=1, count=1, dtype=torch.bfloat16)
    for tensor in tensors:
        tensor[:, :, half] = math.nan
    for result in with_gradients(attention, tensors, path.device, **options):
        assert result.isfinite().sum() == result.numel() // 2


@pytest.mark.parametrize(
    ("width", "options", "obstacle"),
    [
        (520, {}, "width 520"),
        (12, {}, "width 12"),
        (16, {"dropout_p": 0.5}, "dropout"),
        (16, {"bias": random(9, 9).requires_grad_()}, "gradient of a bias"),
    ],
)
def test_the_native_back_end_names_what_it_cannot_do(gpu_runner, width, options, obstacle):
    if gpu_runner.backend == "native":
        with pytest.raises(KernelUnavailableError, match=obstacle):
            with_gradients(attention, heads(9, width=width), gpu_runner.device, **options)
    elif "dropout_p" not in options:
        check(gpu_runner.device, heads(9, width=width), **options)


def test_the_backward_pass_keeps_the_back_end_of_the_forward(gpu_runner):
    tensors = [tensor.to(gpu_runner.device).requires_grad_() for tensor in heads(20)]
    output = attention(*tensors)
    before = gpu_runner.launches("attention")
    with tinsmith.use_backend("torch"):
        output.sum().backward()
    assert gpu_runner.launches("attention") == before + 2


@pytest.mark.parametrize(
    ("index", "wrong", "message"),
    [
        (1, lambda key: key[:, :, :5], "wrong shape"),
        (2, lambda value: value.half(), "wrong shape or dtype"),
        (0, lambda query: query.mT.contiguous().mT, "contiguous rows"),
        (3, lambda _: torch.zeros(1, 1, 3, 20), "broadcast"),
        (4, lambda _: torch.zeros(3), "the sinks"),
        (5, lambda _: torch.ones(2, 19, dtype=torch.bool), "key mask"),
        (13, lambda statistics: statistics[:1], "wrong size"),
        (17, lambda _: 99, "no such slice"),
    ],
)
def test_the_binding_checks_its_arguments(gpu_runner, index, wrong, message):
    q, k, v = (tensor.to(gpu_runner.device) for tensor in heads(20))
    results = [attention(q, k, v), q.new_empty(2, 2, 20, 2)]
    arguments = [q, k, v, None, None, None, None, 1.0, None, None, None, None, *results, [], None, q.is_cpu, 0]
    value = wrong(arguments[index])
    arguments[index] = value.to(q.device) if isinstance(value, torch.Tensor) else value
    with pytest.raises((ValueError, RuntimeError), match=message):
        library.ops()._attention_slice(*arguments)


@contextlib.contextmanager
def planted(runner, stem, pattern, replacement):
    name = f"attention_{stem}"
    source, count = re.subn(pattern, replacement, library.ops()._kernel_source(name, runner.counted_as), count=1)
    assert count == 1
    library.ops()._replace_source(name, source)
    routing.forget_verdicts()
    try:
        yield
    finally:
        library.ops()._replace_source(name, "")
        routing.forget_verdicts()


FAULTS = {
    "lane layout": ("forward_bf16_64", r"kRowPartner = \d", "kRowPartner = 4", "layout"),
    "lane columns": ("forward_bf16_64", r"(int lane_column\(int lane\) \{ return )(.*);", r"\1(\2) ^ 2;", "layout"),
    "no fading": ("forward_bf16_64", r"softmax.total\[row\] \*= fade\[row\];", "", "differ|layout"),
    "split weights": ("merge_bf16", r"below_peak \+ log_total", "below_peak", "outputs"),
    "no slope of the cap": ("backward_queries_bf16_64", r"fused\(-capped, capped, 1.0F\)", "1.0F", "dQ"),
    "one head of the group": ("backward_keys_bf16_64", r"\+\+cursor.head;", "cursor.head += 2;", "dK"),
    "padding is read": ("forward_bf16_64", r"holes \|= 1U << round", "holes = 0U", "outputs"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_catches_a_planted_fault(gpu_runner, fault):
    *plant, message = FAULTS[fault]
    place = routing.Place(gpu_runner.device, emulate=gpu_runner.backend == "emulator")
    assert routing.route(ATTENTION, VARIANT, gpu_runner.device) is not routing.Route.PORTABLE
    with planted(gpu_runner, *plant):
        assert re.match(f"self-test failed.*({message})", routing.try_variant(ATTENTION, VARIANT, place))


def test_a_faulty_kernel_gives_way_to_the_portable_path(gpu_runner):
    with (
        planted(gpu_runner, *FAULTS["split weights"][:3]),
        tinsmith.use_backend("auto" if gpu_runner.backend == "native" else "emulator"),
        pytest.warns(KernelFallbackWarning, match="attention"),
    ):
        check(gpu_runner.device, heads(1, 300, dtype=torch.bfloat16), softcap=5.0)
    assert ATTENTION in self_tests.OPS
