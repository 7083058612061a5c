import json
from pathlib import Path

import pytest

from tinsmith.cli import main


@pytest.fixture(autouse=True)
def _own_folder_and_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("work")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(folder / "cache"))


class Dump:
    """`tinsmith data --dump`, on a file that it writes first unless `content` is None."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.notes = ""

    def __call__(self, name, content=None, options="", status=0):
        if content is not None:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = main(["data", name, "--dump", *options.split()])
        stdout, self.notes = self._capsys.readouterr()
        assert found == status, self.notes
        return [json.loads(line) for line in stdout.splitlines()]

    def refusal(self, name, content=None, options=""):
        assert self(name, content, options, status=2) == []
        return self.notes


@pytest.fixture
def dump(capsys):
    return Dump(capsys)
