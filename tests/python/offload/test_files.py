"""The folder, its lock, a full disk, and what the user is told."""

import contextlib
import gc
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tinsmith.errors import UsageError
from tinsmith.optim import SGD, AdamW, step_in_backward

from support.adam import random
from support.offload import Twins


def weights(count=100_000):
    return [torch.nn.Parameter(torch.ones(count))]


@contextlib.contextmanager
def files_end_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_the_constructor_takes_all_the_space_and_the_user_learns_what_a_step_writes(tmp_path, caplog):
    twins = Twins(tmp_path / "new" / "folder", [(1000, 1024), (300,)])
    offload = twins.offloaded.offload
    size, promised = offload.path.stat().st_size, offload.bytes_per_step
    assert 1_024_000 * (2 + 12 / 256) < promised < size < 2_200_000
    twins.step(2)
    assert offload.path.stat().st_size == size
    assert offload._file.report()[:2] == (2 * promised, 2 * promised)
    assert offload.bytes_per_step == promised
    assert caplog.text.count(f"{offload.path}. Each step reads and writes {promised / 1e6:.2f} MB") == 1
    assert twins.plain.offload is None


@pytest.mark.parametrize("momenta", [(0,), (0, 0.9)], ids=str)
def test_a_file_is_announced_if_any_of_its_optimizers_writes(momenta, tmp_path, caplog):
    for optimizer in [
        SGD([torch.ones(8192, requires_grad=True)], lr=0.1, momentum=each, offload_dir=tmp_path) for each in momenta
    ]:
        optimizer.param_groups[0]["params"][0].sum().backward()
        optimizer.step()
    assert caplog.text.count("Each step reads and writes") == any(momenta)


def test_a_full_disk_is_found_by_the_constructor_which_leaves_nothing(tmp_path):
    vast = torch.nn.Parameter(torch.empty(2**50, device="meta"))
    with pytest.raises(UsageError, match=r"too full: [\d.]+ GiB are needed.*lower `state_bits`") as refusal:
        AdamW([{"params": weights()}, {"params": [vast]}], offload_dir=tmp_path)
    assert refusal.traceback
    assert not list(tmp_path.iterdir())


def test_a_group_that_does_not_fit_is_not_added(tmp_path):
    twins = Twins(tmp_path).step()
    with files_end_at(2**20), pytest.raises(UsageError, match="cannot reserve"):
        twins.offloaded.add_param_group({"params": weights(2**20)})
    twins.step().assert_equal()


def test_a_failed_write_stops_the_run_and_its_checkpoints(tmp_path):
    twins = Twins(tmp_path).step()
    with files_end_at(8192), pytest.raises(OSError, match=r"cannot write .*resume from a checkpoint"):
        twins.step()
    for action in (twins.offloaded.step, twins.offloaded.state_dict):
        with pytest.raises(OSError, match="cannot write"):
            action()


def test_two_runs_cannot_share_a_folder(tmp_path, monkeypatch):
    twins = Twins(tmp_path).step()
    with monkeypatch.context() as other_process:
        other_process.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UsageError, match=r"in use by another run.*`offload_dir` of its own"):
            AdamW(weights(), offload_dir=str(tmp_path))
    twins.step().assert_equal()


@pytest.mark.parametrize("stepping", ["hooks", "step_in_backward"])
def test_an_optimizer_for_each_tensor_shares_one_file(tmp_path, caplog, stepping):
    def train(folder):
        tensors = [torch.nn.Parameter(random(128, 128, seed=seed, scale=0.1).bfloat16()) for seed in range(5)]
        optimizers = {each: AdamW([each], lr=1e-2, offload_dir=folder) for each in tensors}

        def step(tensor):
            optimizers[tensor].step()
            optimizers[tensor].zero_grad()

        for tensor, optimizer in optimizers.items():
            tensor.register_post_accumulate_grad_hook(step) if stepping == "hooks" else step_in_backward(optimizer)
        for _ in range(3):
            torch.linalg.multi_dot(tensors).square().sum().backward()
        return tensors, list(optimizers.values())

    (found, optimizers), (expected, _) = train(tmp_path), train(None)
    assert all(map(torch.equal, found, expected))
    assert caplog.text.count("Each step reads and writes") == 1
    for optimizer in optimizers:
        assert list(tmp_path.iterdir()) == [optimizer.offload.path]
        assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [3]
        optimizer.offload.close()
    assert not list(tmp_path.iterdir())


def test_an_optimizer_for_each_round_takes_the_space_of_an_earlier_one(tmp_path):
    sizes = []
    for _ in range(5):
        twins = Twins(tmp_path).step()  # while the last round's is still there
        twins.assert_equal()
        gc.collect()
        sizes.append(twins.offloaded.offload.path.stat().st_size)
    assert len(set(sizes[1:])) == 1


def test_ranks_share_a_folder(tmp_path, monkeypatch):
    optimizers = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        optimizers.append(AdamW(weights(), offload_dir=tmp_path))
    assert {each.offload.path for each in optimizers} == set(tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 2


def test_the_folder_is_free_once_its_optimizer_is_closed_or_unreachable(tmp_path):
    twins = Twins(tmp_path).step()
    twins.offloaded.offload.close()
    with pytest.raises(UsageError, match="closed"):
        twins.offloaded.step()
    cycle = [AdamW(weights(), offload_dir=tmp_path)]
    cycle.append(cycle)
    del cycle
    AdamW(weights(), offload_dir=tmp_path)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_dead_runs_file_is_replaced_and_the_users_are_kept(tmp_path):
    dead = Twins(tmp_path / "other").step()
    shutil.copytree(tmp_path / "other", tmp_path / "state")  # what a kill leaves: the bytes, and no lock
    (tmp_path / "state" / "notes.txt").write_text("mine")
    twins = Twins(tmp_path / "state").step()
    twins.assert_equal()
    twins.offloaded.offload.close()
    assert [path.name for path in (tmp_path / "state").iterdir()] == ["notes.txt"]
    dead.assert_equal()


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal has started, which a fork does not survive")
def test_a_data_loaders_worker_leaves_the_file_alone(tmp_path):
    twins = Twins(tmp_path).step()

    def close(_):
        twins.offloaded.offload.close()

    loader = torch.utils.data.DataLoader([1], num_workers=1, worker_init_fn=close, multiprocessing_context="fork")
    assert list(loader) == [1]
    twins.step().assert_equal()


@pytest.mark.parametrize("folder", [True, 3, "", b"bytes", Path(__file__)])
def test_what_is_no_folder_is_refused(folder):
    with pytest.raises(UsageError, match="offload_dir"):
        AdamW(weights(), offload_dir=folder)


def test_a_group_cannot_have_a_folder_of_its_own(tmp_path):
    with pytest.raises(UsageError, match="`offload_dir` holds for all groups"):
        AdamW([{"params": weights(), "offload_dir": tmp_path}])
