"""State on disk together with steps in the backward pass."""

import pytest
import torch

from tinsmith.optim import AdamW, step_in_backward

from support.adam import assert_same_state, random


class Shuffled(torch.nn.Module):
    """Uses its weights in an order of its own, one of them twice, and another never."""

    def __init__(self, device):
        super().__init__()
        self.weights = torch.nn.ParameterList(random(72, 72, seed=seed, scale=0.1) for seed in range(24))
        self.to(device, torch.bfloat16)

    def forward(self, seed):
        x = random(4, 72, seed=seed).to(self.weights[0])
        for place in range(24):
            x = x + (x @ self.weights[place * 10 % 23]).tanh()
        return x.float().square().mean()


def pair(device, folder):
    model, plain_model = Shuffled(device), Shuffled(device)
    optimizer = AdamW(model.parameters(), lr=1e-2, offload_dir=folder)
    step_in_backward(optimizer)
    return model, optimizer, plain_model, AdamW(plain_model.parameters(), lr=1e-2)


def test_it_is_the_plain_run_and_reads_ahead_in_the_real_order(runner, tmp_path):
    model, optimizer, plain_model, plain = pair(runner.device, tmp_path)
    reports = []
    for seed in range(3):
        with runner.running("adam"):
            model(seed).backward()
        reports.append(optimizer.offload._file.report())
        plain_model(seed).backward()
        plain.step()
        plain.zero_grad()
    assert all(map(torch.equal, model.parameters(), plain_model.parameters()))
    assert_same_state(optimizer.state_dict(), plain.state_dict())
    assert reports[2].prefetch_misses == reports[0].prefetch_misses
    assert reports[2].bytes_read - reports[0].bytes_read == 2 * optimizer.offload.bytes_per_step


def test_a_backward_pass_that_fails_leaves_sound_state(tmp_path):
    model, optimizer, plain_model, plain = pair("cpu", tmp_path)
    step_in_backward(plain)

    def run_out_of_memory(_):
        raise MemoryError

    for each in (model, plain_model):
        each(0).backward()
        with each.weights[5].register_hook(run_out_of_memory), pytest.raises(MemoryError):
            each(1).backward()
    assert_same_state(optimizer.state_dict(), plain.state_dict())
    for each in (model, plain_model):
        each(2).backward()
    assert all(map(torch.equal, model.parameters(), plain_model.parameters()))
