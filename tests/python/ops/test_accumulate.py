"""Sums of many bf16 terms, against float64."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.nn.embedding_gradient import shared_gradient, sum_lookups_in_fp32
from tinsmith.ops import accumulate as op
from tinsmith.optim.accumulation import GradientSums

from support.rows import BF16, random

ONE_ROUNDING = 2**-8  # the most that rounding to bf16 changes a value by, as a share of it


def summed(terms, device="cpu"):
    total = terms[0].to(device, copy=True)
    residual = op.new_residual(total)
    for term in terms[1:]:
        op.accumulate(total, residual, term.to(device))
    return total.cpu()


def error(found, exact):
    return float((found.cpu().double() - exact).norm() / exact.norm())


def test_256_terms_are_as_close_as_one_rounding_allows(every_runner):
    terms = (1 + random(256, 3, 67)).to(BF16).transpose(1, 2)
    exact = terms.double().sum(0)
    with every_runner.running("accumulate"):
        found = summed(terms, every_runner.device)
    assert error(found, exact) < 1.05 * error(exact.to(BF16), exact)
    assert error(sum(terms), exact) > 5 * error(found, exact)


@given(st.integers(0, 70), st.integers(0, 2**16), st.sampled_from([1e-30, 1e-4, 1.0, 300.0, 1e30]))
def test_the_kernel_and_the_portable_path_agree_bit_for_bit(runner, count, seed, scale):
    total, term = random(count, dtype=BF16, seed=seed), (scale * random(count, seed=seed + 1)).to(BF16)
    residual = torch.randint(256, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    found = [each.to(runner.device, copy=True) for each in (total, residual)]
    op.accumulate(*found, term.to(runner.device))
    op._portable(total, residual, term)
    assert torch.equal(found[0].cpu(), total)
    assert torch.equal(found[1].cpu(), residual)


def test_zeros_stay_and_what_is_not_finite_is_never_lost(every_runner):
    largest = torch.finfo(BF16).max
    columns = [(0, 0, 0), (1, -1, 0), (1, math.inf, 1), (math.inf, -math.inf, 1), (math.nan, 1, 1), (largest,) * 3]
    terms = torch.tensor(columns, dtype=BF16).t()
    torch.testing.assert_close(summed(terms, every_runner.device), sum(terms), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_gradients_add_up_where_some_passes_leave_a_weight_out(backend):
    terms = (1 + random(200, 50)).to(BF16)
    with mps_audit() as report, tinsmith.use_backend(backend):
        always, sometimes, never = weights = [nn.Parameter(torch.zeros(50, dtype=BF16).to("mps")) for _ in range(3)]
        sums = GradientSums(weights, len(terms))
        for index, term in enumerate(terms):
            with sums.adding():
                ((always + sometimes if index % 2 else always) * term.to("mps")).sum().backward()
    assert not report.findings, report
    assert error(always.grad, terms.double().sum(0)) < ONE_ROUNDING / 2
    assert error(sometimes.grad, terms[1::2].double().sum(0)) < ONE_ROUNDING / 2
    assert never.grad is None


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("padding", [None, 1])
def test_a_common_tokens_gradient_is_rounded_once(runner, monkeypatch, tied, padding):
    monkeypatch.setattr("tinsmith.nn.embedding_gradient._BLOCK_ELEMENTS", 5 * 2048)
    layer = nn.Embedding.from_pretrained(random(9, 12, dtype=BF16), freeze=False, padding_idx=padding)
    tokens, slopes = (random(4, 512).abs() * 2).long(), (1 + random(4, 512, 12, seed=1)).to(BF16)
    exact = copy.deepcopy(layer).double()
    ((exact(tokens) * slopes).sum() + tied * exact.weight.square().sum()).backward()

    layer.to(runner.device)
    tokens, slopes = tokens.to(runner.device), slopes.to(runner.device)
    sum_lookups_in_fp32(layer)
    if tied:
        with shared_gradient(layer) as head:
            loss = (layer(tokens) * slopes).sum() + head.weight.square().sum()
    else:
        loss = (layer(tokens) * slopes).sum()
    loss.backward()
    torch.testing.assert_close(layer.weight.grad.cpu().double(), exact.weight.grad, rtol=ONE_ROUNDING, atol=1e-4)


def test_a_lookups_gradient_passes_the_mps_audit(monkeypatch):
    monkeypatch.setattr("tinsmith.nn.embedding_gradient._BLOCK_ELEMENTS", 20)
    with mps_audit() as report:
        layer = nn.Embedding(9, 12, padding_idx=0, dtype=BF16).to("mps")
        sum_lookups_in_fp32(layer)
        layer(torch.tensor([0, 3, 3, 8]).to("mps")).sum().backward()
    assert not report.findings, report
    assert layer.weight.grad.sum(1).tolist() == [0, 0, 0, 24, 0, 0, 0, 0, 12]
