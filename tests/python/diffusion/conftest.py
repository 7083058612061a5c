import functools
import json
import logging
from dataclasses import dataclass

import pytest

from tinsmith import cli
from tinsmith.planning.dry_run import ActivationPeaks

from support import pipelines


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _quiet_lycoris(monkeypatch):
    """Its log goes on writing to the stream of the test that imported it."""
    monkeypatch.setattr(logging.getLogger("LyCORIS"), "disabled", True)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's small pipeline."""

    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(f"{family} pipeline")
        pipelines.pipeline(family).save_pretrained(folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """In two buckets."""
    return pipelines.write_images(tmp_path_factory.mktemp("photos"), [(41, 39), (50, 50), (33, 35), (75, 37), (70, 35)])


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def tinsmith_command(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        result = Result(cli.main([str(word) for word in words]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return command


@pytest.fixture
def generate(tinsmith_command, tmp_path):
    def command(model, *options, status=0):
        usual = ("--prompt", "A Dog", "--resolution", "32x24", "--steps", 3, "--seed", 7, "--device", "cpu")
        return tinsmith_command(
            "generate", "--model", model, "--out", tmp_path / "out", *usual, *options, status=status
        )

    return command


@pytest.fixture
def finetune(tinsmith_command, photos, monkeypatch):
    """Later options win. The plan's dry run would take longer than the run, and has tests of its own."""
    monkeypatch.setattr("tinsmith.planning.planner.dry_run", lambda *_: ActivationPeaks(0, 0, 0))

    def command(model, out, *options, status=0):
        usual = ("--data", photos, "--resolution", pipelines.SIZE, "--steps", 2, "--lr", 1e-2, "--device", "cpu")
        quick = ("--dtype", "fp32", "--sample-count", 0, "--held-out-images", 0, "--activation-checkpointing", "off")
        usual += ("--method", "full", "--batch-size", 4, "--schedule", "cosine")
        return tinsmith_command("finetune", "--model", model, "--out", out, *usual, *quick, *options, status=status)

    return command
