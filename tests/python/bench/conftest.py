import json
import types

import pytest

from tinsmith.bench import harness, measuring
from tinsmith.cli import main


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    monkeypatch.setattr(measuring, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(harness, "gc", types.SimpleNamespace(collect=lambda: None))


@pytest.fixture
def bench(capsys, tmp_path):
    """Runs the command, and gives its tables."""

    def run(*words, device="cpu"):
        assert main(["bench", *map(str, words), "--device", device, "--json", "--scratch", str(tmp_path)]) == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run
