import functools
import json

import huggingface_hub.constants
import pytest
import torch

from tinsmith.allocators import OVERHEADS, Overhead
from tinsmith.cli import main
from tinsmith.planning.dry_run import ActivationPeaks
from tinsmith.training.outcome import plot_loss

from support.tiny_model import save_tiny_model


@pytest.fixture(autouse=True)
def offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(tmp_path.parent / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """Twenty conversations of unequal length, all with the answer "tin". `finetune` holds out two."""
    path = tmp_path_factory.mktemp("data") / "chat.jsonl"
    exchanges = (
        [{"role": "user", "content": "?" * length}, {"role": "assistant", "content": "tin"}] for length in range(1, 21)
    )
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in exchanges))
    return path


@pytest.fixture
def finetune(model_folder, chat_file, command):
    """The same on a tiny model and its data. Later options win."""
    usual = functools.partial(command, "--model", model_folder, "--data", chat_file, "--device", "cpu", "--out", "run")
    return lambda *options: usual(*(() if "--data" in options else ("--held-out", 2)), *options)


@pytest.fixture
def command(capsys):
    """Runs `tinsmith finetune` in this process, and returns its status, stdout and stderr."""

    def run(*options):
        capsys.readouterr()
        status = main(["finetune", *map(str, options)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def drawing(monkeypatch):
    """Drawing takes longer than a tiny run does, so a run draws its loss only once the test has called this."""
    monkeypatch.setattr("tinsmith.training.run.plot_loss", lambda *arguments: None)
    return lambda: monkeypatch.setattr("tinsmith.training.run.plot_loss", plot_loss)


@pytest.fixture
def only_tensors(monkeypatch):
    """For tests of what a plan chooses: beside Python and torch, a tiny model's memory would count for nothing."""
    for kind in OVERHEADS:
        monkeypatch.setitem(OVERHEADS, kind, Overhead(0, 0, 0))
    for name in ("_TOKENIZER_BYTES", "_PEFT_BYTES"):
        monkeypatch.setattr(f"tinsmith.language.workload.{name}", 0)


@pytest.fixture
def no_dry_run(monkeypatch):
    """For tests that are not about memory: its dry run is a fifth of a tiny run."""
    monkeypatch.setattr("tinsmith.planning.planner.dry_run", lambda *arguments: ActivationPeaks(0, 0, 0))


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
