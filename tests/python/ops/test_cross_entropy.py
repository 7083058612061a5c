import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.ops import cross_entropy_chunks, linear_cross_entropy

from support.rows import BF16, F16, F32, each_dtype, in_float64, loss_oracle, random, with_gradients

ONE = torch.ones(())


def case(tokens=(2, 11), vocab_size=301, width=16, dtype=F32, biased=True):
    """Small whole numbers over a power of two, so that the logits are exact in every dtype."""
    hidden = random(*tokens, width, deviation=1.5).round().clamp(-3, 3).to(dtype)
    weight = (random(vocab_size, width, seed=1, deviation=1.5).round().clamp(-3, 3) / 4).to(dtype)
    target = torch.randint(vocab_size, tokens, generator=torch.Generator().manual_seed(2))
    target.view(-1)[2::5] = -100
    target.view(-1)[:1] = vocab_size - 1
    return [hidden, weight, *([random(vocab_size, dtype=dtype, seed=3)] if biased else [])], target


def results(runner, inputs, target, upstream=ONE, **options):
    def ours(hidden, weight, bias=None):
        return linear_cross_entropy(hidden, weight, target.to(runner.device), bias=bias, **options)

    return with_gradients(ours, inputs, upstream, runner.device)


def check(runner, inputs, target, upstream=ONE, rounded_to=None, **options):
    loss, *gradients = results(runner, inputs, target, upstream, **options)
    exact = in_float64(lambda *each: loss_oracle(*each[:2], target, *each[2:], **options), inputs, upstream)
    assert loss.dtype == F32
    torch.testing.assert_close(loss.double(), exact[0], rtol=2e-6, atol=2e-6)
    for gradient, expected, tensor in zip(gradients, exact[1:], inputs, strict=True):
        assert (gradient.dtype, gradient.shape) == (tensor.dtype, tensor.shape)
        # At most three roundings of half a unit, which are independent: the logits' gradient, a matmul, the result.
        bound = max(torch.finfo(rounded_to or tensor.dtype).eps, 3e-6)
        assert (gradient.double() - expected).norm() <= bound * expected.norm() + 1e-7


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy_chunks, "_MOST_TOKENS", 16)


@each_dtype
@pytest.mark.usefixtures("short_chunks")
def test_it_matches_float64(every_runner, dtype):
    with every_runner.running("cross_entropy"):
        check(every_runner, *case(vocab_size=2312, dtype=dtype, biased=False))
        check(every_runner, *case(dtype=dtype), softcap=4.0, logit_scale=1.5, reduction="sum")


@given(st.integers(1, 20), st.integers(1, 300), st.booleans(), st.sampled_from([None, 2.0, 1e4]))
def test_any_size(runner, tokens, vocab_size, biased, softcap):
    check(runner, *case((tokens,), vocab_size, biased=biased), softcap=softcap)


@each_dtype
@pytest.mark.usefixtures("short_chunks")
def test_the_upstream_gradient_is_honoured(runner, dtype):
    inputs, target = case(dtype=dtype)
    check(runner, inputs, target, torch.tensor(-37.5))
    check(runner, inputs, target, random(2, 11, seed=5), reduction="none", logit_scale=0.5)
    check(runner, inputs, target, ONE.expand(2, 11), reduction="none")


def test_a_backward_pass_may_be_repeated(runner):
    (hidden, weight), target = case(biased=False)
    weight = weight.to(runner.device).requires_grad_()
    loss = linear_cross_entropy(hidden.to(runner.device), weight, target.to(runner.device))
    (first,) = torch.autograd.grad(loss * 2, weight, retain_graph=True)
    (second,) = torch.autograd.grad(loss, weight)
    assert torch.equal(first, second * 2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_target_gives_zero_loss_and_gradient(runner, reduction, tokens):
    inputs, target = case((tokens,))
    upstream = torch.ones(tokens) if reduction == "none" else ONE
    for result in results(runner, inputs, target.fill_(-100), upstream, reduction=reduction):
        assert (result == 0).all()


def test_micro_batches_of_1_and_20_targets_share_one_division(runner):
    (hidden, weight), target = case((21,), biased=False)
    target = target.clamp(min=0)
    parts = [
        results(runner, [hidden[part], weight], target[part], ONE / 21, reduction="sum")
        for part in (slice(1), slice(1, 21))
    ]
    torch.testing.assert_close(parts[0][2] + parts[1][2], results(runner, [hidden, weight], target)[2])


@pytest.mark.usefixtures("short_chunks")
def test_a_single_chunks_gradient_is_not_widened_on_a_cpu_and_loses_nothing_by_that():
    torch.manual_seed(0)
    hidden, weight, target = torch.randn(16, 8).bfloat16(), torch.randn(50, 8).bfloat16(), torch.arange(16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        loss = tinsmith.ops.linear_cross_entropy(hidden, weight.requires_grad_(), target, reduction="sum")
    assert [each.dtype for each in saved if each.shape == weight.shape] == [torch.bfloat16]
    (whole,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss / 3, weight)[0], (whole.float() * (1 / 3)).bfloat16())


def test_the_heads_gradient_is_summed_in_fp32_over_256_chunks(runner):
    if runner.backend == "emulator":
        pytest.skip("the sum is torch's, and 4,096 groups take the emulator long")
    (hidden, weight, bias), target = case((16,), vocab_size=24, dtype=BF16)
    check(runner, [hidden.repeat(256, 1), weight, bias], target.repeat(256))


def test_fp16_neither_overflows_nor_underflows_under_a_gradient_scaler(runner):
    (hidden, weight), target = case((64,), dtype=F16, biased=False)
    check(runner, [hidden[:1].repeat(64, 1) * 1024, weight / 1024], target.fill_(3), torch.tensor(16.0))
    check(runner, *case((64,), dtype=F16), torch.tensor(2.0**14))


def test_large_logits_and_banned_tokens(every_runner):
    (hidden, weight, bias), target = case((6,))
    check(every_runner, [hidden * 256, weight], target, reduction="sum")
    bias[:200] = -torch.inf
    check(every_runner, [hidden, weight, bias], target.clamp(min=200))


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_nan_logit_is_not_hidden(every_runner, softcap):
    (hidden, weight), target = case((3,), biased=False)
    weight[17, 0] = torch.nan
    loss, _, for_weight = results(every_runner, [hidden, weight], target, softcap=softcap)
    assert loss.isnan()
    assert for_weight.isnan().all()


def test_shifted_views_int32_targets_and_an_ignored_token(runner):
    (hidden, weight), target = case(biased=False)
    check(runner, [hidden[:, :-1], weight.t().contiguous().t()], target[:, 1:].int())
    check(runner, [hidden[0, :-1], weight], target.clamp(min=0)[0, 1:], ignore_index=0)


def test_mixed_dtypes_are_promoted_and_autocast_is_followed(runner):
    (hidden, weight, bias), target = case()
    check(runner, [hidden, weight.to(BF16), bias.to(BF16)], target)
    check(runner, [hidden.to(BF16), weight.to(BF16), bias], target, rounded_to=BF16)
    with torch.autocast(runner.device.type, BF16), Recorder() as recorder:
        check(runner, [hidden, weight, bias], target, rounded_to=BF16)
    assert {dtype for dtype, *_ in recorder.matmuls} == {BF16, torch.float64}  # ours, and the oracle's


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.matmuls, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            left, right = [each for each in args if isinstance(each, torch.Tensor)][-2:]
            self.matmuls.append((left.dtype, left.shape, right.shape))
        self.largest = max(
            [self.largest, *(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))]
        )
        return result


@pytest.mark.parametrize(("trains", "matmuls"), [((), 1), ((0,), 2), ((1,), 2), ((0, 1), 3)])
def test_only_the_needed_matmuls_are_made(runner, trains, matmuls):
    inputs, target = case(biased=False)
    inputs = [tensor.to(runner.device).requires_grad_(index in trains) for index, tensor in enumerate(inputs)]
    with Recorder() as training:
        loss = linear_cross_entropy(*inputs, target.to(runner.device))
        if trains:
            loss.backward()
    with Recorder() as evaluation, torch.no_grad():
        assert linear_cross_entropy(*inputs, target.to(runner.device)) == loss
    assert (len(training.matmuls), len(evaluation.matmuls)) == (matmuls, 1)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_logits_are_never_whole(monkeypatch, backend):
    monkeypatch.setattr(cross_entropy_chunks, "_OTHER_LOGIT_BYTES", 70 * 1000 * 4)
    inputs, target = case((1000,), vocab_size=1000, biased=False)
    with Recorder() as recorder, tinsmith.use_backend(backend):
        linear_cross_entropy(*(tensor.requires_grad_() for tensor in inputs), target).backward()
    assert recorder.largest == 64 * 1000


def test_hundreds_of_lengths_make_few_shapes_off_the_cpu():
    (hidden, weight), target = case((5000,), vocab_size=8, width=4, biased=False)
    hidden, weight, target = (each.to("meta") for each in (hidden, weight, target))
    options = cross_entropy_chunks.Options(F32, -100, 0.0, 1.0, "torch")
    with Recorder() as recorder:
        for tokens in range(1, 5000, 23):
            cross_entropy_chunks.chunked_loss(
                hidden[:tokens], weight, None, target[:tokens], None, [False] * 3, options
            )
    assert 1 < len(set(recorder.matmuls)) <= 19


def test_a_cpu_pads_little():
    (hidden, weight), target = case((90,), vocab_size=8, width=4, biased=False)
    with Recorder() as recorder:
        linear_cross_entropy(hidden, weight, target)
    assert recorder.matmuls == [(F32, (96, 4), (4, 8))]


def test_a_target_that_is_outside_the_vocabulary_is_an_error_or_else_nan(runner):
    inputs, target = case((4,))
    for stray in (301, -1, 2**32):
        target[1] = stray
        if runner.device.type == "cpu":
            with pytest.raises(UsageError, match=f"holds {stray}, but the head has 301 tokens"):
                results(runner, inputs, target)
        else:
            assert results(runner, inputs, target)[0].isnan()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(8, 5)}, r"weight \[vocab_size, width\]"),
        ({"target": torch.zeros(4, dtype=torch.int64)}, "like hidden"),
        ({"target": torch.zeros(3)}, "token ids"),
        ({"bias": torch.ones(8)}, "each of 5 tokens"),
        ({"reduction": "avg"}, "'mean', 'sum' or 'none'"),
        ({"softcap": 0.0}, "softcap"),
        ({"logit_scale": torch.nan}, "logit_scale"),
    ],
)
def test_mistakes_are_explained(change, message):
    arguments = {"hidden": torch.ones(3, 8), "weight": torch.ones(5, 8), "target": torch.zeros(3, dtype=torch.int64)}
    with pytest.raises(UsageError, match=message):
        linear_cross_entropy(**arguments | change)


def test_rare_tokens_keep_their_gradient_in_float16(runner):
    hidden, weight = torch.ones(1, 8, dtype=torch.float16), torch.zeros(64, 8, dtype=torch.float16)
    weight[0] = 2.25  # every other token then has a probability of e^-18, which is zero in float16
    weight = weight.to(runner.device).requires_grad_()
    loss = linear_cross_entropy(
        hidden.to(runner.device), weight, torch.zeros(1, dtype=torch.long, device=runner.device)
    )
    (loss * 65536).backward()
    assert weight.grad[1:].flatten().tolist() == pytest.approx([65536 * 1.523e-8] * 63 * 8, rel=0.01)


def test_an_eager_loss_has_a_backward_pass_that_compiles():
    inputs, target = case(biased=False)
    hidden, weight = (tensor.requires_grad_() for tensor in inputs)
    (expected,) = torch.autograd.grad(linear_cross_entropy(hidden, weight, target), weight)
    loss = linear_cross_entropy(hidden, weight, target)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert torch.equal(weight.grad, expected)
