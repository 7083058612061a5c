"""All that a process holds: the plan's total, and the allocators' settings that keep a run within it."""

import json
import platform
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith import allocators
from tinsmith.cli import main
from tinsmith.planning.dry_run import MemoryUse
from tinsmith.planning.planner import Budget
from tinsmith.sizes import GIB

from support.tiny_model import save_tiny_model

HIGH, LOW, CUDA = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO", "PYTORCH_CUDA_ALLOC_CONF"
SHARE_OF_16 = 12713.12e6


@pytest.fixture
def plan(capsys):
    def run(*options):
        assert main(["plan", "--json", *map(str, options)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def pretend(patch, system="darwin", memory=16 * GIB, release="25.1.0", **own):
    """A machine whose user has set these variables. Returns its environment."""
    patch.setattr(allocators, "os", SimpleNamespace(environ=dict(own)))
    patch.setattr(allocators, "sys", SimpleNamespace(platform=system))
    patch.setattr(allocators, "platform", SimpleNamespace(release=lambda: release))
    patch.setattr(allocators, "_SET_BY_USER", frozenset(own))
    patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory))
    return allocators.os.environ


@pytest.mark.parametrize(
    ("gigabytes", "logged"),
    [(8, 5726.63), (16, 12713.12), (24, 19069.67), (32, 26800.60), (48, 40200.90), (64, 55662.79), (128, 115448.73)],
)
def test_metals_share_is_what_macs_report(gigabytes, logged):
    assert allocators.metal_share(gigabytes * GIB) == pytest.approx(logged * 1e6, rel=1e-5)


def test_the_total_decides_and_not_the_tensors(plan):
    Path("config.json").write_text('{"model_type": "mistral", "num_hidden_layers": 1, "vocab_size": 130000}')
    options = ["--model", "config.json", "--seq-len", 16, "--batch-size", 1, "--method", "lora"]
    planned = plan(*options, "--mac", "5GB")
    parts = ("weights", "state", "gradients", "activations", "tapes", "allocator", "process")
    assert sum(planned[f"{part}_bytes"] for part in parts) == planned["total_bytes"]
    assert planned["peak_bytes"] < planned["available_bytes"] < planned["total_bytes"]
    assert not planned["fits"]
    assert all(each["peak_bytes"] < each["total_bytes"] <= planned["available_bytes"] for each in planned["remedies"])
    assert planned["remedies"]


def test_a_card_is_not_charged_for_its_host():
    needs = MemoryUse(1, 2, 4, 8, allocator=16, process=32, state_on_disk=64)
    assert (Budget(0, "").charge(needs), Budget(0, "", is_a_card=True).charge(needs)) == (63, 31)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the libraries' pages are counted otherwise")
def test_the_total_is_within_a_tenth_of_the_peak_resident_set(plan):
    """With many checkpointed layers, which is where glibc's heap can grow far beyond the tensors."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 24, "max_position_embeddings": 512}
    save_tiny_model("model", **sizes)
    Path("book.txt").write_text("x" * 2047)
    options = "--model model --data book.txt --device cpu --dtype fp32 --batch-size 2 --steps 2 --held-out 0"
    options = [*options.split(), "--activation-checkpointing", "on"]
    # A process's count begins with its parent's memory, so that is a small one.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); print(resource.getrusage(-1)[2])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, sys.executable, "-m", "tinsmith", "finetune", *options]
    )
    assert plan(*options)["total_bytes"] == pytest.approx(1024 * int(output.split()[-1]), rel=0.1)


def test_every_command_sets_the_watermarks_within_metals_share(monkeypatch, chat_file, model_folder):
    marks = pretend(monkeypatch)
    assert main(["data", str(chat_file), "--model", str(model_folder)]) == 0
    assert float(marks[HIGH]) * SHARE_OF_16 == pytest.approx(SHARE_OF_16 - allocators.OVERHEADS["mps"].process, 1e-3)
    assert (float(marks[HIGH]) - float(marks[LOW])) * SHARE_OF_16 == pytest.approx(2 * GIB, 1e-2)


@pytest.mark.parametrize("gigabytes", [7, 8, 16])
@pytest.mark.parametrize("limit", [None, 1, 2, 3, 4])
def test_the_last_whole_heap_can_be_filled(monkeypatch, gigabytes, limit):
    """torch opens one just below the low mark, and then refuses a tensor that passes the high one with all heaps."""
    marks = pretend(monkeypatch, memory=gigabytes * GIB)
    allocators.configure_allocators(limit and limit * GIB)
    high, low = (float(marks[each]) * allocators.metal_share(gigabytes * GIB) for each in (HIGH, LOW))
    opens_none = low < 2**20  # the room below the mark is counted in whole MiB
    assert opens_none or low + GIB + 0.99 * GIB <= high


@pytest.mark.parametrize("real_share", [16 * GIB * 2 // 3, 14 * GIB])  # macOS 15's, and one that the user has raised
@pytest.mark.parametrize("limit", [None, 10 * GIB])
def test_the_high_mark_grants_what_the_plan_counts_on_whatever_the_real_share(monkeypatch, real_share, limit):
    fractions, process = [], allocators.OVERHEADS["mps"].process
    pretend(monkeypatch)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch.mps.recommended_max_memory", lambda: real_share)
    monkeypatch.setattr("torch.mps.set_per_process_memory_fraction", fractions.append)
    with allocators.granting(limit):
        assert (limit or real_share) - process - 1 <= fractions[-1] * real_share < real_share
    assert real_share - process - 1 <= fractions[-1] * real_share < real_share
    pretend(monkeypatch, **{HIGH: "0.5"})
    with allocators.granting(limit):
        assert len(fractions) == 2


@pytest.mark.parametrize(
    ("command", "fails", "remedy"),
    [
        ("generate --prompt tin --model", "tinsmith.models.loading.load_weights", "--quantize nf4"),
        ("export --out merged", "tinsmith.export.language.export_model", "--device cpu"),
    ],
)
def test_a_command_that_meets_the_high_mark_says_what_to_do(monkeypatch, capsys, model_folder, command, fails, remedy):
    def refuse(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 4.2 GiB, max allowed: 4.33 GiB)")

    monkeypatch.setattr(fails, refuse)
    assert main([*command.split(), str(model_folder)]) == 2
    message = capsys.readouterr().err
    assert remedy in message
    assert f"{HIGH}=0" in message


def test_asking_for_the_swap_repeats_no_warning():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default", UserWarning)
        for _ in range(2):
            warnings.warn("of every step", stacklevel=1)
            allocators.swap_in_use()
    assert [each.category for each in shown].count(UserWarning) == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="nothing is restarted")
@pytest.mark.parametrize(("launch", "starts"), [("-m tinsmith", 2), ("tinsmith", 2), ("caller.py", 1), ("-", 1)])
def test_only_the_command_itself_is_restarted(monkeypatch, launch, starts):
    for name in (allocators._TUNABLES, allocators._RESTARTED):
        monkeypatch.delenv(name, raising=False)
    script = "import sys; del sys.path[0]; from tinsmith.__main__ import run; sys.exit(run())"
    Path("caller.py").write_text(script)
    if launch == "tinsmith":
        Path("tinsmith").write_text(script)
    command = [sys.executable, "-X", "importtime", *launch.split(), "finetune", "--no-such-flag"]
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count(" tinsmith.allocators\n")) == (2, starts)


@pytest.mark.usefixtures("no_dry_run")
def test_a_runs_own_limit_moves_them(monkeypatch, finetune):
    marks = pretend(monkeypatch)
    assert finetune("--steps", 1, "--memory-limit", "6GB")[0] == 0
    assert float(marks[HIGH]) * SHARE_OF_16 == pytest.approx(6 * GIB - allocators.OVERHEADS["mps"].process, 1e-3)


def test_they_are_set_before_torch_is_imported(model_folder, chat_file):
    script = """
import os, sys, tinsmith.allocators, tinsmith.cli
real = tinsmith.allocators.configure_allocators
def last(limit):
    real(limit)
    print(limit, "torch" in sys.modules, flush=True)
    os._exit(0)
tinsmith.allocators.configure_allocators = last
tinsmith.cli.main(sys.argv[1:])
"""
    options = ["--model", model_folder, "--data", chat_file, "--memory-limit", "1GB"]
    assert subprocess.check_output([sys.executable, "-c", script, "finetune", *options], text=True) == f"{GIB} False\n"


@given(
    st.sampled_from([7, 8, 16, 36, 512]),
    st.none() | st.integers(1, 2048 * GIB),
    st.sampled_from([None, HIGH, LOW]),
    st.sampled_from(["0", "0.0", "0.01", "0.5", "1", "1.4", "2"]),
)
def test_the_users_mark_stays_and_torch_accepts_the_pair(gigabytes, limit, name, value):
    own = {name: value} if name else {}
    with pytest.MonkeyPatch.context() as patch:
        marks = pretend(patch, memory=gigabytes * GIB, **own)
        allocators.configure_allocators(limit)
    assert marks.items() >= own.items()
    high, low = float(marks[HIGH]), float(marks[LOW])
    assert 0 <= low <= (high or 2) <= 2
    assert all(float(marks[each]) > 0 for each in {HIGH, LOW} - {name})  # 0 would be no mark at all


@pytest.mark.parametrize(
    ("release", "own", "expected"),
    [
        ("6.8.0-generic", {}, {CUDA: "expandable_segments:True"}),
        ("6.8.0-generic", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {}),
        ("5.15.1-microsoft-standard-WSL2", {}, {}),
    ],
)
def test_cudas_segments_grow_unless_the_user_has_chosen(monkeypatch, release, own, expected):
    variables = pretend(monkeypatch, "linux", release=release, **own)
    allocators.configure_allocators()
    assert variables == own | expected
