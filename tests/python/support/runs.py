"""Reading a run's folder, and stopping a run at a chosen step."""

import json
import math
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from tinsmith.language.task import LanguageTask
from tinsmith.runs.folder import RunFolder
from tinsmith.training.task import Batch

MEASUREMENTS = ("seconds", "tokens_per_second", "memory_bytes", "swap_bytes")


class Killed(BaseException):
    """Stands for a kill: nothing catches it, so nothing more is saved."""


def metrics(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder="run"):
    return [record["loss"] for record in metrics(folder)]


def weights(folder="run"):
    (file,) = Path(folder, "final").glob("*.safetensors")
    return load_file(file)


def checkpoints(folder="run"):
    return sorted(Path(folder, "checkpoints").glob("*"))


def saved_steps(folder="run"):
    return [int(path.name.removeprefix("step-")) for path in checkpoints(folder)]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(folder, *names):
    """Write files as a user would, and return their contents."""
    planted = {Path(folder, name): f"my own {name}".encode() for name in names}
    for path, data in planted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return planted


def write_chats(path, count=48):
    """Distinct conversations, enough for some to be held out."""
    turns = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"tin {n}"}] for n in range(count))
    Path(path).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return path


def assert_same_weights(first, second):
    """Of two models' or adapters' folders."""
    files = [{file.relative_to(each): file for file in Path(each).rglob("*.safetensors")} for each in (first, second)]
    assert files[0].keys() == files[1].keys() != set()
    for name in files[0]:
        torch.testing.assert_close(load_file(files[0][name]), load_file(files[1][name]), rtol=0, atol=0)


def assert_same_run(first, second):
    """The log but for its measurements, and every byte of the model and of the last checkpoint's tensors."""
    logs = [[record | dict.fromkeys(MEASUREMENTS) for record in metrics(folder)] for folder in (first, second)]
    assert logs[0] == logs[1]
    files = [
        {
            file.name: file.read_bytes()
            for each in (Path(folder, "final"), checkpoints(folder)[-1])
            for file in each.glob("*.safetensors")
        }
        for folder in (first, second)
    ]
    assert len(files[0]) >= 2
    assert files[0].keys() == files[1].keys()
    assert [name for name in files[0] if files[0][name] != files[1][name]] == []


def assert_refused(result, words):
    status, stdout, stderr = result
    assert (status, stdout) == (2, "")
    assert stderr.splitlines()[-1].startswith("tinsmith: error: ")
    assert words in stderr.splitlines()[-1]


@contextmanager
def after_step(step, action):
    append = RunFolder.append_metrics

    def append_and_act(folder, record):
        append(folder, record)
        if record["step"] == step:
            action()

    with mock.patch.object(RunFolder, "append_metrics", append_and_act):
        yield


@contextmanager
def killed_after_step(step):
    def kill():
        raise Killed

    try:
        with after_step(step, kill):
            yield
    except Killed:
        return
    raise AssertionError(f"the run did not reach step {step}")


def spoil_rows(monkeypatch, is_spoilt):
    real = LanguageTask.batch

    def batch(task, rows, **options):
        made = real(task, rows, **options)
        factor = math.nan if not options.get("held_out") and is_spoilt(rows) else 1
        return Batch(lambda: made.summed_loss() * factor, made.target_count, made.token_count)

    monkeypatch.setattr(LanguageTask, "batch", batch)


def terminated_after_step(step):
    return after_step(step, lambda: signal.raise_signal(signal.SIGTERM))
