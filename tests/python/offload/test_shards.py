"""FSDP2's parameters with their state on disk, in a group of one process, which is all that one card allows."""

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tinsmith.optim import AdamW

from support.adam import random

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def mesh():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    distributed.destroy_process_group()


def build(mesh, **options):
    model = torch.nn.Linear(101, 101)
    model.load_state_dict({"weight": random(101, 101), "bias": random(101)})
    fully_shard(model, mesh=mesh)
    return model, AdamW(model.parameters(), lr=1e-2, **options)


def train(model, optimizer, seeds):
    for seed in seeds:
        model(random(3, 101, seed=seed).to(DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.full_tensor()


def test_shards_on_disk_step_and_resume_as_in_memory(mesh, tmp_path):
    expected = train(*build(mesh), range(4))
    model, optimizer = build(mesh, offload_dir=tmp_path / "state")
    train(model, optimizer, range(2))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "saved")
    assert optimizer.torch_state_dict()["state"][0]["exp_avg"].shape == (101, 101)
    optimizer.offload.close()

    optimizer = AdamW(model.parameters(), lr=1e-2, offload_dir=tmp_path / "state")
    size = optimizer.offload.path.stat().st_size
    saved = get_optimizer_state_dict(model, optimizer)
    dcp.load(saved, checkpoint_id=tmp_path / "saved")
    set_optimizer_state_dict(model, optimizer, saved)
    assert torch.equal(train(model, optimizer, range(2, 4)), expected)
    assert optimizer.offload.path.stat().st_size == size
    assert optimizer.offload.bytes_per_step > 2 * 101 * 101
