"""How large the state is, and what a step allocates."""

import copy

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from tinsmith.optim import AdamW

from support.runners import CPU, PORTABLE, RUNNERS, name_of

MIB = 2**20


@pytest.mark.parametrize(("bits", "most"), [(8, 2.06), (4, 1.10)])
def test_bytes_of_state_per_parameter_over_a_whole_model(bits, most):
    config = transformers.LlamaConfig(  # SmolLM2-135M's shape
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        shapes = [each.shape for each in transformers.LlamaForCausalLM(config).parameters()]
    parameters = [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]
    for each in parameters:
        each.grad = torch.zeros_like(each)
    optimizer = AdamW(parameters, state_bits=bits)
    optimizer.step()
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    stored = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert stored / sum(each.numel() for each in parameters) <= most


def peak_allocation(device, action):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def stepped_optimizer(runner, rows):
    weights = torch.zeros(4096, rows, dtype=torch.bfloat16, device=runner.device).t()
    weights.grad = torch.ones(rows, 4096, dtype=torch.bfloat16, device=runner.device)
    optimizer = AdamW([weights], max_grad_norm=1.0)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("runner", [CPU, *(each for each in RUNNERS if each.name == "cuda")], ids=name_of)
def test_a_kernels_step_allocates_next_to_nothing(runner):
    with runner.running("adam"):
        assert 0 < peak_allocation(runner.device, stepped_optimizer(runner, 2048).step) <= 4096


@pytest.mark.parametrize("runner", [PORTABLE, *(each for each in RUNNERS if each.name == "cuda-portable")], ids=name_of)
def test_the_portable_step_is_bounded_whatever_the_size(runner):
    with runner.running("adam"):
        small, large = (peak_allocation(runner.device, stepped_optimizer(runner, rows).step) for rows in (512, 2048))
    assert MIB < large <= min(small + MIB, 256 * MIB)


def test_loading_the_live_tensors_makes_no_copy():
    """A distributed checkpoint is read into them, and then handed back."""
    optimizer = stepped_optimizer(CPU, 2048)
    saved = optimizer.state_dict()
    saved["state"][0] = saved["state"][0] | {"step": 7}
    assert peak_allocation(CPU.device, lambda: optimizer.load_state_dict(saved)) <= 4096
    assert optimizer.state_dict()["state"][0]["step"] == 7


def test_loading_makes_no_widened_copy():
    optimizer = stepped_optimizer(CPU, 2048)
    saved = copy.deepcopy(optimizer.state_dict())
    assert 0 < peak_allocation(CPU.device, lambda: optimizer.load_state_dict(saved)) <= 2.06 * 2048 * 4096
