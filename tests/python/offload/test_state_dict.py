"""Offloaded state is saved, loaded, copied and wrapped like any other, and stays out of memory meanwhile."""

import copy
import gc
import io
import pickle
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate.optimizer import move_to_device

from tinsmith.errors import UsageError
from tinsmith.optim import AdamW

from support.adam import assert_same_state, every_width
from support.offload import Twins

MIB = 2**20


def saved_and_read(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_width
def test_checkpoints_pass_between_disk_and_memory(runner, bits, tmp_path):
    twins = Twins(tmp_path, device=runner.device, state_bits=bits).step()
    from_disk, from_memory = saved_and_read(twins.offloaded), saved_and_read(twins.plain)
    assert {type(value) for state in from_disk["state"].values() for value in state.values()} == {int, torch.Tensor}
    twins.step()
    twins.offloaded.load_state_dict(from_memory)
    twins.plain.load_state_dict(from_disk)
    twins.step().assert_equal()


def test_loading_torchs_state_and_handing_it_back(tmp_path):
    theirs = Twins(tmp_path / "theirs", dtype=torch.float32, state_bits=32).step().offloaded.torch_state_dict()
    twins = Twins(tmp_path / "ours", state_bits=4)
    size = twins.offloaded.offload.path.stat().st_size
    twins.offloaded.load_state_dict(theirs)
    twins.plain.load_state_dict(theirs)
    twins.step().assert_equal()
    assert twins.offloaded.offload.path.stat().st_size == size


def test_a_refused_checkpoint_changes_nothing(tmp_path):
    twins = Twins(tmp_path).step()
    damaged = saved_and_read(twins.offloaded)
    del damaged["state"][4]["exp_avg"]
    twins.step()
    with pytest.raises(UsageError, match="parameter 4"):
        twins.offloaded.load_state_dict(damaged)
    twins.step().assert_equal()


def test_a_state_dict_follows_the_steps_and_outlives_the_optimizer(tmp_path):
    twins = Twins(tmp_path).step()
    early, expected = twins.offloaded.state_dict(), twins.plain.state_dict()
    assert_same_state(early, expected)  # which brings the old bytes into the page cache
    twins.step()
    del twins
    gc.collect()
    assert not list(tmp_path.iterdir())
    Twins(tmp_path).step(3)
    assert_same_state(early, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_an_optimizer_in_memory(duplicate, tmp_path):
    twins = Twins(tmp_path).step()
    twins.plain = duplicate(twins.offloaded)
    twins.plain_weights = twins.plain.param_groups[0]["params"]
    assert twins.plain.offload is None
    twins.step().assert_equal()


def test_moving_the_state_to_a_device_as_accelerate_does_leaves_it_on_disk(tmp_path):
    twins = Twins(tmp_path).step()
    codes, size = twins.offloaded.state[twins.weights[0]]["codes"], twins.offloaded.offload.path.stat().st_size
    moved = move_to_device(twins.offloaded.state_dict(), torch.device("meta"))
    assert moved["state"][0]["codes"] is codes
    assert codes.detach().to("meta").is_meta
    assert codes.to(torch.int32).dtype == torch.int32
    assert codes.to("cpu", copy=True).data_ptr() != codes.data_ptr()

    twins.offloaded.load_state_dict(move_to_device(twins.offloaded.state_dict(), torch.device("cpu")))
    assert twins.offloaded.state[twins.weights[0]]["codes"] is codes
    assert twins.offloaded.offload.path.stat().st_size == size
    twins.step().assert_equal()


def resident():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class PatientFile:
    """Reads all that is written to it, and after each tensor waits for the process to be small again."""

    def __init__(self, limit):
        self.limit, self.written = limit, 0

    def write(self, data):
        self.written += len(bytes(data))
        assert any(resident() < self.limit or threading.Event().wait(0.02) for _ in range(500))

    def flush(self):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_neither_steps_nor_saving_make_the_state_resident(tmp_path):
    gradient = torch.ones(MIB, dtype=torch.bfloat16)
    weights = [torch.nn.Parameter(gradient.clone()) for _ in range(24)]
    for each in weights:
        each.grad = gradient
    Twins(tmp_path / "warm").step()
    limit = resident() + 64 * MIB
    optimizer = AdamW(weights, state_bits=32, offload_dir=tmp_path)
    optimizer.step()
    assert optimizer.offload.bytes_per_step == 192 * MIB
    assert resident() < limit
    torch.save(optimizer.state_dict(), file := PatientFile(limit))
    assert file.written > 192 * MIB
