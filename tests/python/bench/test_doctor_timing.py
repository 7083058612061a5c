"""The timings of `tinsmith doctor --report`, at tiny sizes. No time is asserted."""

import contextlib
import dataclasses

import pytest
import torch

from tinsmith.audit import mps_audit
from tinsmith.backends import use_backend
from tinsmith.bench import attention, experts, gradients, linear_attention, measuring, ops, optimizer, quantized
from tinsmith.cli import main
from tinsmith.doctor import Context, timing
from tinsmith.doctor.self_tests import OPS
from tinsmith.native import routing

from support.runners import CPU


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    shapes = [(64, 128), (128, 64)]
    short = [
        dataclasses.replace(each, queries=min(each.queries, 40), keys=40, sample=each.sample and 9)
        for each in attention._SMALL
    ]
    sizes = {
        attention: {"_SMALL": short},
        experts: {"_WIDTH": 64, "_EXPERT_WIDTH": 32, "_CHOICES": 2, "_SIZES": {"cpu": (9, 4)}},
        gradients: {"LAYER": shapes},
        linear_attention: {"_LENGTHS": {"cpu": (9,)}, "_WIDTH": 8},
        ops: {"_workloads": lambda _: [(16, torch.bfloat16)], "_LENGTH": 8, "_VOCAB_SIZE": 50}
        | dict.fromkeys(("_WIDTH", "_MLP_WIDTH", "_HEAD_WIDTH", "_LOSS_WIDTH"), 32),
        optimizer: {"LAYER": shapes, "_MATRICES": shapes, "_LAYERS": 1},
        quantized: {"_SHAPE": (256, 64)},
    }
    for module, values in sizes.items():
        monkeypatch.setattr(module, "copy_bytes_per_millisecond", lambda _: 1e6, raising=False)
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(timing, "place_under_test", lambda: routing.CPU)
    torch.manual_seed(0)


def test_every_kernel_is_timed_beside_torch(monkeypatch, tmp_path):
    context, timed = Context(main, tmp_path), set()

    def seconds(action, _device):
        before = {op.name: CPU.launches(op.name) for op in OPS}
        action()
        timed.update(name for name, count in before.items() if CPU.launches(name) > count)
        return 1.0

    monkeypatch.setattr(measuring, "seconds", seconds)
    for part in timing.parts(context):
        for table in timing.measure(context, *part.arguments) if part.name != "timing machine" else ():
            assert all("milliseconds" in row for row in table["rows"]), table
            is_ours = {row["name"].startswith("tinsmith") and "torch" not in row["name"] for row in table["rows"]}
            assert is_ours == {True, False}, table
    timed.add("warpgroup_matmul")  # a CPU lacks it; on Hopper it takes the rows of NF4 experts
    assert timed == {op.name for op in OPS}, "give the kernel a row in a benchmark, and that a line in doctor/timing.py"


def test_a_wrong_result_without_a_backward_pass_fails_the_part(monkeypatch, tmp_path):
    monkeypatch.setattr(gradients, "accumulate", lambda total, residual, term: total.add_(term, alpha=2))
    norm, sums = timing.measure(Context(main, tmp_path), "gradients")
    assert "failure" not in norm
    assert "wrong: off by 50%" in sums["failure"]


@pytest.mark.parametrize("name", ["experts", "gradients", "kv_cache"])
def test_a_timing_passes_the_mps_audit(monkeypatch, tmp_path, name):
    monkeypatch.setitem(experts._SIZES, "mps", experts._SIZES["cpu"])
    monkeypatch.setattr(ops, "peaks", lambda _: contextlib.nullcontext(measuring.Peaks(on_host=True)))
    monkeypatch.setattr(measuring, "seconds", lambda action, _device: 1.0)
    monkeypatch.setattr(timing, "on_the_kernels", lambda: use_backend("torch"))
    with mps_audit() as report:
        monkeypatch.setattr(timing, "place_under_test", lambda: routing.Place(torch.device("mps")))
        tables = list(timing.measure(Context(main, tmp_path), name))
    assert not report.findings, report
    assert all("milliseconds" in row for table in tables for row in table["rows"]), tables
