from tinsmith.bench import models, streaming


def test_a_streamed_run_is_timed_beside_its_reading_and_its_arithmetic(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "_SMALL", models.Workload("tiny", 2, 16))
    monkeypatch.setattr(streaming, "in_subprocess", lambda function, *given: function(*given))
    (table,) = bench("streaming", "--steps", 1)
    (row,) = table["rows"]
    assert row["figures"].get("layers streamed") == 2, row
    assert all(row["figures"][f"s {name}"] > 0 for name in ("a step", "reading alone", "arithmetic alone"))
    assert not list(tmp_path.iterdir())
