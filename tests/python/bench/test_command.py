"""The command's plumbing, at a tiny size. No time is asserted."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from tinsmith.bench import optimizer
from tinsmith.bench.harness import in_subprocess
from tinsmith.bench.measuring import peaks
from tinsmith.cli import main


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(optimizer, "_MATRICES", [(64, 128), (128, 64)])
    monkeypatch.setattr(optimizer, "LAYER", [(64, 128), (128, 64)])
    monkeypatch.setattr(optimizer, "copy_bytes_per_millisecond", lambda _: 1e6)
    contenders = {name: each for name, each in optimizer._CONTENDERS.items() if name.startswith(("tinsmith", "torch "))}
    contenders["absent"] = ("no_such_package:AdamW", {}, 10)
    contenders["uphill"] = ("torch.optim:AdamW", {"maximize": True}, 10)
    contenders["broken"] = ("torch.optim:AdamW", {"no_such_option": 1}, 10)
    monkeypatch.setattr(optimizer, "_CONTENDERS", contenders)


def test_only_contenders_that_work_are_timed(capsys):
    assert main(["bench", "optimizer", "--device", "cpu", "--json"]) == 0
    full, lora = map(json.loads, capsys.readouterr().out.splitlines())
    assert "64 tensors" in lora["title"]
    rows = {row["name"]: row for row in full["rows"]}
    assert rows["tinsmith 8-bit"]["floor_milliseconds"] == pytest.approx(10 * 4 * 64 * 128 / 1e6)
    assert [name for name, row in rows.items() if row["milliseconds"] is None] == ["absent", "uphill", "broken"]
    assert [rows[name]["note"].split()[0] for name in ("absent", "uphill", "broken")] == ["not", "wrong:", "fails"]


def test_the_table_is_readable(capsys):
    assert main(["bench", "optimizer", "--device", "cpu"]) == 0
    assert "x its copy floor" in capsys.readouterr().out


def test_saved_tables_are_those_that_json_prints(bench, tmp_path):
    file = tmp_path / "results.jsonl"
    printed = [table for only in ("4-BIT", "fused") for table in bench("optimizer", "--only", only, "--save", file)]
    assert list(map(json.loads, file.read_text().splitlines())) == printed
    assert [row["name"] for row in printed[0]["rows"]] == [
        "tinsmith 4-bit",
        "tinsmith's Lion, 4-bit",
        "tinsmith's Adafactor, 4-bit momentum",
    ]


def test_a_benchmark_that_fails_does_not_end_the_run(bench, monkeypatch):
    monkeypatch.setattr(optimizer, "copy_bytes_per_millisecond", lambda _: 1 / 0)
    failed, sampling = bench("optimizer", "sampling")
    assert failed["note"].startswith("fails here: ZeroDivisionError")
    assert all(row["milliseconds"] for row in sampling["rows"])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("optimiser", "choose from: machine, optimizer"),
        ("optimizer perplexity", "perplexity needs --data"),
        ("optimizer --steps 3", "--steps is only for step, "),
        ("step --steps 0", "at least 1"),
        ("optimizer quality --data absent.txt", "cannot read absent.txt"),
        ("optimizer --save absent/results.jsonl", "give --save another file"),
        ("optimizer --scratch absent", "give --scratch a folder"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(capsys, arguments, remedy):
    assert main(["bench", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert remedy in printed.err
    assert not printed.out


def test_a_contender_can_have_a_process_of_its_own():
    assert in_subprocess(os.getpid) != os.getpid()


def test_a_peak_is_found_without_an_allocator_s_counter():
    with peaks(torch.device("cpu")) as peak:
        held = torch.ones(2**26, dtype=torch.uint8)
    assert peak.rise == pytest.approx(held.nbytes, rel=0.25)


def test_a_filter_that_leaves_no_row_is_a_mistake(capsys):
    assert main(["bench", "optimizer", "--device", "cpu", "--only", "tinsmth"]) == 2
    assert "no row has 'tinsmth'" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["quality.py", "training_step.py"])
def test_the_scripts_beside_the_records_start(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / script), run_name="__main__")
    assert "--device" in capsys.readouterr().out
