"""What test_distributed.py runs in each of two processes. Each scenario asserts for itself."""

import copy
import functools
import gc
import itertools
import math
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import NonFiniteGradientWarning, UsageError
from tinsmith.optim import SGD, Adafactor, AdamW, Lion, step_in_backward
from tinsmith.optim.shards import Split
from tinsmith.optim.state import FACTOR_NAMES

RULES = {
    "adamw 8": AdamW,
    "adamw 4": functools.partial(AdamW, state_bits=4),
    "adamw 16": functools.partial(AdamW, state_bits=16),
    "lion 4": functools.partial(Lion, state_bits=4),
    "sgd 8": functools.partial(SGD, momentum=0.9),
    "sgd 0": SGD,
    "adafactor 0": Adafactor,
    "adafactor 4": functools.partial(Adafactor, momentum=0.9, state_bits=4),
}


def make_model(dtype=torch.float32):
    """Shards that end on a block's edge, within a block, and (the last layer's second) before they begin."""
    torch.manual_seed(0)
    widths = [64, 128, 67, 71, 4100, 1]
    layers = [torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return torch.nn.Sequential(*(each for layer in layers for each in (torch.nn.Tanh(), layer))).to(dtype)


def sharded(model, **options):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights_of(model):
    return torch.cat([whole(each.detach()).flatten() for each in model.parameters()])


def given_steps(model, optimizer, numbers, scale=1.0):
    """Steps with gradients that depend on nothing but their number, however the model is split."""
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        for each in model.parameters():
            gradient = (torch.randn(each.shape, generator=generator) * scale).to(each.dtype)
            if isinstance(each, DTensor):
                gradient = distribute_tensor(gradient, each.device_mesh, each.placements, src_data_rank=None)
            each.grad = gradient
        optimizer.step()
        optimizer.zero_grad()


def train(model, optimizer, rows, steps=5):
    """The losses of these rows of each batch of 8."""
    losses = []
    for number in range(steps):
        inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(number))[rows]
        inputs = inputs.to(next(model.parameters()).dtype)
        losses.append((model(inputs) - inputs[:, :1]).float().square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def own_rows():
    return slice(distributed.get_rank(), None, 2)


def save(model, optimizer, folder, **options):
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=folder,
        **options,
    )


def load(model, optimizer, folder, **options):
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder, **options)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])


def pair(rule, **options):
    """A sharded model and a whole one, each with its optimizer."""
    models = sharded(make_model(torch.bfloat16)), make_model(torch.bfloat16)
    return [(model, RULES[rule](model.parameters(), lr=0.01, **options)) for model in models]


def assert_same_weights(runs):
    assert torch.equal(*(weights_of(model) for model, _ in runs))


def ddp_replicas_stay_identical(_):
    model = DistributedDataParallel(make_model(torch.bfloat16), gradient_as_bucket_view=True)
    torch.manual_seed(distributed.get_rank())
    train(model, AdamW(model.parameters(), state_bits=4, max_grad_norm=0.1), own_rows())
    replicas = [None, None]
    distributed.all_gather_object(replicas, weights_of(model))
    assert torch.equal(*replicas)
    assert not torch.equal(replicas[0], weights_of(make_model(torch.bfloat16)))


def fsdp_follows_the_losses_of_one_process(_):
    models = sharded(make_model()), make_model()
    optimizers = [AdamW(each.parameters(), lr=3e-4, max_grad_norm=0.5) for each in models]
    halves = train(models[0], optimizers[0], own_rows())
    distributed.all_reduce(halves)
    assert torch.allclose(halves / 2, train(models[1], optimizers[1], slice(None)), rtol=1e-3)
    assert optimizers[0].last_grad_norm == pytest.approx(optimizers[1].last_grad_norm, rel=1e-3)


def equal_gradients_give_equal_bits(_):
    for rule, backend in [*((rule, "native") for rule in RULES), ("adamw 4", "torch")]:
        runs = pair(rule)
        with tinsmith.use_backend(backend):
            for run in runs:
                given_steps(*run, range(3))
        assert_same_weights(runs)
        split, plain = (optimizer.state_dict()["state"] for _, optimizer in runs)
        for key, state in plain.items():
            assert state.keys() == split[key].keys()
            for name, value in state.items():
                assert isinstance(split[key][name], DTensor) == (name not in ("step", "bits", "shape", *FACTOR_NAMES))
                assert torch.equal(torch.as_tensor(whole(split[key][name])), torch.as_tensor(value))


def a_fault_in_one_shard_skips_the_step_in_both(_):
    (model, optimizer), _ = pair("adamw 8", max_grad_norm=1.0)
    before = weights_of(model)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    if distributed.get_rank() == 1:
        model[1].weight.grad.to_local()[0, 0] = math.nan
    with pytest.warns(NonFiniteGradientWarning, match="skipped"):
        optimizer.step()
    assert torch.equal(weights_of(model), before)


def two_processes_resume_and_save_for_one(folder):
    for rule in ("adamw 8", "lion 4"):
        runs = pair(rule)
        given_steps(*runs[0], range(2))
        save(*runs[0], folder / rule)
        runs[1] = pair(rule)[0]
        load(*runs[1], folder / rule)
        for run in runs:
            given_steps(*run, range(2, 5))
        assert_same_weights(runs)


def two_processes_resume_from_one(folder):
    runs = pair("adamw 4")
    given_steps(*runs[1], range(2))
    if distributed.get_rank() == 0:
        save(*runs[1], folder / "one", no_dist=True)
    distributed.barrier()
    load(*runs[0], folder / "one")
    for run in runs:
        given_steps(*run, range(2, 5))
    assert_same_weights(runs)


def whole_state_is_gathered_and_broadcast(_):
    runs = pair("adamw 8")[0], pair("adamw 8")[0]
    given_steps(*runs[0], range(2))
    weights, state = get_state_dict(*runs[0], options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(runs[1][0], weights, options=options)
    set_optimizer_state_dict(*runs[1], state, options=options)
    for run in runs:
        given_steps(*run, range(2, 4))
    assert_same_weights(runs)


def a_run_goes_back_to_a_copy_of_its_state(folder):
    """To the process with an empty shard, the copy looks like the state itself."""
    for options in ({}, {"offload_dir": folder / "back"}):
        runs = pair("adamw 8")
        runs[0] = runs[0][0], AdamW(runs[0][0].parameters(), lr=0.01, **options)
        for model, optimizer in runs:
            given_steps(model, optimizer, [0])
            saved = copy.deepcopy(optimizer.state_dict())
            given_steps(model, optimizer, [1])
            optimizer.load_state_dict(saved)
            given_steps(model, optimizer, [2])
        assert_same_weights(runs)


def another_width_is_encoded_as_one_process_would(_):
    for old, new in (("adamw 4", "adamw 8"), ("adamw 8", "adamw 16"), ("adamw 16", "adamw 4")):
        sources, runs = pair(old), pair(new)
        for source, run in zip(sources, runs, strict=True):
            given_steps(*source, range(2))
            run[1].load_state_dict(source[1].state_dict())
        by_parameter = pair(new)[0]
        for group, saved in zip(by_parameter[1].param_groups, sources[1][1].param_groups, strict=True):
            group["seed"] = saved["seed"]  # an option, which no parameter's state brings
        for each, saved in zip(by_parameter[0].parameters(), sources[1][0].parameters(), strict=True):
            by_parameter[1]._load_parameter_state(each, copy.deepcopy(sources[1][1].state[saved]))
        for run in (*runs, by_parameter):
            given_steps(*run, [2])
        assert_same_weights(runs)
        assert_same_weights([by_parameter, runs[1]])


def state_on_disk_changes_nothing(folder):
    runs = pair("adamw 8")
    runs[0] = runs[0][0], AdamW(runs[0][0].parameters(), lr=0.01, offload_dir=folder / "state")
    for run in runs:
        given_steps(*run, range(2))
    save(*runs[0], folder / "from disk")
    load(*runs[0], folder / "from disk")
    for run in runs:
        given_steps(*run, range(2, 4))
    assert_same_weights(runs)


def mps_tensors_travel_through_the_cpu(_):
    rank = distributed.get_rank()
    with mps_audit() as report:
        held = torch.arange(6.0).chunk(2)[rank].to("mps")
        moved = Split(distributed.group.WORLD, rank, 2, "mps").moved(held, [0, 3, 6], [0, 5, 6])
        assert (moved.device.type, moved.tolist()) == ("mps", [[0, 1, 2, 3, 4], [5]][rank])
    assert not report.findings, report


def what_cannot_work_is_refused(_):
    for model in (DistributedDataParallel(make_model()), sharded(make_model())):
        with pytest.raises(UsageError, match=r"DDP|FSDP"):
            step_in_backward(AdamW(model.parameters()))
    by_columns = sharded(torch.nn.Linear(4, 4, bias=False), shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(UsageError, match="split by rows"):
        AdamW(by_columns.parameters())


SCENARIOS = [
    ddp_replicas_stay_identical,
    fsdp_follows_the_losses_of_one_process,
    equal_gradients_give_equal_bits,
    a_fault_in_one_shard_skips_the_step_in_both,
    two_processes_resume_and_save_for_one,
    two_processes_resume_from_one,
    whole_state_is_gathered_and_broadcast,
    a_run_goes_back_to_a_copy_of_its_state,
    another_width_is_encoded_as_one_process_would,
    state_on_disk_changes_nothing,
    mps_tensors_travel_through_the_cpu,
    what_cannot_work_is_refused,
]


def main(rank, folder):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "meeting"), 2)
    distributed.init_process_group("gloo", store=store, timeout=timedelta(seconds=300), world_size=2, rank=rank)
    for scenario in SCENARIOS:
        scenario(folder)
        (folder / f"{scenario.__name__}.{rank}").touch()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Forked, since the imports take several times as long as the scenarios. A failure in one process ends the other.
    start_method = "spawn" if sys.platform == "darwin" else "fork"  # Objective-C and Metal do not survive a fork
    gc.freeze()
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), nprocs=2, start_method=start_method)
