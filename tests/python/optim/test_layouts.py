"""Strides, offsets, sizes and the number of tensors change no result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.optim import Adam, AdamW, chunks, fused

from support.adam import assert_same_state, every_width, exact, moments, parameter, random, step
from support.runners import CPU, OTHER_ISAS, PORTABLE, REAL_GPUS, name_of

SHAPE = (6, 10, 9, 11)
VIEWS = {
    "contiguous": lambda storage: storage[:5940].view(SHAPE),
    "misaligned": lambda storage: storage[3:5943].view(SHAPE),
    "transposed": lambda storage: storage[:5940].view(SHAPE[::-1]).permute(3, 2, 1, 0),
    "channels_last": lambda storage: storage[:5940].view(6, 9, 11, 10).permute(0, 3, 1, 2),
    "sliced": lambda storage: storage.view(6, 12, 9, 22)[:, 1:11, :, ::2],
}
STORAGE = 6 * 12 * 9 * 22


@every_width
@pytest.mark.parametrize(
    ("weight_view", "gradient_view"),
    [(name, name) for name in list(VIEWS)[1:]] + [("contiguous", "transposed"), ("sliced", "misaligned")],
)
def test_a_view_gets_the_contiguous_result(runner, weight_view, gradient_view, bits):
    storage = random(STORAGE).to(runner.device, torch.bfloat16)
    expected_storage = storage.clone()
    weights = torch.nn.Parameter(VIEWS[weight_view](storage))
    plain = torch.nn.Parameter(weights.detach().clone(memory_format=torch.contiguous_format))
    strides = weights.stride()
    optimizers = [AdamW([each], lr=0.1, state_bits=bits, max_grad_norm=1.0) for each in (weights, plain)]
    for seed in (1, 2):
        gradients = VIEWS[gradient_view](random(STORAGE, seed=seed).to(runner.device, torch.bfloat16))
        kept = gradients.clone(memory_format=torch.contiguous_format)
        step(runner, optimizers[0], gradients)
        assert torch.equal(weights.grad, kept)
        step(runner, optimizers[1], kept)

    VIEWS[weight_view](expected_storage).copy_(plain.detach())
    assert torch.equal(storage, expected_storage)
    assert weights.stride() == strides
    assert_same_state(*(optimizer.state_dict() for optimizer in optimizers))


@pytest.mark.filterwarnings("ignore:A gradient held NaN")
@pytest.mark.parametrize("isa", [CPU, *OTHER_ISAS], ids=name_of)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("decoupled", [True, False])
def test_so_it_does_on_each_instruction_set_among_large_and_faulty_gradients(isa, bits, decoupled):
    """AVX2 takes contiguous blocks several at a time, and strided ones singly."""
    start = random(70, 70).bfloat16()
    plain, strided = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.t().contiguous().t())
    options = {"lr": 0.1, "state_bits": bits, "weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    optimizers = [Adam([each], **options) for each in (plain, strided)]
    for seed in range(1, 5):
        gradients = (0.01 * random(70, 70, seed=seed)).bfloat16()
        gradients[20, seed], gradients[45, seed] = 3.0, torch.inf
        for optimizer in optimizers:
            step(isa, optimizer, gradients.clone())
    assert torch.equal(plain, strided)
    assert plain.isfinite().all()
    assert_same_state(*(optimizer.state_dict() for optimizer in optimizers))


def test_an_expanded_gradient(runner):
    weights = parameter(torch.zeros(70, 70), runner)
    optimizer = AdamW([weights], lr=0.5)
    step(runner, optimizer, torch.tensor([1.0, -1.0] * 35, device=runner.device).expand(70, 70))
    assert torch.allclose(exact(weights), -0.5 * exact(weights.grad), atol=1e-6)


def test_more_tensors_than_one_launch_holds(runner):
    sizes = [4096 + 37 * index if index % 7 else index for index in range(1, 100)]
    parameters = [parameter(torch.zeros(size), runner) for size in sizes]
    optimizer = AdamW(parameters, lr=0.5, eps=0, max_grad_norm=1e9)
    gradients = [random(size, seed=size) for size in sizes]
    step(runner, optimizer, *gradients)
    assert optimizer.last_grad_norm == pytest.approx(exact(torch.cat(gradients)).norm().item(), rel=1e-6)
    assert torch.allclose(exact(torch.cat(parameters)), -0.5 * exact(torch.cat(gradients)).sign(), atol=1e-6)


@every_width
def test_the_portable_paths_chunks_change_nothing(monkeypatch, bits):
    results = []
    for size in (chunks.CHUNK, 1024):
        monkeypatch.setattr(chunks, "CHUNK", size)
        weights = torch.nn.Parameter(VIEWS["sliced"](random(STORAGE).bfloat16()))
        optimizer = AdamW([weights], lr=0.1, state_bits=bits)
        for seed in (1, 2):
            step(PORTABLE, optimizer, random(*SHAPE, seed=seed))
        results.append((exact(weights), optimizer.state_dict()))
    assert torch.equal(results[0][0], results[1][0])
    assert_same_state(results[0][1], results[1][1])


@given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_any_range_of_any_view_is_read_and_written_in_row_major_order(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    view = random(*shape, 2)[..., 0].permute(order)
    start = data.draw(st.integers(0, view.numel() - 1))
    stop = data.draw(st.integers(start + 1, view.numel()))
    expected = view.flatten().clone()
    assert torch.equal(chunks.read_range(view, start, stop), expected[start:stop])
    expected[start:stop] += 1
    chunks.write_range(view, start, expected[start:stop])
    assert torch.equal(view.flatten(), expected)


def test_mps_ends_its_command_buffer_between_large_slices(monkeypatch):
    events = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: events.append("end"))
    tensors = [torch.empty(count, device="meta") for count in (2**29, 2**27, 2**27, 1)]
    monkeypatch.setattr(fused, "_queued", 0)
    for batch in (tensors, tensors[1:2], tensors[1:2]):
        events.extend(len(batch[part]) for part in fused.command_buffers(batch, torch.device("mps")))
    assert events == [1, "end", 2, "end", 1, 1, "end", 1]
    assert list(fused.command_buffers(tensors, CPU.device)) == [slice(0, None)]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("gpu", [gpu for gpu in REAL_GPUS if gpu.name == "cuda"], ids=name_of)
def test_more_elements_than_an_int32_counts(gpu, bits):
    count = 2**31 + 1
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    weights = torch.nn.Parameter(torch.zeros(count, dtype=torch.bfloat16, device=gpu.device))
    weights.grad = torch.ones_like(weights)
    weights.grad[-1] = -1
    optimizer = AdamW([weights], lr=0.5, eps=0, betas=(0.5, 0.75), state_bits=bits, max_grad_norm=1e9)
    with gpu.running("adam", "square_sum"):
        optimizer.step()
    assert optimizer.last_grad_norm == pytest.approx(count**0.5, rel=1e-7)
    assert [bound.item() for bound in weights[:-1].aminmax()] == pytest.approx([-0.5, -0.5], rel=2**-7)
    assert weights[-1].item() == pytest.approx(0.5, rel=2**-7)
    state = optimizer.state[weights]
    first, second = moments(
        state | {"codes": state["codes"][-1:], "headers": state["headers"][-1:], "shape": torch.tensor([1])}
    )
    assert (first.item(), second.item()) == pytest.approx((-0.5, 0.25), rel=1e-3)
