"""An export is whole or absent, touches nothing else, and never holds the model."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tinsmith.errors import UsageError
from tinsmith.export import destination
from tinsmith.models.files.stored_weights import StoredWeights

from support.adapters import adapted, lora
from support.published import load_published, publish
from support.tiny_model import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FORMATS = ("hf", "gguf", "ollama", "mlx", "peft")
# The first export pays for imports.
MEASURE = """
import collections, sys
from pathlib import Path
from tinsmith.cli import main
from tinsmith.export import language, mlx
from tinsmith.models.files import tensor_files
def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])
{setup}
assert main(["export", "small", "--out", "first.gguf", "--device", "cpu"]) == 0
for kind in sys.argv[1:]:
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS:")
    assert main(["export", "large", "--out", kind, "--format", kind, "--device", "cpu"]) == 0
    print("grew", resident("VmHWM:") - before)
"""
measures_memory = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="the peak cannot be reset here")


def with_adapter(base, folder="adapter"):
    adapted(load_published(str(base)), lora()).save_pretrained(folder)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_changes_nothing_that_was_there(kind, export):
    with_adapter(publish("llama", "base"))
    for name in ("file", "folder/README.md", "out.partial/notes", "out.f16", "out.partial-abc/notes"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    Path("link").symlink_to("nowhere")
    before = contents()
    for taken in ("file", "folder", "link", "adapter", "base", "."):
        assert "never overwrites" in export("adapter", "--out", taken, "--format", kind, status=2)
    assert contents() == before
    export("adapter", "--out", "out", "--format", kind)
    assert {path: each for path, each in contents().items() if path.parts[0] != "out"} == before


@pytest.mark.parametrize("is_folder", [False, True])
def test_what_appears_at_the_last_moment_stays(is_folder, monkeypatch):
    theirs = Path("out", "theirs") if is_folder else Path("out")

    def appear(*_, **__):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")

    def write():
        with destination.writing(Path("out"), 0, is_folder=is_folder) as path:
            (path / "ours" if is_folder else path).write_text("ours")
            monkeypatch.setattr(destination, "check_free", appear)

    with pytest.raises(UsageError, match="change --out"):
        write()
    assert [each for each in contents().values() if each] == [b"theirs"]


@pytest.mark.parametrize(("kind", "number"), [("hf", signal.SIGTERM), ("gguf", signal.SIGTERM), ("mlx", signal.SIGHUP)])
def test_a_signal_leaves_nothing(kind, number, export, monkeypatch):
    publish("llama", "base")
    before, read, handler = contents(), StoredWeights.read, signal.signal(number, signal.SIG_DFL)

    def read_and_be_killed(stored, key):
        assert list(Path().glob("new/*.partial-*"))
        assert signal.getsignal(number) != signal.SIG_DFL  # or the tests would end here
        os.kill(os.getpid(), number)
        return read(stored, key)

    monkeypatch.setattr(StoredWeights, "read", read_and_be_killed)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            export("base", "--out", "new/out", "--format", kind)
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, handler)
    assert contents() == before


def memory_of_exports(setup, *kinds):
    """By how many bytes the export of large/ in each format raises a new process's peak."""
    with_adapter(save_tiny_model("tiny"), "small")
    command = [sys.executable, "-c", MEASURE.format(setup=setup), *kinds]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [int(line.split()[1]) for line in output.splitlines() if line.startswith("grew")]


@measures_memory
def test_an_export_stays_within_one_shard_of_memory():
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    with_adapter(save_tiny_model("base", dtype=torch.float32, **sizes), "large")
    size = Path("base/model.safetensors").stat().st_size
    growth = memory_of_exports("tensor_files._LEAST_SHARD_BYTES = 1", "hf", "gguf")  # as if it were ten times as large
    shard = max(path.stat().st_size for path in Path("hf").glob("*.safetensors"))
    assert (len(growth), shard <= 1.01 * size / 8) == (2, True)
    # The rest is the model's modules, the adapter, and one layer in fp32.
    assert max(growth) < shard + size / 8


@measures_memory
def test_merging_holds_only_a_few_tensors():
    """In bf16, whose stochastic rounding has the most temporaries. What the shards' writer holds is left out."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
    with_adapter(save_tiny_model("base", dtype=torch.bfloat16, **sizes), "large")
    tiny_tokenizer(chat_template="{{ messages }}").save_pretrained("large")  # so that mlx-lm gets a merged model
    drop = "language.write_shards = mlx.write_shards = lambda folder, tensors, size: collections.deque(tensors, 0)"
    growth = memory_of_exports(drop, "hf", "gguf", "mlx")
    assert (len(growth), Path("mlx/config.json").exists()) == (3, True)
    assert max(growth) < 6 * 4 * 1024 * 4096  # six of its largest tensors in fp32
