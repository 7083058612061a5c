"""The folder, its lock, a full disk, and what the user is told."""

import contextlib
import gc
import resource
import shutil
from pathlib import Path

import pytest
import torch

from tinsmith.errors import UsageError
from tinsmith.optim import AdamW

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
    assert offload._report()[:2] == (2 * promised, 2 * promised)
    assert offload.bytes_per_step == promised
    assert caplog.text.count(f"{offload.path}. Each step reads and writes {promised / 1e6:.2f} MB") == 1
    assert twins.plain.offload is None


def test_a_full_disk_is_found_by_the_constructor_which_leaves_nothing(tmp_path):
    vast = torch.nn.Parameter(torch.empty(2**50, device="meta"))
    with pytest.raises(UsageError, match=r"too full: [\d.]+ GiB are needed.*lower state_bits") as refusal:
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


def test_two_optimizers_cannot_share_a_folder(tmp_path):
    twins = Twins(tmp_path).step()
    with pytest.raises(UsageError, match=r"in use by another run.*offload_dir of its own"):
        AdamW(weights(), offload_dir=str(tmp_path))
    twins.step().assert_equal()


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
    with pytest.raises(UsageError, match="offload_dir holds for all groups"):
        AdamW([{"params": weights(), "offload_dir": tmp_path}])
