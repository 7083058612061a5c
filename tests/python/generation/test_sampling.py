import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tinsmith.generation.choosing import NO_TOKEN, choose
from tinsmith.generation.options import Sampling
from tinsmith.native import library

from support.runners import DEVICES

DRAWS = 2000


@given(st.integers(0, 2**32 - 1), st.floats(0.2, 3), st.integers(0, 40), st.floats(0.05, 1))
def test_samples_follow_what_transformers_keeps(seed, temperature, top_k, top_p):
    logits = 2 * torch.randn(1, 30, generator=torch.Generator().manual_seed(seed))
    scores = TemperatureLogitsWarper(temperature)(None, logits.double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, scores))
    means = DRAWS * scores.softmax(1)[0]
    tokens = choose(logits.expand(DRAWS, -1), list(range(DRAWS)), Sampling(temperature, top_k, top_p, seed))
    counts = torch.tensor(tokens).bincount(minlength=30)
    assert not counts[means == 0].any()
    assert ((counts - means).abs() <= 5 * means.sqrt() + 2).all()  # five deviations, and a little for rare tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_kept_tokens_are_sampled_from_152000(dtype, device):
    kept = [0, 65_536, 151_999]
    logits = torch.randn(152_000, generator=torch.Generator().manual_seed(0))
    logits[kept] = 11.5  # a little over half of the probability
    logits[[5, 70_000]] = torch.tensor([torch.nan, -torch.inf])
    rows = logits.to(device, dtype).expand(24, -1)
    for sampling in (Sampling(1.0, top_k=3), Sampling(1.0, top_p=0.5)):
        assert set(choose(rows, list(range(24)), sampling)) == set(kept)
    assert set(choose(rows, list(range(24)), Sampling(1.0))) - set(kept)
    assert choose(rows[:1], [0], Sampling()) == [0]


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_on_the_device_agrees_with_the_kernel(device):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan, 1, 2, 2], [1, inf, nan, inf], [nan, -inf, nan, -inf], [-inf, nan, -3e38, nan]])
    expected = [2, 1, NO_TOKEN, 2]
    assert choose(logits.to(device), [0] * 4, Sampling()) == expected
    assert library.ops().sample(logits, [0] * 4, 0.0, 0, 1.0, 0) == expected


@pytest.mark.parametrize("logits", [torch.ones(3, 4), torch.ones(4, 2).T, torch.ones(2, 4).long(), torch.ones(2, 0)])
def test_the_op_refuses_logits_that_it_cannot_read(logits):
    with pytest.raises((ValueError, RuntimeError), match="logits"):
        library.ops().sample(logits, [0, 1], 1.0, 0, 1.0, 0)
