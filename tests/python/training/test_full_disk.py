"""A full disk never costs the weights that are in memory: the run says so, waits for room, and goes on."""

import resource
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tinsmith.training.storage import space

from support.runs import after_step, assert_refused, assert_same_run, assert_same_weights, metrics, saved_steps

pytestmark = pytest.mark.usefixtures("no_dry_run")
OPTIONS = ("--steps", 3, "--lr", 1e-3, "--eval-every", 0)


@pytest.fixture
def while_waiting(monkeypatch):
    return lambda act: monkeypatch.setattr(space, "time", SimpleNamespace(monotonic=time.monotonic, sleep=act))


@contextmanager
def limit_on_files():
    """Gives a function that makes the system itself refuse to let a file grow beyond so many bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size=usual[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("room", "options"),
    [(20, ""), (20_000, ""), (20_000, "--keep-checkpoints 0")],
    ids=["in the log", "in the last checkpoint", "in the model"],
)
def test_writes_that_fail_are_made_once_there_is_room(finetune, while_waiting, room, options):
    finetune(*OPTIONS, *options.split(), "--out", "unbroken")
    with limit_on_files() as limit, after_step(1, lambda: limit(Path("run/metrics.jsonl").stat().st_size + room)):
        while_waiting(lambda seconds: limit())
        status, _, stderr = finetune(*OPTIONS, *options.split())
    assert (status, stderr.count("Waiting for room"), "there is room again" in stderr) == (0, 1, True)
    assert [record["step"] for record in metrics()] == [1, 2, 3]
    assert saved_steps() == saved_steps("unbroken")
    assert_same_weights("run/final", "unbroken/final")


def test_a_run_that_could_save_nothing_waits_at_its_first_checkpoint(finetune, while_waiting, monkeypatch):
    finetune(*OPTIONS, "--out", "unbroken")
    disk = SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    while_waiting(lambda seconds: setattr(disk, "free", 10**9))
    with after_step(1, lambda: setattr(disk, "free", 1000)):
        status, _, stderr = finetune(*OPTIONS, "--save-every", 2)
    assert (status, saved_steps(), "Waiting for room" in stderr) == (0, [2, 3], True)
    assert_same_run("run", "unbroken")


def test_a_signal_ends_the_wait_but_a_closed_terminal_does_not(finetune, while_waiting, monkeypatch):
    disk = SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    signals = [signal.SIGTERM, signal.SIGHUP]
    while_waiting(lambda seconds: signal.raise_signal(signals.pop()))
    with after_step(1, lambda: setattr(disk, "free", 1000)):
        assert_refused(finetune(*OPTIONS), "for the trained model; make room")
    assert signals == []


def test_a_failure_of_tensorboard_does_not_end_the_run(finetune, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    status, _, stderr = finetune(*OPTIONS, "--tensorboard")
    assert (status, len(metrics()), stderr.count("TensorBoard's log ends here")) == (0, 3, 1)
