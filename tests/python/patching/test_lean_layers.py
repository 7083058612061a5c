"""The lean LoRA and LoKr layers and the chunked MLP, against peft's own layers on dequantized weights."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.models.loading import checkpoint_activations
from tinsmith.nn import chunked_mlp

from support.adapters import adapted, dequantized_twin, lokr, lora
from support.families import assert_same, eager_model, loss_and_gradients, padded_batch, patched_copy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")
CONFIGS = {
    "lora": lora(),
    "rslora on some layers": lora(use_rslora=True, target_modules=["up_proj", "q_proj"]),
    "lokr": lokr(),
    "lokr with whole matrices": lokr(r=64),
    "lokr with both matrices split": lokr(r=1, decompose_both=True, decompose_factor=-1),
}


class Ops(TorchDispatchMode):
    """Records the name and the result's shape of each op."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.append((func.overloadpacket.__name__, result.shape, result.dtype, args))
        return result


@pytest.fixture
def small_chunks(monkeypatch):
    """8 tokens in fp32, so that a batch of 28 ends in a short chunk."""
    monkeypatch.setattr(chunked_mlp, "_CHUNK_BYTES", 8 * 128 * 4)


def pair(config, family="llama", scheme="nf4"):
    """Ours, patched and maybe quantized, and the eager model with the same weights and adapter."""
    ours = eager_model(family)
    theirs = dequantized_twin(ours, scheme)
    return adapted(patched_copy(tinsmith.quantize(ours, scheme) if scheme else ours), config), adapted(theirs, config)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["kept", "in chunks"])
@pytest.mark.parametrize("scheme", [None, "nf4"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_and_every_gradient(name, scheme, checkpointed, small_chunks, real_device):
    ours, theirs = pair(CONFIGS[name], scheme=scheme)
    if checkpointed:
        checkpoint_activations(ours)
    found = loss_and_gradients(ours.to(real_device), padded_batch(), real_device)
    assert_same(found, loss_and_gradients(theirs, padded_batch()))


@pytest.mark.parametrize(("family", "reentrant"), [("phi3", False), ("gemma2", True), ("gpt2", False)])
def test_other_families_and_the_older_checkpoint(family, reentrant, small_chunks):
    ours, theirs = pair(lora(), family, "int8")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(loss_and_gradients(ours, padded_batch()), loss_and_gradients(theirs, padded_batch()))


@pytest.mark.parametrize(
    "config", [lora(use_dora=True), lora(modules_to_save=["o_proj"]), lora(lora_dropout=0.2), lokr(rank_dropout=0.3)]
)
def test_what_is_left_to_peft(config, small_chunks):
    results = []
    for model in pair(config):
        checkpoint_activations(model)
        torch.manual_seed(0)
        results.append(loss_and_gradients(model, padded_batch()))
    assert_same(*results)


def test_chunks_bound_the_wide_activations_and_no_matmul_is_recomputed_needlessly(small_chunks):
    model, _ = pair(lora(), scheme=None)
    checkpoint_activations(model)
    with Ops() as ops:
        loss_and_gradients(model, padded_batch())
    assert max(shape[:-1].numel() for name, shape, *_ in ops.seen if "mm" in name and shape[-1] == 128) == 16

    def tokens_through(layer):
        storage = layer.base_layer.weight.untyped_storage().data_ptr()
        sums = (each for each in ops.seen if each[0] in ("addmm", "addmm_"))
        return sum(shape[0] for _, shape, _, args in sums if args[2].data_ptr() == storage)

    mlp = model.get_base_model().model.layers[1].mlp
    assert (tokens_through(mlp.gate_proj), tokens_through(mlp.down_proj)) == (3 * 28, 2 * 28)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(72, 200), nn.Tanh(), nn.Linear(200, 40, bias=False))


@pytest.mark.parametrize("rank_dropout", [0.0, 0.1])
@pytest.mark.parametrize("quantize_first", [False, True])
def test_lokr_on_any_quantized_module_never_builds_the_kronecker_product(quantize_first, rank_dropout):
    config = peft.LoKrConfig(r=2, target_modules=["0", "2"], rank_dropout=rank_dropout)
    steps = [functools.partial(tinsmith.quantize, scheme="int8"), functools.partial(adapted, config=config)]
    model = functools.reduce(lambda each, step: step(each), steps if quantize_first else steps[::-1], block())
    model, x, saved = pickle.loads(pickle.dumps(copy.deepcopy(model))), torch.randn(3, 72, requires_grad=True), []
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch, "kron")
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            model(x).sum().backward()
    assert max(each.numel() for each in saved if each.is_floating_point()) < 200 * 40 / 4
    expected = adapted(dequantized_twin(block(), "int8"), config).eval()(x)
    torch.testing.assert_close(model.eval()(x), expected)


def test_lokr_with_whole_matrices_on_a_single_token():
    """As in a diffusion model's layers for the time step, at a batch of one."""
    config = peft.LoKrConfig(r=64, target_modules=["0", "2"])
    ours, theirs = (adapted(block(), config) for _ in range(2))
    tinsmith.patch(ours)
    x = torch.randn(1, 72, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in (ours, theirs)))


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_make_no_fp32_activations(autocast):
    config = peft.LoraConfig(r=4, target_modules=["0", "2"])
    model, exact = (adapted(block().bfloat16(), config) for _ in range(2))
    tinsmith.patch(model)
    x = torch.randn(50, 72).bfloat16()
    with Ops() as ops, torch.autocast("cpu", enabled=autocast):
        model(x).sum().backward()
    assert not [name for name, shape, dtype, _ in ops.seen if dtype == torch.float32 and 50 in shape]
    exact.double()(x.double()).sum().backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        if ours.requires_grad:  # a handful of roundings to 8 bits
            assert ours.grad.dtype == torch.float32
            assert (ours.grad - theirs.grad).abs().max() <= 8 * 2**-8 * theirs.grad.abs().max()


def test_a_step_between_the_two_passes_is_noticed():
    model = adapted(tinsmith.quantize(block(), "nf4"), peft.LoraConfig(target_modules=["0"]))
    total = model(torch.ones(1, 72)).sum()
    with torch.no_grad():
        model.base_model.model[0].lora_B["default"].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_second_derivative_is_refused_and_not_dropped():
    model = adapted(tinsmith.quantize(block()[:1], "nf4"), peft.LoraConfig(target_modules=["0"]))
    x = torch.ones(1, 72, requires_grad=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("name", ["lora", "lokr", "lokr with whole matrices"])
def test_training_passes_the_mps_audit(name, small_chunks):
    model = eager_model().to(torch.bfloat16)
    model = adapted(patched_copy(tinsmith.quantize(model, "nf4")), CONFIGS[name])
    checkpoint_activations(model)
    with tinsmith.use_backend("torch"), mps_audit() as report:
        assert loss_and_gradients(model.to("mps"), padded_batch(), "mps")["loss"].isfinite()
    assert not report.findings, str(report)
