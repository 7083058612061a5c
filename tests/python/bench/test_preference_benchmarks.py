"""The benchmarks of preferences, with tiny models. No time is asserted."""

import pytest

from tinsmith.bench import models, preference_learning, preferences

from support.tiny_model import save_tiny_model


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    for module in (preferences, preference_learning):
        monkeypatch.setattr(module, "in_subprocess", lambda function, *given, **_: function(*given))


def test_an_epoch_is_timed(bench, monkeypatch):
    monkeypatch.setattr(models, "_SMALL", [models.Workload("tiny", 2, 32)])
    (table,) = bench("dpo_epoch", "--steps", 1, "--only", "own attention")
    assert "2 pairs of 16 shared and 8 own tokens" in table["title"]
    (row,) = table["rows"]
    assert (row["note"], list(row["figures"])[:2]) == ("", ["s", "rows/s"])


def test_held_out_pairs_are_scored_before_and_after(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(preference_learning, "_RATE_FACTORS", [100])
    monkeypatch.setattr(preference_learning, "_HELD_OUT_PAIRS", 8)
    model = save_tiny_model(tmp_path / "model")
    (table,) = bench("preferences", "--steps", 2, "--model", model, "--only", "orpo, full")
    (row,) = table["rows"]
    assert row["figures"]["loss after"] < row["figures"]["loss before"]
