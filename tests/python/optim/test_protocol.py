"""They are true torch optimizers, and refuse by name what they do not honour."""

import copy
import pickle
import weakref

import pytest
import torch

import tinsmith
from tinsmith.errors import KernelUnavailableError, UsageError
from tinsmith.native import library
from tinsmith.optim import Adam, AdamW, AdamW4bit, AdamW8bit
from tinsmith.optim.state import fresh_state

from support.adam import assert_same_state, every_width, exact, parameter, random, step
from support.runners import CPU, PORTABLE

SCHEDULERS = {
    "step": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6),
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
}


@pytest.mark.parametrize("make_lr", [float, torch.tensor])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers_are_followed(runner, schedule, make_lr):
    weights, reference = parameter(random(50), runner), parameter(random(50), CPU, torch.float64)
    optimizer, oracle = AdamW([weights], lr=make_lr(0.1)), torch.optim.AdamW([reference], lr=0.1)
    schedulers = [SCHEDULERS[schedule](each) for each in (optimizer, oracle)]
    for seed in range(6):
        step(runner, optimizer, random(50, seed=seed))
        reference.grad = exact(weights.grad)
        oracle.step()
        for scheduler in schedulers:
            scheduler.step()
    assert torch.allclose(exact(weights), exact(reference), atol=2e-6)


def test_groups_have_their_own_options_and_can_be_added(runner):
    early, late = parameter(torch.zeros(4096), runner), parameter(torch.zeros(4096), runner)
    optimizer = AdamW4bit([("early", early)], lr=0.1, weight_decay=0)
    step(runner, optimizer, torch.ones(4096))
    optimizer.add_param_group({"params": [("late", late)], "lr": 0.5, "state_bits": 16, "label": "mine"})
    step(runner, optimizer, None, torch.ones(4096))
    assert (early.mean().item(), late.mean().item()) == pytest.approx((-0.1, -0.5))
    assert [optimizer.state[each]["bits"] for each in (early, late)] == [4, 16]


def test_each_parameter_counts_its_own_steps(runner):
    often, seldom, never = (parameter(torch.zeros(4096), runner) for _ in range(3))
    optimizer = AdamW([often, seldom, never], lr=0.1, weight_decay=0)
    for number in range(6):
        step(runner, optimizer, torch.ones(4096), torch.ones(4096) if number % 3 == 2 else None, None)
    assert [optimizer.state[each]["step"] for each in (often, seldom)] == [6, 2]
    assert seldom.mean().item() == pytest.approx(-0.2, rel=1e-3)
    assert never not in optimizer.state


def test_changing_a_groups_width_re_encodes_its_state(runner):
    weights = parameter(torch.zeros(4096), runner)
    optimizer = AdamW([weights], lr=0.1, weight_decay=0)
    step(runner, optimizer, torch.ones(4096))
    optimizer.param_groups[0]["state_bits"] = 32
    step(runner, optimizer, torch.ones(4096))
    assert optimizer.state[weights]["exp_avg"].mean().item() == pytest.approx(0.19, rel=1e-3)


def test_changes_between_steps_are_noticed(runner):
    one, other = (parameter(torch.zeros(4096), CPU) for _ in range(2))
    optimizer = AdamW([one, other], lr=0.125, weight_decay=0)
    step(CPU, optimizer, torch.ones(4096), torch.ones(4096))
    changes = [
        lambda: optimizer.state.pop(one),
        lambda: optimizer.state[other].clear(),
        lambda: optimizer.param_groups[0]["params"].reverse(),
        lambda: setattr(one, "data", one.data.to(runner.device)),
        lambda: setattr(other, "data", other.data.to(runner.device, torch.float16)),
    ]
    for change in changes:
        optimizer.zero_grad()
        change()
        one.grad, other.grad = torch.ones_like(one), torch.ones_like(other)
        optimizer.step()
    assert [optimizer.state[each]["step"] for each in (one, other)] == [5, 4]
    assert [each.mean().item() for each in (one, other)] == pytest.approx([-0.75, -0.75], rel=1e-2)


def test_a_step_keeps_no_gradient_or_state_alive():
    weights = parameter(torch.zeros(4096), CPU)
    optimizer = AdamW([weights])
    step(CPU, optimizer, torch.ones(4096))
    watched = [weakref.ref(weights.grad), weakref.ref(optimizer.state[weights]["codes"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in watched] == [None, None]


def test_closures_and_hooks():
    weights = parameter(torch.ones(4), CPU)
    optimizer, events = AdamW8bit([weights], 0.5, weight_decay=0), []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    Adam([torch.zeros(1)])  # torch wraps `step` once for each class that is made

    def closure():
        events.append("closure")
        loss = weights.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 4
    assert events == ["before", "closure", "after"]
    assert weights.tolist() == pytest.approx([0.5] * 4)


def test_a_graph_from_before_the_step_is_stale(runner):
    weights = parameter(random(4096), runner)
    loss = weights.square().sum()
    step(runner, AdamW([weights]), random(4096))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_alike(runner, duplicate):
    optimizer = AdamW4bit([parameter(random(5000), runner, torch.bfloat16)], seed=3, max_grad_norm=1.0)
    step(runner, optimizer, random(5000, seed=1))
    twin = duplicate(optimizer)
    for each in (optimizer, twin):
        step(runner, each, random(5000, seed=2))
    assert torch.equal(*(each.param_groups[0]["params"][0] for each in (optimizer, twin)))
    assert_same_state(optimizer.state_dict(), twin.state_dict())


def test_a_first_step_in_inference_mode_does_not_spoil_later_ones(runner):
    weights = parameter(torch.zeros(4096), runner)
    optimizer = AdamW([weights], lr=0.1, weight_decay=0)
    with torch.inference_mode():
        step(runner, optimizer, torch.ones(4096))
    step(runner, optimizer, torch.ones(4096))
    assert weights.mean().item() == pytest.approx(-0.2, rel=1e-3)


def test_a_step_inside_a_compiled_function():
    weights = parameter(torch.zeros(4096), CPU)
    weights.grad = torch.ones(4096)
    optimizer = AdamW([weights], lr=0.1, weight_decay=0)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    with CPU.running("adam"):
        compiled()
        compiled()
    assert weights.mean().item() == pytest.approx(-0.2, rel=1e-3)


@pytest.mark.parametrize("bits", [4, 16])
def test_compile_backend_compiles_the_portable_path_once(bits):
    graphs = []
    name = f"counting_{bits}"
    torch._dynamo.register_backend(lambda graph, _: graphs.append(graph) or graph.forward, name=name)
    compiled, eager = (parameter(random(5000), CPU, torch.bfloat16) for _ in range(2))
    optimizers = [AdamW([compiled], state_bits=bits, compile_backend=name), AdamW([eager], state_bits=bits)]
    for seed in (1, 2, 3):
        for optimizer, backend in zip(optimizers, ("auto", "torch"), strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 * seed
            optimizer.param_groups[0]["params"][0].grad = random(5000, seed=seed).bfloat16()
            with PORTABLE.running("adam"), tinsmith.use_backend(backend):
                optimizer.step()
    assert len(graphs) == 1
    assert torch.equal(compiled, eager)
    with tinsmith.use_backend("native"), pytest.raises(KernelUnavailableError, match="compile_backend"):
        optimizers[0].step()


def test_inductor_agrees_with_the_eager_portable_path():
    results = []
    for backend in ("inductor", None):
        weights = parameter(random(5000), CPU, torch.bfloat16)
        step(PORTABLE, AdamW([weights], lr=0.1, compile_backend=backend), random(5000, seed=1))
        results.append(exact(weights))
    assert (results[0] == results[1]).double().mean() > 0.995
    assert torch.allclose(*results, rtol=2**-7, atol=1e-6)


@every_width
def test_the_ops_pass_opcheck(bits):
    state = [each for each in fresh_state([5000], bits, CPU.device).values() if isinstance(each, torch.Tensor)][:2]
    lists = [[random(5000)], [random(5000, seed=1)], state[:1], state[1:], torch.zeros(1, dtype=torch.int32), [1], [0]]
    scalars = [bits, 0.1, 0.9, 0.999, 1e-8, 0.0, True, 1.0, 0, False]
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(library.ops().adam.default, (*lists, *scalars), test_utils=checks)
    results |= torch.library.opcheck(library.ops().square_sum.default, ([random(9)], 1.0, torch.zeros(1), False))
    assert set(results.values()) == {"SUCCESS"}


def test_hints_and_peers_keywords_are_accepted():
    optimizer = AdamW8bit([torch.zeros(1)], fused=True, foreach=False, bf16_stochastic_round=True, amsgrad=False)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.defaults["state_bits"] == 8


@pytest.mark.parametrize(
    "option",
    [
        {"amsgrad": True},
        {"capturable": True},
        {"differentiable": True},
        {"bf16_stochastic_round": False},
        {"percentile_clipping": 5},
        {"correct_bias": False},
        {"state_bits": 2},
        {"state_bits": 8.0},
        {"lr": -1},
        {"lr": float("nan")},
        {"lr": "1e-3"},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1e-8},
        {"weight_decay": -0.1},
        {"max_grad_norm": 0},
        {"seed": 1.5},
        {"compile_backend": "no such thing"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    (name,) = option
    with pytest.raises(UsageError, match=name) as refusal:
        AdamW([torch.zeros(1)], **option)
    assert refusal.value.setting == name
    optimizer = AdamW([torch.zeros(1)])
    with pytest.raises(UsageError, match=name):
        optimizer.add_param_group({"params": [torch.zeros(1)], **option})
    assert len(optimizer.param_groups) == 1


def test_a_peers_option_in_a_group_is_refused_whenever_it_appears():
    with pytest.raises(UsageError, match="optim_bits"):
        AdamW([{"params": [torch.zeros(1)], "optim_bits": 32}])
    optimizer = AdamW([with_gradient(torch.zeros(1))])
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(UsageError, match="amsgrad"):
        optimizer.step()


def test_a_lazy_modules_parameters_are_taken():
    layer = torch.nn.LazyLinear(4)
    optimizer = AdamW(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].shape == (4, 3)


def test_unknown_and_contradictory_keywords_are_refused():
    with pytest.raises(TypeError, match=r"AdamW4bit has no option 'momentum'.* one of lr, betas"):
        AdamW4bit([torch.zeros(1)], momentum=0.9)
    with pytest.raises(UsageError, match="state_bits=8"):
        AdamW4bit([torch.zeros(1)], state_bits=8)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_listed_twice_is_refused():
    weights = torch.nn.Parameter(torch.zeros(3))
    for twin in (weights, torch.nn.Parameter(weights.data)):
        with pytest.raises(UsageError, match="listed twice"):
            AdamW([weights, twin])


def with_gradient(tensor, gradient=None):
    tensor.grad = torch.ones_like(tensor) if gradient is None else gradient
    return tensor


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: with_gradient(torch.zeros(3), torch.ones(3).to_sparse()), "dense gradients"),
        (lambda: with_gradient(torch.zeros(3, dtype=torch.float64)), "float64"),
        (lambda: with_gradient(torch.zeros(3, dtype=torch.complex64)), "complex64"),
        (lambda: with_gradient(torch.zeros(3).expand(2, 3)), "share memory"),
    ],
)
def test_a_parameter_that_is_refused_leaves_the_others_unchanged(make, reason):
    good = with_gradient(torch.zeros(3))
    optimizer = AdamW([{"params": [good]}, {"params": [make()]}])
    with pytest.raises(UsageError, match=reason):
        optimizer.step()
    assert not good.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_in_a_cuda_graph_is_refused():
    optimizer = AdamW([with_gradient(torch.zeros(3, device="cuda"))])
    optimizer.step()
    with pytest.raises(UsageError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_step_joins_torchs_current_stream():
    weights = with_gradient(torch.zeros(1 << 20, device="cuda"))
    optimizer = AdamW([weights], lr=0.5, weight_decay=0, betas=(0, 0))
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        weights.grad.neg_()
        optimizer.step()
        assert weights.abs().max().item() < 1e-5
