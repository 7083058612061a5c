"""The last whole checkpoint survives whatever happens to the next one."""

import errno
import fcntl
import hashlib
import json
import math
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tinsmith import durable
from tinsmith.audit import mps_audit
from tinsmith.models.files.tensor_files import DTYPE_NAMES
from tinsmith.runs.checkpoint import last_whole_checkpoint
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.resume import Run, claim_run_folder
from tinsmith.runs.settings import Settings
from tinsmith.training import parallel
from tinsmith.training.storage import saving
from tinsmith.training.storage.identity import fingerprint
from tinsmith.training.storage.saving import Position, Saver, restore

from support.runs import after_step, assert_refused, checkpoints, losses, metrics, saved_steps, spoil_rows, weights

pytestmark = pytest.mark.usefixtures("no_dry_run")
FORMAT_1 = Path(__file__).with_name("fixtures") / "run_format_1"


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("", [5]),
        ("--save-every 2", [4, 5]),
        ("--save-every 2 --keep-checkpoints 9", [2, 4, 5]),
        ("--save-minutes 1e-9 --keep-checkpoints 3", [3, 4, 5]),
    ],
)
def test_checkpoints_by_steps_and_by_time(finetune, options, steps):
    finetune(*options.split())
    assert saved_steps() == steps


def test_a_checkpoint_is_plain_safetensors_and_json_with_checksums(finetune):
    finetune("--steps", 1)
    (folder,) = checkpoints()
    listed = dict(reversed(line.split("  ")) for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert listed == {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in listed}
    assert {path.name for path in folder.iterdir()} == {"SHA256SUMS", *listed}
    assert list(listed) == ["checkpoint.json", "rank-0-0000.safetensors"]
    saved = load_file(folder / "rank-0-0000.safetensors")
    for name, weight in load_file("run/final/model.safetensors").items():
        assert torch.equal(saved[f"weight/{name}"], weight)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-0-0000.safetensors", flip_a_bit),
        ("rank-0-0000.safetensors", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text(path.read_text().replace('"step": 2', '"step": 3', 1))),
        ("checkpoint.json", lambda path: path.write_text("[]")),
        ("SHA256SUMS", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(finetune, name, damage):
    finetune("--steps", 2, "--save-every", 1)
    expected = losses()
    damage(checkpoints()[-1] / name)
    _, _, stderr = finetune("--resume")
    assert "step-00000002 is damaged" in stderr
    assert "resuming after step 1" in stderr
    assert (losses(), saved_steps()) == (expected, [1, 2])
    for folder in checkpoints():
        flip_a_bit(folder / "rank-0-0000.safetensors")
    assert_refused(finetune("--resume"), "every checkpoint")


def fill_the_disk(tensors, path, metadata):
    path.write_bytes(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_disk_that_fills_in_mid_save(finetune, monkeypatch):
    with (
        monkeypatch.context() as full,
        after_step(3, lambda: full.setattr(saving, "save_tensors", fill_the_disk)),
    ):
        result = finetune("--save-every", 2, "--keep-checkpoints", 1)
    assert_refused(result, "the model is saved in run/final, but its checkpoint is not: cannot write to run (No space")
    assert "warning: step 4 is not saved" in result[2]
    assert (len(metrics()), saved_steps()) == (5, [2])
    assert weights()
    left_by_a_kill = Path("run/checkpoints/step-00000003.partial")
    left_by_a_kill.mkdir()
    seen = []
    with after_step(3, lambda: seen.extend(checkpoints())):
        assert "resuming after step 2" in finetune("--resume")[2]
    assert [path.name for path in seen] == ["step-00000002"]


def test_a_run_goes_past_a_checkpoint_that_has_no_room_if_its_model_would_fit(finetune, model_folder, monkeypatch):
    disk = SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    size = (model_folder / "model.safetensors").stat().st_size
    options = ("--dtype", "fp32", "--save-every", 1, "--steps", 3, "--keep-checkpoints", 3)
    with after_step(2, lambda: setattr(disk, "free", size)), after_step(3, lambda: setattr(disk, "free", 10**9)):
        assert finetune(*options)[0] == 0
    assert saved_steps() == [1, 3]


def test_a_resumed_run_asks_for_room_beside_the_checkpoints_that_stay(finetune, monkeypatch):
    finetune("--steps", 1)
    size = sum(file.stat().st_size for file in checkpoints()[0].iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size + 1000))
    assert_refused(finetune("--resume", "--steps", 2), "lower --keep-checkpoints")
    assert len(metrics()) == 1


def test_room_for_the_checkpoints_is_checked_beforehand(finetune, model_folder, monkeypatch):
    size = (model_folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3 * size))
    assert_refused(finetune("--dtype", "fp32", "--save-every", 1), "lower --keep-checkpoints")
    assert "if the run outlasts --save-minutes" in finetune("--dtype", "fp32", "--steps", 1)[2]


def test_everything_is_synced_before_it_gets_its_name(finetune, monkeypatch):
    synced = set()
    monkeypatch.setattr(durable, "sync", synced.add)
    finetune("--steps", 1)
    for folder in (*checkpoints(), Path("run/final")):
        partial = durable.aside(folder)
        assert {partial, folder.parent, *(partial / file.name for file in folder.iterdir())} <= synced
    assert Path("run/metrics.jsonl") in synced


def test_on_a_mac_syncing_reaches_the_medium(monkeypatch):
    system = mock.Mock(F_FULLFSYNC=51)
    monkeypatch.setattr(durable, "fcntl", system)
    durable.sync(Path())
    system.fcntl.assert_called_once_with(mock.ANY, 51)


def test_two_runs_cannot_share_a_folder(finetune):
    answers = []
    with after_step(1, lambda: answers.extend([finetune("--resume"), finetune()])):
        assert finetune("--steps", 2)[0] == 0
    assert_refused(answers[0], "in use by a run that is still going")
    assert_refused(answers[1], "never overwrites")
    assert len(metrics()) == 2


def test_the_log_is_not_what_is_locked(finetune):
    """On an SMB share, a locked file can be used through no other descriptor."""

    def lock_the_log():
        with Path("run/metrics.jsonl").open("ab") as log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with after_step(1, lock_the_log):
        assert finetune("--steps", 1)[0] == 0


def test_a_run_that_fails_before_its_first_step_gives_all_of_its_folder_back():
    with claim_run_folder(Path("new/run"), "") as folder:
        (folder.path / "offloaded").mkdir()
        folder.samples.mkdir()
        (folder.samples / "step-000000.png").touch()
    assert not Path("new").exists()


def test_a_row_whose_loss_is_not_finite_is_named(finetune, monkeypatch):
    spoil_rows(monkeypatch, lambda rows: 0 in rows)
    status, _, stderr = finetune()
    (skipped,) = (record for record in metrics() if record["skipped"])
    assert status == 0
    assert skipped["skipped_rows"].endswith("chat.jsonl, line 1")
    assert ";" not in skipped["skipped_rows"]
    assert f"because its loss was not finite: {skipped['skipped_rows']}" in stderr


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(finetune, monkeypatch):
    with monkeypatch.context() as faults, after_step(2, lambda: spoil_rows(faults, lambda rows: True)):
        result = finetune("--steps", 14, "--save-every", 1, "--keep-checkpoints", 1)
    assert_refused(result, "Step 2 is saved")
    assert "holds the weights that failed" in result[2]
    assert (len(metrics()), saved_steps()) == (12, [2])
    assert finetune("--resume", "--steps", 3, "--lr", 1e-5, "--allow-changes")[0] == 0
    assert [record["skipped"] for record in metrics()] == [False] * 3


@pytest.mark.parametrize("run", ["full", "qlora"])
def test_run_format_1_still_resumes(command, run):
    """Each was killed after step 5, and `losses.json` is of the unbroken runs. Never write them anew."""
    shutil.copytree(FORMAT_1, Path(), dirs_exist_ok=True)
    status, _, stderr = command("--resume", "--out", run)
    assert status == 0
    assert "resuming after step 4" in stderr
    assert losses(run) == pytest.approx(json.loads(Path("losses.json").read_text())[run], rel=1e-3)


def test_a_newer_format_is_refused(command):
    shutil.copytree(FORMAT_1, Path(), dirs_exist_ok=True)
    (checkpoints("full")[-1] / "checkpoint.json").write_text(json.dumps({"format_version": 3}))
    assert_refused(command("--resume", "--out", "full"), "run format version 3")


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(DTYPE_NAMES)), st.lists(st.integers(0, 7), max_size=3))))
def test_safetensors_reads_what_is_written_in_pieces(kinds):
    tensors = {}
    for index, (dtype, shape) in enumerate(kinds):
        values = torch.arange(math.prod(shape)).view(shape).to(dtype)
        tensors[f"é/{index}"] = values.transpose(0, -1) if index % 2 else values
    small_chunks = mock.patch("tinsmith.models.files.tensor_files.CHUNK_BYTES", 24)
    with tempfile.TemporaryDirectory() as name, small_chunks, mock.patch.object(saving, "_FILE_BYTES", 200):
        files, _ = saving.write_tensors(Path(name), "part", tensors)
        read = {key: load_file(Path(name, file))[key] for key, file in files.items()}
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_saving_restoring_and_exchanging_are_valid_on_mps():
    run = Run(Settings("model", Path("data")), RunFolder(Path()))
    run.folder.metrics.touch()
    with mps_audit() as report:
        weight, restored = (torch.nn.Parameter(torch.randn(65, 65).bfloat16().to("mps")) for _ in range(2))
        optimizer = make_optimizer([weight], run.settings)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        Saver(run, {"weight": weight}, {}).save(optimizer, Position(1))
        restore(
            last_whole_checkpoint(run.folder.checkpoints),
            {"weight": restored},
            make_optimizer([restored], run.settings),
        )
        assert fingerprint({"weight": restored}) == fingerprint({"weight": weight})
        parallel._through_host(weight.grad, lambda values: values.mul_(2))
        assert weight.grad.cpu().unique().tolist() == [2]
    assert not report.findings, report
