from tinsmith.bench import models, streaming
from tinsmith.nn.weight_stream import WeightStream


def test_each_streamed_step_is_timed_between_two_readings(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "_SMALL", models.Workload("tiny", 2, 16))
    monkeypatch.setattr(streaming, "in_subprocess", lambda function, *given: function(*given))
    events, read, refilling = [], streaming._read, WeightStream._refilling
    monkeypatch.setattr(streaming, "_read", lambda stream: [events.append("("), read(stream), events.append(")")])
    monkeypatch.setattr(WeightStream, "_refilling", lambda *given: events.append("r") or refilling(*given))
    (table,) = bench("streaming", "--steps", 2)
    (row,) = table["rows"]
    assert all(row["figures"][f"s {name}"] > 0 for name in ("a step", "reading alone", "arithmetic alone")), row
    assert "".join(events) == "(rrr)rr(rr)rr(rr)"  # a layer stays on the device at each turn
    assert not list(tmp_path.iterdir())
