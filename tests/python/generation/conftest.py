import huggingface_hub.constants
import pytest

from tinsmith.cli import main

from support.families import stir
from support.tiny_model import tiny_model, tiny_tokenizer


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `tinsmith` on the CPU in this process and a scratch folder; returns its status, stdout and stderr."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tinsmith.training.run.plot_loss", lambda *arguments: None)
    monkeypatch.chdir(tmp_path)

    def run(name, *options):
        capsys.readouterr()
        try:
            status = main([name, "--device", "cpu", *map(str, options)])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


def _saved(folder, model, tokenizer):
    stir(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return _saved(tmp_path_factory.mktemp("chat model"), tiny_model(), tiny_tokenizer())


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """It has neither a chat template nor a BOS, and its dropout is on unless it is told otherwise."""
    tokenizer = tiny_tokenizer(chat_template=None, adds_bos=False)
    return _saved(tmp_path_factory.mktemp("text model"), tiny_model("gpt2"), tokenizer)
