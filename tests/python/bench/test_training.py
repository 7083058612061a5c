"""The benchmarks that need a model, with tiny ones. No time is asserted."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

import tinsmith
from tinsmith.bench import data, decoding, generation, models, optimizer, plans, pretraining, step, whole_run
from tinsmith.cli.options import SAMPLE
from tinsmith.sizes import GIB

from support.published import traits
from support.tiny_model import save_tiny_model, tiny_model

TINY = models.Workload("tiny", 2, 16)


@pytest.fixture(autouse=True)
def in_subprocess(monkeypatch):
    """What was to have a process of its own runs here, and its arguments are listed."""
    calls = []
    monkeypatch.setattr(models, "_SMALL", [TINY])
    for module in (plans, step, whole_run):
        monkeypatch.setattr(
            module, "in_subprocess", lambda function, *given, **_: calls.append(given) or function(*given)
        )
    return calls


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", max_position_embeddings=512)


def rows_of(table):
    assert table["rows"], table["note"]
    return {row["name"]: row for row in table["rows"]}


def test_stacks_that_agree_are_timed_and_others_are_not(bench, monkeypatch, in_subprocess):
    def weaken_gradients(model, **_):
        model.model.norm.register_forward_hook(lambda _, __, output: (output + output.detach()) / 2)

    names = ["transformers + torch's AdamW", "tinsmith, 4-bit, in backward"]
    stacks = {name: step.FULL[name] for name in names}
    stacks |= {"absent": step.Stack("no_such_package"), "huge": step.Stack("transformers", bytes_per_parameter=1e9)}
    monkeypatch.setattr(step, "FULL", stacks)
    (table,) = bench("step", "--steps", 1)
    assert "Scaled down" in table["note"]
    plain, ours, absent, huge = table["rows"]
    assert list(ours["figures"]) == [*plain["figures"], "GiB planned"] == ["tokens/s", "GiB on the host", "GiB planned"]
    assert (absent["note"], huge["note"][:13]) == ("not installed (no_such_package)", "would not fit")
    assert in_subprocess == [(stacks[name],) for name in names]

    monkeypatch.setattr(tinsmith, "patch", weaken_gradients)
    ours = rows_of(*bench("step", "--steps", 1))[names[1]]
    assert (ours["milliseconds"], ours["note"]) == (None, "wrong: its gradient's norm is off by -50%")


def test_adapters_agree_at_their_first_step(bench):
    rows = rows_of(*bench("adapter_step", "--steps", 1, "--only", "fp32", "--only", "LoKr"))
    assert [row["note"] for row in rows.values()] == ["", ""]


@pytest.mark.parametrize(("name", "kind"), [("hybrid_step", "qwen3_5_text"), ("mixture_step", "qwen3_moe")])
def test_todays_models_are_loaded_from_files_and_leave_none(bench, monkeypatch, tmp_path, name, kind):
    monkeypatch.setattr(models.Workload, "config", lambda _: tiny_model(kind, **traits(kind)[1]).config)
    rows = rows_of(*bench(name, "--steps", 1, "--only", "tinsmith"))
    assert [(row["note"], list(row["figures"])[::2]) for row in rows.values()] == 4 * [
        ("", ["tokens/s", "GiB planned"])
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "memory", "expected"),
    [("cuda", 80, (4, 2048)), ("mps", 96, (1, 1024)), ("mps", 10.7, (2, 16)), ("cpu", 512, (2, 16))],
)
def test_the_workload_fits_the_device(monkeypatch, kind, memory, expected):
    monkeypatch.setattr(models, "usable_memory", lambda _: memory * GIB)
    workload, note = models.largest_that_fits(torch.device(kind), *models.LLAMA_1B)
    assert (workload.rows, workload.length) == expected
    assert bool(note) == (kind != "cuda")


def test_the_demo_s_step_has_the_plain_loop_s_loss(bench, model):
    rows = rows_of(*bench("demo_step", "--model", model, "--steps", 1))
    assert [bool(row["figures"]["tokens/s"]) for row in rows.values()] == [True] * 3


@pytest.mark.parametrize(("name", "last"), [("adapter_run", "export: in all"), ("offload_run", "resume: in all")])
def test_a_whole_run_reports_each_phase_and_leaves_nothing(bench, tmp_path, name, last):
    rows = rows_of(*bench(name))
    assert {"finetune: loading", "finetune: writing a checkpoint", "resume: restoring", last} <= set(rows)
    assert "GiB planned" in rows["finetune: in all"]["figures"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])  # with experts, and with stored buffers
def test_a_published_model_is_run_beside_its_plan(bench, monkeypatch, family):
    monkeypatch.setattr(models.Workload, "config", lambda _: tiny_model(traits(family)[0], **traits(family)[1]).config)
    monkeypatch.setattr(plans, "_ON_A_CPU", [("NF4", TINY, whole_run.QLORA)])
    (row,) = rows_of(*bench("plans")).values()
    assert list(row["figures"]) == ["GiB planned", "GiB on the host", "s", "GiB in all", "GiB planned in all"], row


def test_state_on_disk_is_checked_and_measured(bench, monkeypatch):
    monkeypatch.setattr(optimizer, "LAYER", [(64, 128), (64,)])
    assert all(row["figures"]["s"] for row in rows_of(*bench("offload")).values())


def test_both_generators_write_the_same_tokens(bench, monkeypatch):
    monkeypatch.setattr(generation, "_MODEL", models.Workload("tiny", 1, 64))
    monkeypatch.setattr(generation, "_CASES", [(torch.float32, 2, 8)])
    monkeypatch.setattr(generation, "_NEW_TOKENS", 4)
    assert all(row["figures"] for row in rows_of(*bench("generation")).values())


def test_each_way_of_decoding_is_replayed_and_checked(bench, monkeypatch):
    monkeypatch.setattr(decoding, "_MODEL", models.Workload("tiny", 1, 128, ("cpu",)))
    monkeypatch.setattr(decoding, "_NEW_TOKENS", 6)
    monkeypatch.setattr(decoding, "median_milliseconds", lambda *_: 1.0)
    tables = bench("decoding")
    rows = [
        row for table in tables for row in table["rows"] if row["name"] != "llama.cpp" or shutil.which("llama-bench")
    ]
    assert len(tables) == 2
    assert all(row["figures"] for row in rows), rows


def test_quantizing_hardly_moves_the_perplexity(bench, model):
    rows = rows_of(*bench("perplexity", "--model", model, "--data", SAMPLE, "--steps", 1))
    plain, int8, nf4 = (rows[name]["figures"] for name in ("unquantized", "tinsmith int8", "tinsmith nf4"))
    assert (round(int8["bits a weight"]), round(nf4["bits a weight"])) == (8, 4)
    assert plain["perplexity"] != nf4["perplexity"] == pytest.approx(plain["perplexity"], rel=0.02)


def test_pretraining_holds_each_optimizer_against_fp32(bench, monkeypatch):
    size = dataclasses.replace(pretraining._SMALL, width=64, layers=1, vocab_size=300, rows=2, length=16, files=9)
    monkeypatch.setattr(pretraining, "_SMALL", size)
    monkeypatch.setattr(pretraining, "_SEEDS", 2)
    monkeypatch.setattr(pretraining, "_HELD_OUT_BATCHES", 2)
    monkeypatch.setattr(pretraining, "_PACKAGES", Path(models.__file__).parent)
    *seeds, mean = map(rows_of, bench("pretraining", "--data", SAMPLE, "--steps", 10, "--only", "4-bit"))
    losses = [[row["figures"]["fine-tuned"] for row in rows.values()] for rows in seeds]
    assert losses[0] != losses[1]
    expected = sum(ours - reference for reference, ours in losses) / 2
    assert mean["tinsmith 4-bit, bf16"]["figures"]["fine-tuned"] == round(expected, 4) == pytest.approx(0, abs=0.02)


def test_the_memory_of_reading_is_the_command_s_own(bench, monkeypatch, model):
    monkeypatch.setattr(data, "_BYTES", 10**5)
    (row,) = rows_of(*bench("data", "--model", model, "--data", SAMPLE, "--only", "JSON array of 1")).values()
    assert 0 < row["figures"]["MiB"] < 100  # this process, with torch, has several times that
