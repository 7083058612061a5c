import json

import pytest
import torch

from tinsmith.cli import main
from tinsmith.doctor import self_tests
from tinsmith.native import library, routing
from tinsmith.optim.self_test import SQUARE_SUM


@pytest.fixture(autouse=True)
def _one_quick_op(monkeypatch):
    monkeypatch.setattr(self_tests, "OPS", (SQUARE_SUM,))


def entry_of(report, runner):
    return next(each for each in report["devices"] if each["device"].startswith(runner.device.type))


def test_the_report_names_versions_devices_and_back_ends(runner, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TINSMITH_OTHER_DIR", str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    text = capsys.readouterr().out
    report = json.loads(text)
    assert str(tmp_path) not in text
    assert torch.__version__.startswith(report["versions"]["torch"])
    device = entry_of(report, runner)
    assert device["usable_bytes"] > 2**30
    expected = "emulator" if runner.backend == "emulator" else runner.counted_as or "portable"
    assert device["ops"]["square_sum"]["backend"] == expected
    assert device["ops"]["square_sum"]["passed"] == (0 if runner.name in ("cpu", "portable") else 3)


def test_a_failing_kernel_is_reported_with_its_log(gpu_runner, capsys):
    library.ops()._replace_source("square_sum_fp16", "int broken(no_such_type x) { return 0; }")
    try:
        assert main(["doctor"]) == 1
    finally:
        library.ops()._replace_source("square_sum_fp16", "")
        routing.forget_verdicts()
    text = capsys.readouterr().out
    assert "portable  2 of 3 self-tests passed" in text
    assert "failed: torch.float16" in text
    assert "square_sum_fp16" in text or "no_such_type" in text
