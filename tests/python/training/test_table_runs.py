"""Runs, plans and generation with the embedding table left in the base's file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tinsmith.cli import main
from tinsmith.models import deferring
from tinsmith.models.published import published_config
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.sizes import GIB

from support import forks, shard_probes
from support.runs import after_step, assert_refused, assert_same_run, killed_after_step, losses, saved_steps
from support.tiny_model import tiny_model, tiny_tokenizer

OPTIONS = ["--model", "base", "--method", "lora", "--quantize", "nf4", "--steps", 3, "--save-minutes", 1e-9]


@pytest.fixture
def base(no_dry_run):
    """The chat template's tokens have never been learned, so their rows train too."""
    model = tiny_model(dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data[2:4] = 0
    model.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    os.utime(file := Path("base/model.safetensors"), (1, 1))  # a file's clock is coarse
    return file


@pytest.fixture
def on_disk(monkeypatch):
    """Once called, tiny tables stay on disk too. It returns the list of the lookups, and fails if one is filled."""

    def begin():
        lookups, gather = [], deferring._FileRows.__call__
        monkeypatch.setattr(deferring, "LEAST_TABLE_ELEMENTS", 0)
        monkeypatch.setattr(deferring._FileRows, "__call__", lambda *each: lookups.append(each) or gather(*each))
        monkeypatch.setattr(DeferredParameter, "fill", lambda *_: pytest.fail("the table was brought in"))
        return lookups

    return begin


def test_a_run_resumes_from_memory_and_ends_the_same_without_its_file(finetune, base, on_disk):
    assert "their rows train too" in finetune(*OPTIONS, "--out", "unbroken")[2]
    with killed_after_step(2):
        finetune(*OPTIONS)
    lookups = on_disk()
    with after_step(2, base.unlink):
        assert "resuming after step 1" in finetune(*OPTIONS, "--resume")[2]
    assert lookups
    assert_same_run("run", "unbroken")


def test_a_base_that_is_overwritten_stops_the_run_which_goes_on_once_it_is_restored(finetune, base, on_disk):
    finetune(*OPTIONS, "--out", "unbroken")
    shutil.copy(base, "kept")
    on_disk()
    with after_step(2, lambda: base.write_bytes(bytes(base.stat().st_size))):
        assert_refused(finetune(*OPTIONS), "model.safetensors has been written to")
    assert saved_steps() == [1, 2]
    shutil.copy("kept", base)
    assert finetune(*OPTIONS, "--resume")[0] == 0
    assert_same_run("run", "unbroken")


def test_replicas_leave_it_on_disk_too(finetune, base, chat_file):
    options = [*OPTIONS, "--data", chat_file, "--device", "cpu", "--dtype", "fp32", "--steps", 2]
    finetune(*options, "--out", "alone")
    statuses, outputs = forks.as_torchrun(2, [*options, "--out", "run"], shard_probes.keep_tables_on_disk)
    assert statuses == [0, 0], outputs
    assert losses() == pytest.approx(losses("alone"), rel=1e-4)


@pytest.mark.parametrize("words", ["generate --prompt tin --max-new-tokens 4", "eval --data {}"])
def test_generate_and_eval_say_the_same(base, on_disk, chat_file, capsys, words):
    def said():
        assert main([*words.format(chat_file).split(), "--model", "base", "--device", "cpu"]) == 0
        return capsys.readouterr().out

    expected, lookups = said(), on_disk()
    assert said() == expected != ""
    assert lookups


def planned(capsys, config, *options):
    config.save_pretrained("config")
    assert main(["plan", "--model", "config", "--batch-size", "1", "--mac", "1TB", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_plan_leaves_out_a_table_only_if_it_is_frozen_and_untied(capsys):
    def weights(tied, *options):
        config = tiny_model().config
        config.vocab_size, config.tie_word_embeddings = 1 << 17, tied
        return planned(capsys, config, "--seq-len", "8", *options)["weights_bytes"]

    assert weights(False) - weights(True) == 2 * 64 << 17
    assert weights(False, "--method", "lora") == weights(True, "--method", "lora") > weights(True)


@pytest.mark.parametrize(("name", "gib"), [("Gemma 4 12B", 10), ("Gemma 4 E4B", 9)])
def test_gemma_4_plans_within_its_bound(capsys, name, gib):
    options = "--seq-len 2048 --method lora --quantize nf4 --activation-checkpointing on"
    plan = planned(capsys, published_config(name), *options.split())
    assert plan["activations_bytes"] > 0
    assert plan["peak_bytes"] <= gib * GIB
