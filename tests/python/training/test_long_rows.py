"""With no --seq-len, an example is cut only where the model or the memory cannot hold it, and then hardly."""

import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.cli import main
from tinsmith.language.task import LanguageTask
from tinsmith.language.workload import RunBatches
from tinsmith.training.task import Passes

from support.runners import DEVICES
from support.runs import assert_refused, losses, metrics, weights
from support.tiny_model import save_tiny_model


def write_pairs(lengths):
    pairs = ({"prompt": str(number), "completion": "tin " * (length // 4)} for number, length in enumerate(lengths))
    Path("long.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return "long.jsonl"


@pytest.fixture
def long_model():
    return save_tiny_model("long", max_position_embeddings=4096)


@pytest.fixture
def peak_of(only_tensors, long_model, capsys):
    def plan(*options):
        words = [
            "--model",
            long_model,
            "--device",
            "cpu",
            "--activation-checkpointing",
            "on",
            "--dtype",
            "fp32",
            *options,
        ]
        assert main(["plan", "--json", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)["peak_bytes"]

    return plan


@pytest.fixture
def pass_sizes(monkeypatch):
    sizes, real = [], LanguageTask._summed_loss
    monkeypatch.setattr(
        LanguageTask, "_summed_loss", lambda task, batch: sizes.append(batch.inputs.size) or real(task, batch)
    )
    return sizes


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_of_long_rows_takes_several_passes_and_learns_the_same(
    finetune, long_model, peak_of, pass_sizes, device
):
    data = ["--model", long_model, "--data", write_pairs([1500, 1400, 100, 80]), "--device", device]
    data += ["--optimizer", "sgd", "--dtype", "fp32", "--steps", 2]
    assert finetune(*data, "--out", "whole")[0] == 0
    assert len(pass_sizes) == 2
    assert metrics("whole")[0]["tokens"] > 3080
    limit = sum(peak_of("--seq-len", 1536, "--batch-size", rows, "--device", device) for rows in (1, 2)) / 2
    status, _, stderr = finetune(*data, "--memory-limit", f"{limit / 2**20:.2f}MB")
    assert status == 0
    assert "passes of up to 1,536 tokens" in stderr
    assert "truncated" not in stderr
    assert len(pass_sizes[2:]) == 6
    assert max(pass_sizes[2:]) <= 1536
    assert losses() == pytest.approx(losses("whole"), rel=1e-5)
    torch.testing.assert_close(weights(), weights("whole"))


@pytest.fixture
def planned_sizes(monkeypatch):
    """The tokens of the dry run, by the rows in a pass."""
    sizes, real = {}, RunBatches.fullest

    def fullest(batches, count, length, **options):
        found = real(batches, count, length, **options)
        sizes[count] = found.tokens
        return found

    monkeypatch.setattr(RunBatches, "fullest", fullest)
    return sizes


def test_the_plan_is_for_the_fullest_batch_that_the_run_takes(finetune, long_model, pass_sizes, planned_sizes):
    data = write_pairs([200, *range(40, 120, 4)])
    assert finetune("--model", long_model, "--data", data, "--batch-size", 8, "--steps", 2, "--held-out", 0)[0] == 0
    assert planned_sizes[8] == max(pass_sizes)


def test_a_pass_of_many_short_rows_is_no_larger_than_planned(finetune, long_model, peak_of, pass_sizes):
    """A pass is limited by its tokens, so it holds far more short rows than it would long ones."""
    limit = f"{peak_of('--seq-len', 512, '--batch-size', 3, '--grad-accum', 2) / 2**20:.2f}MB"
    options = ["--model", long_model, "--data", write_pairs([500] + [56] * 63), "--dtype", "fp32", "--held-out", 0]
    assert finetune(*options, "--batch-size", 64, "--steps", 1, "--memory-limit", limit)[0] == 0
    assert max(pass_sizes) <= 3 * 512


def test_an_example_that_memory_cannot_hold_is_cut_only_if_little_is_lost(finetune, long_model, peak_of):
    size = peak_of("--seq-len", 1100, "--batch-size", 1, "--grad-accum", 2)
    limit = ("--model", long_model, "--dtype", "fp32", "--memory-limit", f"{size / 2**20:.2f}MB")
    result = finetune(*limit, "--data", write_pairs([3000, 100]))
    assert_refused(result, "of the answers' tokens lie past the 1,024 tokens of a row that fit")
    assert "--seq-len 1024 cuts them all the same" in result[2]
    status, _, stderr = finetune(*limit, "--data", write_pairs([1200] + [900] * 28), "--steps", 1, "--out", "other")
    assert status == 0
    assert re.search(r"truncated 1 to the 1,024 tokens of a row that fit in .* \(line 1\)", stderr)


def test_a_row_is_cut_alike_if_only_a_resumed_run_reaches_it(finetune, long_model, peak_of, pass_sizes):
    size = peak_of("--seq-len", 1100, "--batch-size", 1)
    options = ["--model", long_model, "--dtype", "fp32", "--memory-limit", f"{size / 2**20:.2f}MB", "--batch-size", 1]
    status, _, stderr = finetune(*options, "--data", write_pairs([1200] + [900] * 28), "--held-out", 0, "--steps", 1)
    assert (status, pass_sizes[0] < 1024) == (0, True)
    assert "truncated 1 to the 1,024 tokens" in stderr


@pytest.mark.usefixtures("no_dry_run")
def test_a_run_stops_if_the_models_positions_lose_over_a_hundredth(finetune):
    result = finetune("--data", write_pairs([200, 40]))
    assert_refused(result, "of the answers' tokens lie past the model's 128 positions")
    assert "give --seq-len 128" in result[2]
    assert finetune("--data", "long.jsonl", "--seq-len", 128)[0] == 0
    assert finetune("--data", write_pairs([112] + [100] * 20), "--out", "other", "--steps", 1)[0] == 0


@given(
    widths=st.lists(st.integers(1, 100), min_size=1, max_size=12),
    most=st.integers(100, 500),
    processes=st.integers(1, 3),
)
def test_passes_take_every_row_once_within_each_processs_limit(widths, most, processes):
    passes = Passes(most, lambda row, _: widths[row], processes).of(range(len(widths)))
    assert sorted(row for each in passes for row in each) == list(range(len(widths)))
    assert all(len(each[::processes]) * max(widths[row] for row in each) <= most for each in passes)
