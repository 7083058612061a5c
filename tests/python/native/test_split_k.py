"""The kernels that split long sums, run from the dispatcher as on a Mac, and held against float64."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tinsmith import split_k
from tinsmith.ops import linear_cross_entropy

LONG = 32767
DEVICES = ["cpu", *["mps"] * torch.backends.mps.is_available(), *["cuda"] * torch.cuda.is_available()]
aten = torch.ops.aten
FACTORS = {"mm": 0, "bmm": 0, "linear": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}


def like_mps(library, key):
    """Give `linear` a kernel of its own, which autograd then differentiates by `linear_backward`."""

    def linear(x, weight, bias=None):
        return (x[..., None, :] * weight).sum(-1) + (0 if bias is None else bias)

    def backward(x, grad, weight, wanted):
        x, rows = x.flatten(0, -2), grad.flatten(0, -2)
        return (grad[..., None] * weight).sum(-2), (rows[..., None] * x[:, None]).sum(0), rows.sum(0)

    library.impl(aten.linear.default, linear, key)
    library.impl(aten.linear_backward.default, backward, key)


def record_terms(library, key, terms):
    """Note the length of each sum that reaches the back end's own kernels."""
    for op in split_k.SPLITS:
        original, name = torch.library.get_kernel(op, key), op._schema.name.removeprefix("aten::")

        def kernel(keys, *args, original=original, name=name, **kwargs):
            if name == "linear_backward":
                terms.extend([args[2].shape[0] * args[3][0], args[0].shape[:-1].numel() * args[3][1]])
            else:
                terms.extend(args[FACTORS[name]].shape[-1:])
            return original.call_boxed(keys, *args, **kwargs)

        library.impl(op, kernel, key, with_keyset=True, allow_override=True)


@pytest.fixture(params=DEVICES)
def backend(request):
    key, terms, scoped = request.param.upper(), [], torch.library._scoped_library
    with scoped("aten", "IMPL") as first, scoped("aten", "IMPL") as second, scoped("aten", "IMPL") as third:
        with warnings.catch_warnings(action="ignore"):
            if key != "MPS":
                like_mps(first, key)
            record_terms(second, key, terms)
        split_k.install(third, key)
        generator = torch.Generator().manual_seed(0)

        def random(*shape, dtype=torch.float32):
            return torch.randn(shape, generator=generator).to(request.param, dtype)

        yield SimpleNamespace(random=random, terms=terms)


def wide(tensor):
    return tensor.detach().cpu().double()


def exact_product(left, right):
    """By NumPy, which the dispatcher has no part in."""
    return torch.from_numpy(wide(left).numpy() @ wide(right).numpy())


def assert_rounded_once(found, exact):
    """Within half a step of the dtype, beside the random walk of up to 2^16 roundings in fp32."""
    assert found.shape == exact.shape
    walk = 2**8 * torch.finfo(torch.float32).eps * exact.square().mean().sqrt()
    slack = walk + torch.finfo(found.dtype).eps / 2 * exact.abs()
    assert ((wide(found) - exact).abs() <= slack).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("batch", "terms"), [((), LONG), ((3,), LONG + 1), ((), 50001)])
def test_every_form_of_a_product(backend, dtype, batch, terms):
    left, right = backend.random(*batch, terms, 5, dtype=dtype).mT, backend.random(*batch, terms, 7, dtype=dtype)
    addend, exact = backend.random(*batch, 5, 7, dtype=dtype), exact_product(left, right)
    plain, adding = (torch.bmm, torch.baddbmm) if batch else (torch.mm, torch.addmm)
    in_place, row = getattr(torch.Tensor, f"{adding.__name__}_"), addend[(0,) * (len(batch) + 1)]
    resized, strided, total = left.new_empty(0), addend.mT.contiguous().mT, addend.clone()

    assert_rounded_once(plain(left, right), exact)
    assert_rounded_once(left @ right, exact)
    assert_rounded_once(torch.einsum("...ik,...kj->...ij", left, right), exact)
    assert_rounded_once(adding(row, left, right, beta=3, alpha=0.5), 3 * wide(row) + exact / 2)
    assert_rounded_once(adding(addend * torch.nan, left, right, beta=0), exact)
    assert plain(left, right, out=resized) is resized
    assert_rounded_once(resized, exact)
    assert adding(addend, left, right, out=strided) is strided
    assert_rounded_once(strided, wide(addend) + exact)
    assert in_place(total, left, right, beta=-2) is total
    assert_rounded_once(total, exact - 2 * wide(addend))
    assert 0 < max(backend.terms) < LONG


def test_pieces_that_cancel_lose_nothing(backend):
    """Each half's sum is about 20,000, where bf16 has steps of 128."""
    right = backend.random(40000, 4, dtype=torch.bfloat16) + 1
    left = right.new_ones(4, 40000)
    left[:, 20000:] = -1
    assert (wide(left @ right) - exact_product(left, right)).abs().max() <= 1


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_large_result_is_made_in_blocks(backend, monkeypatch, batch):
    monkeypatch.setattr(split_k, "_MOST_SIDE", 4)
    monkeypatch.setattr(split_k, "_MOST_ELEMENTS", 1 << 17)
    left, right, addend = backend.random(*batch, 9, LONG), backend.random(*batch, LONG, 6), backend.random(*batch, 9, 6)
    found = (torch.baddbmm if batch else torch.addmm)(addend, left, right)
    assert_rounded_once(found, wide(addend) + exact_product(left, right))


@pytest.mark.parametrize(
    ("left", "right"), [((8192, 151936), (151936, 4096)), ((64, 300, LONG), (64, LONG, 128)), ((8, LONG), (LONG, 8))]
)
def test_no_temporary_is_large(left, right):
    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.addmm_, torch.Tensor.baddbmm_):
                sizes.extend(each.nbytes for each in args)
                return None
            return function(*args, **kwargs or {})

    sizes, factors = [], [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (left, right)]
    with Sizes():
        split_k.SPLITS[aten.mm.default if len(left) == 2 else aten.bmm.default](*factors)
    assert 0 < max(sizes) <= 16 << 20


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [((16, 2048), 3, 5), ((2, 3), LONG, 5), ((2, 3), 5, LONG)])
def test_a_linear_layer_both_ways(backend, tokens, inputs, outputs, has_bias):
    x, weight, bias = backend.random(*tokens, inputs), backend.random(outputs, inputs), backend.random(outputs)
    leaves = [each.requires_grad_() for each in (x, weight, bias)][: 2 + has_bias]
    output, grad = functional.linear(*leaves), backend.random(*tokens, outputs)
    output.backward(grad)
    rows = grad.flatten(0, -2)
    assert_rounded_once(output, exact_product(x, weight.t()) + wide(bias) * has_bias)
    assert_rounded_once(x.grad, exact_product(grad, weight))
    assert_rounded_once(weight.grad, exact_product(rows.t(), x.flatten(0, -2)))
    if has_bias:
        assert_rounded_once(bias.grad, wide(rows).sum(0))
    assert 0 < max(backend.terms) < LONG


def test_a_frozen_head_under_autocast(backend):
    x, weight = backend.random(2, 3, 8).requires_grad_(), backend.random(LONG, 8)
    grad = backend.random(2, 3, LONG, dtype=torch.bfloat16)
    with torch.autocast(x.device.type, torch.bfloat16):
        functional.linear(x, weight).backward(grad)
    assert_rounded_once(x.grad.bfloat16(), exact_product(grad, weight.bfloat16()))
    assert max(backend.terms) < LONG


def test_the_loss_over_a_large_vocab(backend):
    hidden, weight = backend.random(20, 8).requires_grad_(), backend.random(40000, 8).requires_grad_()
    target = torch.arange(20) * 1999
    linear_cross_entropy(hidden, weight, target.to(hidden.device)).backward()
    slopes = (exact_product(hidden, weight.t()).softmax(1) - functional.one_hot(target, 40000)) / 20
    assert_rounded_once(hidden.grad, exact_product(slopes, weight))
    assert max(backend.terms) < LONG


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)  # CUDA has no product of integers
def test_other_calls_reach_torch_as_they_are(backend):
    left, right = backend.random(2, LONG), backend.random(LONG, 3)
    left[:, 1:] @ right[1:]
    left.int() @ right.int()
    left[:0] @ right
    assert backend.terms == [LONG - 1, LONG, LONG]


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)  # MPS answers some of these by aborting
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda left, right: left @ right[1:], "cannot be multiplied"),
        (lambda left, right: left @ right.bfloat16(), "same dtype"),
        (lambda left, right: torch.mm(left[None], right[None]), "must be a matrix"),
        (lambda left, right: torch.mm(left[0, 0], right), "must be a matrix"),
        (lambda left, right: torch.zeros(3).addmm_(left, right), "Bad in-place call"),
        (lambda left, right: torch.addmm(torch.zeros(4), left, right), "must match the existing size"),
    ],
)
def test_mistakes_keep_torchs_errors(backend, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake(backend.random(2, LONG), backend.random(LONG, 3))


def test_a_mac_gets_the_kernels_once_and_in_silence():
    """In a process of its own, since torch warns of the first override only."""
    script = """if True:
        import torch, tinsmith
        from tinsmith import split_k

        def python_kernels(key):
            dumps = (torch._C._dispatch_dump(op.name()).splitlines() for op in split_k.SPLITS)
            return [sum(line.startswith(key) and "split_k.py" in line for line in dump) for dump in dumps]

        if not torch.backends.mps.is_built():
            torchs = torch.library.Library("aten", "IMPL")
            for op in split_k.SPLITS:
                torchs.impl(op, print, "MPS")
            torch.library._impls.clear()  # which knows only the kernels that are written in Python
        assert not any(python_kernels("MPS"))
        tinsmith.device("cpu"), tinsmith.device("cpu")
        assert set(python_kernels("MPS")) == {1} and not any(python_kernels("CPU")) and not any(python_kernels("CUDA"))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
