"""The benchmarks of the ops that work row by row, at a tiny size. No time is asserted."""

import pytest
import torch

from tinsmith.bench import linear_attention, ops


@pytest.mark.parametrize("name", ["rope", "rms_norm", "glu", "loss"])
def test_tinsmith_and_torch_agree_and_are_timed(monkeypatch, bench, name):
    monkeypatch.setattr(ops, "_workloads", lambda _: [(16, torch.bfloat16)])
    monkeypatch.setattr(ops, "copy_bytes_per_millisecond", lambda _: 1e6)
    monkeypatch.setattr(ops, "_LENGTH", 8)
    monkeypatch.setattr(ops, "_VOCAB_SIZE", 50)
    for width in ("_WIDTH", "_MLP_WIDTH", "_HEAD_WIDTH", "_LOSS_WIDTH"):
        monkeypatch.setattr(ops, width, 32)
    tables = bench(name)
    assert len(tables) == (2 if name in ("rope", "rms_norm") else 1)
    for table in tables:
        rows = [row for row in table["rows"] if row["name"] != "Liger"]
        assert rows[0]["name"] == "tinsmith"
        assert len(rows) > 1
        assert all(row["milliseconds"] for row in rows)


def test_a_contender_with_a_wrong_gradient_is_not_timed(monkeypatch, bench):
    monkeypatch.setattr(ops, "_workloads", lambda _: [(2, torch.float32)])
    monkeypatch.setattr(ops, "copy_bytes_per_millisecond", lambda _: 1e6)
    monkeypatch.setattr(ops.ops, "glu", lambda gate, up: torch.nn.functional.silu(gate) * (up + up.detach()) / 2)
    first, other, _ = bench("glu")[0]["rows"]
    assert first["milliseconds"] is not None
    assert (other["milliseconds"], other["note"]) == (None, "wrong: off by 100%")


@pytest.mark.parametrize("name", ["gated_delta", "causal_conv"])
def test_the_linear_attention_ops_agree_with_their_peers(monkeypatch, bench, name):
    monkeypatch.setattr(linear_attention, "_LENGTHS", {"cpu": (9,)})
    monkeypatch.setattr(linear_attention, "_WIDTH", 8)
    monkeypatch.setattr(linear_attention, "copy_bytes_per_millisecond", lambda _: 1e6)
    (table,) = bench(name)
    assert all(row["milliseconds"] for row in table["rows"] if not row["name"].startswith("fla"))
