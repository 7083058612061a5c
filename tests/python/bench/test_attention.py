"""The benchmark's plumbing, at a tiny size. No time is asserted."""

import dataclasses
import json

from tinsmith.bench import attention as bench
from tinsmith.cli import main


def test_each_contender_is_checked_and_then_timed(monkeypatch, capsys):
    def tiny(workload):
        return dataclasses.replace(workload, queries=min(workload.queries, 40), keys=40, sample=workload.sample and 9)

    monkeypatch.setattr(bench, "_SMALL", [*map(tiny, bench._SMALL)])
    monkeypatch.setattr(bench, "copy_bytes_per_millisecond", lambda _: 1e6)
    monkeypatch.setattr(bench, "attention", lambda q, k, v, real=bench.attention, **masks: real(q, k, v))
    assert main(["bench", "attention", "--device", "cpu", "--json"]) == 0
    *masked, decoding = (json.loads(line)["rows"] for line in capsys.readouterr().out.splitlines())
    assert all(row["milliseconds"] and row["floor_milliseconds"] for row in decoding)
    for rows in masked:  # here Tinsmith has been made to forget its masks
        assert [row["name"] for row in rows if row["milliseconds"]] == ["torch's choice", "stored scores"]
        assert [row["note"].split()[0] for row in rows[:2]] == ["wrong:", "wrong:"]
