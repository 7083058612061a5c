from tinsmith.bench import quantized


def test_each_scheme_is_checked_and_timed(bench, monkeypatch):
    monkeypatch.setattr(quantized, "_SHAPE", (256, 64))
    monkeypatch.setattr(quantized, "copy_bytes_per_millisecond", lambda _: 1e6)
    rows = [row for table in bench("quantized") for row in table["rows"] if "tinsmith" in row["name"]]
    assert len(rows) == 11
    assert all(row["milliseconds"] for row in rows)
