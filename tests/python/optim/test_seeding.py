"""The noise of an optimizer that is built anew for each round, as in federated learning."""

import copy

import pytest
import torch

from tinsmith.optim import SGD, AdamW, Lion

COUNT, ROUNDS, LR = 8192, 100, 1e-4
SPACING = 2.0**-8  # of bf16 just below 1


def after_rounds(rule, rounds=ROUNDS):
    weights = torch.ones(COUNT, dtype=torch.bfloat16)
    for _ in range(rounds):
        weights = torch.nn.Parameter(weights.detach().clone())  # as a client that is sent the model
        weights.grad = torch.ones_like(weights)
        rule([weights], lr=LR, weight_decay=0).step()
    return weights.detach()


@pytest.mark.parametrize("rule", [AdamW, Lion, SGD])
def test_each_weight_moves_as_if_every_round_had_noise_of_its_own(rule):
    moves, chance = (1 - after_rounds(rule).double()) / SPACING, LR / SPACING
    # They are binomial. Each bound is over five standard errors.
    assert moves.mean() == pytest.approx(ROUNDS * chance, abs=0.1)
    assert moves.var() == pytest.approx(ROUNDS * chance * (1 - chance), abs=0.25)
    assert (moves == 0).double().mean() == pytest.approx((1 - chance) ** ROUNDS, abs=0.015)


def test_the_rounds_repeat_and_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    assert torch.equal(after_rounds(AdamW, 5), after_rounds(AdamW, 5))
    assert torch.equal(torch.get_rng_state(), before)


def test_replicas_agree_though_their_optimizers_were_built_before_the_broadcast():
    replicas = [torch.nn.Parameter(torch.full((COUNT,), start, dtype=torch.bfloat16)) for start in (2, 3)]
    for weights, optimizer in [(each, AdamW([each], lr=LR)) for each in replicas]:
        weights.data.fill_(1)
        weights.grad = torch.ones_like(weights)
        optimizer.step()
    assert torch.equal(*replicas)
    assert (replicas[0] != 1).any()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_checkpoint_keeps_the_seed_of_its_run(seed):
    weights = torch.nn.Parameter(torch.ones(COUNT, dtype=torch.bfloat16))
    weights.grad = torch.ones_like(weights)
    optimizer = AdamW([weights], seed=seed)
    optimizer.step()
    twin = copy.deepcopy(weights)
    twin.grad, resumed = weights.grad, AdamW([twin])
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step()
    resumed.step()
    assert torch.equal(weights, twin)
