"""The command's plumbing, at a tiny size. No time is asserted."""

import json

import pytest

from tinsmith.bench import optimizer
from tinsmith.cli import main


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(optimizer, "_MATRICES", [(64, 128), (128, 64)])
    monkeypatch.setattr(optimizer, "_LAYER", [(64, 128), (128, 64)])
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


def test_an_unknown_name_is_a_usage_error(capsys):
    assert main(["bench", "optimiser"]) == 2
    assert "choose from: machine, optimizer" in capsys.readouterr().err
