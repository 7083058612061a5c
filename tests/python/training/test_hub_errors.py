"""A Hub that fails is asked again, and then named as the cause."""

from pathlib import Path

import huggingface_hub
import pytest

from support.loopback_hub import serving
from support.runs import assert_refused
from support.tiny_model import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_dry_run")
NAME = "smith/tiny"
SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture
def hub(monkeypatch):
    tiny_model().save_pretrained("made", max_shard_size="200KB")
    tiny_tokenizer().save_pretrained("made")
    files = {path.name: path.read_bytes() for path in Path("made").iterdir()}
    with serving(NAME, files, Path("cache").absolute(), monkeypatch) as server:
        yield server


@pytest.fixture
def train(finetune):
    return lambda: finetune("--model", NAME, "--steps", 1, "--keep-checkpoints", 0)


def cache(hub, names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)
    hub.requests.clear()


@pytest.mark.parametrize(("cached", "status"), [((), 503), (SMALL_FILES[:1], 503), (SMALL_FILES, 429)])
def test_a_passing_failure_is_retried(hub, train, cached, status):
    cache(hub, cached)
    hub.fault = lambda path: len(hub.requests) <= 2 and status
    assert train()[0] == 0
    assert Path("run/final/chat_template.jinja").read_bytes() == hub.files["chat_template.jinja"]


@pytest.mark.parametrize("cached", [(), SMALL_FILES[:1], SMALL_FILES, (*SMALL_FILES, "model.safetensors.index.json")])
def test_a_lasting_failure_is_named(hub, train, cached):
    cache(hub, cached)
    hub.fault = lambda path: 503
    assert_refused(train(), "503 Service Unavailable")
    assert max(map(hub.requests.count, hub.requests)) > 2


def test_a_model_that_is_whole_in_the_cache_costs_one_request(hub, train):
    cache(hub, hub.files)
    hub.fault = lambda path: 503
    assert train()[0] == 0
    assert sum(NAME in path for path in hub.requests) == 1


def test_weights_that_are_gated_or_absent_are_told_apart(hub, train):
    cache(hub, SMALL_FILES)
    hub.is_gated = True
    assert_refused(train(), "401")
    hub.is_gated = False
    del hub.files["model.safetensors.index.json"]
    assert_refused(train(), "it has no model.safetensors")


def test_a_mirror_that_answers_with_a_bare_404(hub, train):
    hub.fault = lambda path: "/resolve/" in path and path.rpartition("/")[2] not in hub.files and 404
    assert train()[0] == 0
