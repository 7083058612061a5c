"""The benchmarks of the ops that work row by row, at a tiny size. No time is asserted."""

import json

import pytest
import torch

from tinsmith.bench import glu, loss, passes, rms_norm, rope
from tinsmith.cli import main


@pytest.mark.parametrize("name", ["rope", "rms_norm", "glu", "loss"])
def test_tinsmith_and_torch_agree_and_are_timed(monkeypatch, capsys, name):
    monkeypatch.setattr(passes, "workloads", lambda _: [(16, torch.bfloat16)])
    monkeypatch.setattr(rope, "_LENGTH", 8)
    monkeypatch.setattr(loss, "_WORDS", 50)
    for module in (glu, loss, rms_norm, rope):
        monkeypatch.setattr(module, "_WIDTH", 32)
        monkeypatch.setattr(module, "copy_bytes_per_millisecond", lambda _: 1e6, raising=False)
    assert main(["bench", name, "--device", "cpu", "--json"]) == 0
    tables = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(tables) == (2 if name == "rope" else 1)
    for table in tables:
        rows = [row for row in table["rows"] if row["name"] != "Liger"]
        assert rows[0]["name"] == "tinsmith"
        assert len(rows) > 1
        assert all(row["milliseconds"] for row in rows)


def test_a_contender_with_a_wrong_gradient_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(passes, "workloads", lambda _: [(2, torch.float32)])
    monkeypatch.setattr(glu, "copy_bytes_per_millisecond", lambda _: 1e6)
    monkeypatch.setattr(glu.ops, "glu", lambda gate, up: torch.nn.functional.silu(gate) * (up + up.detach()) / 2)
    assert main(["bench", "glu", "--device", "cpu", "--json"]) == 0
    first, other, _ = json.loads(capsys.readouterr().out)["rows"]
    assert first["milliseconds"] is not None
    assert (other["milliseconds"], other["note"]) == (None, "wrong: off by 100%")
