import json

import huggingface_hub.constants
import pytest

from tinsmith.cli import main
from tinsmith.planning.dry_run import ActivationPeaks


@pytest.fixture(autouse=True)
def _offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


def _command(capsys, *first):
    def run(*words, status=0):
        """Returns what it wrote to stderr."""
        capsys.readouterr()
        found = main([*first, "--device", "cpu", *map(str, words)])
        errors = capsys.readouterr().err
        assert found == status, errors
        return errors

    return run


@pytest.fixture
def export(capsys):
    return _command(capsys, "export")


@pytest.fixture
def finetune(capsys, monkeypatch, tmp_path_factory):
    """Two large steps on the model in base/, into run/. Later options win."""
    monkeypatch.setattr("tinsmith.training.run.plot_loss", lambda *arguments: None)  # each is slower than such a run
    monkeypatch.setattr("tinsmith.planning.planner.dry_run", lambda *arguments: ActivationPeaks(0, 0, 0))
    data = tmp_path_factory.mktemp("data") / "chat.jsonl"
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "tin"}]
    data.write_text(json.dumps({"messages": exchange}) + "\n")
    options = "--model base --out run --steps 2 --lr 2e-2 --warmup-steps 0 --keep-checkpoints 0 --dtype fp32"
    return _command(capsys, "finetune", "--data", str(data), *options.split())
