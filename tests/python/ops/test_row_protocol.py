"""What rope, rms_norm, glu and the loss all owe to torch's machinery and to the safety net."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tinsmith
from tinsmith import ops
from tinsmith.audit import mps_audit
from tinsmith.doctor import self_tests
from tinsmith.errors import KernelFallbackWarning, KernelUnavailableError
from tinsmith.native import library, routing
from tinsmith.ops import rows
from tinsmith.ops.kernel import Kernel

from support.rows import BF16, F32, each_dtype, random
from support.runners import CPU, PORTABLE, REAL_GPUS, name_of

KERNELS = ["rope", "rms_norm", "rms_norm_backward", "glu", "glu_backward", "cross_entropy", "column_sum"]  # of `block`
without_emulator = pytest.mark.parametrize("runner", [CPU, PORTABLE, *REAL_GPUS], ids=name_of, indirect=True)


def block(x, gain, head, bias, angles, target):
    hidden = ops.rope(x.transpose(1, 2), angles.cos(), angles.sin()).transpose(1, 2).flatten(2)
    hidden = hidden + ops.rms_norm(hidden, gain, offset=1.0)  # the sum hands one gradient to both branches
    hidden = ops.glu(*hidden.chunk(2, -1), activation="gelu_tanh")
    losses = ops.linear_cross_entropy(hidden, head, target, reduction="none")
    return losses.square().mean() + ops.linear_cross_entropy(hidden, head, target, bias=bias, softcap=5.0)


def arguments(device="cpu", dtype=F32, length=3):
    shapes = [(2, length, 2, 8), (16,), (10, 8), (10,)]
    leaves = [random(*shape, dtype=dtype, seed=seed).to(device).requires_grad_() for seed, shape in enumerate(shapes)]
    return [*leaves, random(length, 4).to(device), (torch.arange(2 * length) % 10).view(2, length).to(device)]


def train(function, inputs):
    loss = function(*inputs)
    return [loss.detach(), *torch.autograd.grad(loss, inputs[:4])]


@without_emulator
def test_opcheck(runner):
    x, gain, head, bias, angles, target = arguments(runner.device, BF16)
    hidden, frozen = x.detach().view(12, 8)[:6].requires_grad_(), x.detach().flatten(2)
    loss_options = (BF16, -100, 5.0, 0.5, runner.backend)
    cases = [
        ("rope", x.transpose(1, 2), angles.cos(), angles.sin(), False, False, runner.backend),
        ("rms_norm", x.flatten(2), gain, 1e-6, 1.0, runner.backend),
        ("rms_norm_backward", frozen, frozen, gain.detach(), False, 1e-6, 1.0, runner.backend),
        ("glu", *x.chunk(2, -1), "silu", runner.backend),
        ("glu_backward", frozen, frozen, frozen, "silu", runner.backend),
        ("linear_cross_entropy", hidden, head, bias, target.flatten(), None, True, [True] * 3, *loss_options),
        ("linear_cross_entropy", hidden, head, None, target.flatten(), None, False, [False] * 3, *loss_options),
        ("column_sum", angles, angles[0, 0], BF16, runner.backend),
    ]
    for name, *inputs in cases:
        leaves = [
            each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in inputs
        ]
        assert set(torch.library.opcheck(getattr(torch.ops.tinsmith, name), leaves).values()) == {"SUCCESS"}


@without_emulator
def test_it_compiles_without_a_break_at_any_length(runner):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for length in (3, 5, 20):
        inputs = arguments(runner.device, length=length)
        with runner.running(*KERNELS), torch.compiler.set_stance("fail_on_recompile" if length == 20 else "default"):
            got = train(compiled, inputs)
        torch.testing.assert_close(got, train(block, inputs))


def test_a_backward_pass_uses_the_back_end_of_its_forward_pass(runner):
    inputs = arguments(runner.device)
    loss = block(*inputs)
    other = tinsmith.use_backend("native" if runner.backend == "torch" else "torch")
    with runner.running("rope", "rms_norm_backward", "glu_backward", "cross_entropy"), other:
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(runner, reentrant):
    inputs = arguments(runner.device)
    inputs[0].requires_grad_(False)
    expected = torch.autograd.grad(block(*inputs), inputs[1:4])
    checkpoint(block, *inputs, use_reentrant=reentrant).backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs[1:4]], list(expected), rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_audit_finds_nothing(backend, dtype):
    inputs = arguments(dtype=dtype)
    inputs[3] = inputs[3].float()
    with tinsmith.use_backend(backend), mps_audit() as report:
        train(block, inputs)
    assert not report.findings


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_portable_paths_blocks_change_nothing(monkeypatch, dtype):
    inputs = arguments(dtype=dtype, length=7)
    with tinsmith.use_backend("torch"):
        expected = train(block, inputs)
        monkeypatch.setattr(rows, "_BLOCK_ELEMENTS", 50)
        torch.testing.assert_close(train(block, inputs), expected)


def test_the_thread_count_changes_nothing():
    def run(threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            x, gain = random(2, 3, 301, 66).requires_grad_(), random(66, seed=1).requires_grad_()
            output = ops.glu(x, ops.rms_norm(ops.rope(x, random(301, 33), random(301, 33, seed=2)), gain))
            return output, *torch.autograd.grad(output, [x, gain], x)
        finally:
            torch.set_num_threads(before)

    torch.testing.assert_close(run(3), run(1), rtol=0, atol=0)


def test_float64_is_computed_in_float64_and_meta_tensors_pass():
    inputs = arguments(dtype=torch.float64, length=2)
    assert torch.autograd.gradcheck(block, inputs, fast_mode=True)
    with tinsmith.use_backend("native"), pytest.raises(KernelUnavailableError, match="float64"):
        block(*inputs)
    assert [each.shape for each in train(block, arguments("meta"))[1:]] == [each.shape for each in arguments()[:4]]


def test_a_second_derivative_is_refused():
    x = random(4).requires_grad_()
    with pytest.raises(RuntimeError, match="twice"):
        torch.autograd.grad(ops.glu(x, x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda each: ops.glu(each, each).sum())(x.detach())


@pytest.mark.parametrize("op", [op for op in self_tests.OPS if isinstance(op, Kernel)], ids=lambda op: op.name)
def test_every_variant_passes_its_self_test(gpu_runner, op):
    place = routing.Place(gpu_runner.device, emulate=gpu_runner.backend == "emulator")
    if place.emulate:
        library.load_emulator()
    with gpu_runner.running(op.name):
        assert [routing.try_variant(op, variant, place) for variant in op.variants] == [None] * len(op.variants)


@pytest.mark.parametrize("dialect", ["metal", "cuda"])
def test_the_doctor_finds_a_self_test_for_every_kernel(dialect):
    names = sorted((op.name for op in self_tests.OPS), key=len, reverse=True)
    kernels = library.ops()._kernel_names(dialect).split()
    owners = {next((name for name in names if kernel.startswith(f"{name}_")), kernel) for kernel in kernels}
    assert owners <= set(names)
    assert all(name in owners or name.removesuffix("_backward") in owners for name in names)  # some have both passes


@pytest.mark.parametrize(
    ("op", "variant", "kernel", "old", "new"),
    [
        ("gated_delta", (BF16, 32), "gated_delta_scan_32", "scratch.tiles[turn][slot]", "scratch.tiles[0][slot]"),
        ("gated_delta_backward", (BF16, 32), "gated_delta_decays", "part < kStretchItems", "part < 1U"),
        ("causal_conv", (BF16, BF16), "causal_conv_bf16_bf16", "token.starts ? 1U", "token.starts ? 2U"),
        ("gated_rms_norm_backward", (BF16, BF16), "gated_rms_norm_bf16_bf16", "rank == 0U ? 0U : count", "count"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isidentifier() else "",
)
def test_the_self_tests_of_linear_attention_catch_a_fault(gpu_runner, op, variant, kernel, old, new):
    place = routing.Place(gpu_runner.device, emulate=gpu_runner.backend == "emulator")
    if place.emulate:
        library.load_emulator()
    source = library.ops()._kernel_source(kernel, gpu_runner.counted_as)
    assert old in source
    library.ops()._replace_source(kernel, source.replace(old, new))
    try:
        failure = routing.try_variant(next(each for each in self_tests.OPS if each.name == op), variant, place)
    finally:
        library.ops()._replace_source(kernel, "")
    assert "differs from the CPU's" in failure


FAULTS = {
    "rope": ("bf16_fp32", "? -shared.direction : shared.direction", "? -1.0F : 1.0F"),
    "rms_norm": ("bf16_bf16", "other < first + row_threads / u32(kSimdWidth)", "other < first + 1U"),
    "rms_norm_backward": ("bf16_bf16", "turn * rows_at_once < shared.band_rows", "turn < 1U"),
    "glu": ("bf16", "ups, shared.up_stride", "ups, shared.gate_stride"),
    "glu_backward": ("bf16", "3.0F * cubic", "cubic"),
    "cross_entropy": ("bf16", " * logit.slope", ""),
    "column_sum": ("bf16", "row += u32(kSimdWidth)", "row += 64U"),
}


@pytest.mark.parametrize("op", FAULTS)
def test_a_faulty_kernel_warns_and_alone_takes_the_portable_path(gpu_runner, op):
    suffix, old, new = FAULTS[op]
    source = library.ops()._kernel_source(f"{op}_{suffix}", gpu_runner.counted_as)
    assert old in source
    inputs = arguments(gpu_runner.device, BF16)
    expected = train(block, inputs)
    library.ops()._replace_source(f"{op}_{suffix}", source.replace(old, new))
    routing.forget_verdicts()
    try:
        with tinsmith.use_backend("emulator" if gpu_runner.backend == "emulator" else "auto"):
            with warnings.catch_warnings(record=True, action="always") as caught:
                train(block, inputs)
            before = {name: gpu_runner.launches(name) for name in KERNELS}
            got = train(block, inputs)
    finally:
        library.ops()._replace_source(f"{op}_{suffix}", "")
        routing.forget_verdicts()
    assert [warning.category for warning in caught] == [KernelFallbackWarning]
    assert f"{op} kernel" in str(caught[0].message)
    assert "self-test failed" in str(caught[0].message)
    assert [name for name in KERNELS if gpu_runner.launches(name) == before[name]] == [op]
    for result, wanted in zip(got, expected, strict=True):
        assert (result - wanted).float().norm() <= 0.01 * wanted.float().norm()
