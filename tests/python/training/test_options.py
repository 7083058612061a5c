"""Configuration files, schedules, pretraining, and what a run reports."""

import json
import math
import re
import sys
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinsmith.cli import finetune as finetune_command
from tinsmith.cli import options as shared_options
from tinsmith.models.from_scratch import open_config
from tinsmith.runs.config import KINDS, options_of, read_config, settings_of, to_toml
from tinsmith.runs.settings import Settings
from tinsmith.training import signals
from tinsmith.training.loop import StepRecord
from tinsmith.training.progress import SlowdownWatch
from tinsmith.training.schedule import Schedule

from support.runs import after_step, assert_refused, assert_same_run, killed_after_step, losses, metrics

pytestmark = pytest.mark.usefixtures("no_dry_run")


def test_flags_win_over_the_file_and_the_saved_settings_repeat_the_run(command, model_folder, chat_file):
    lines = f"\ufeffmodel = '{model_folder}'\r\ndata = '{chat_file}'\nepochs = 3\nbatch-size = 2\nmax_grad_norm = 2\n"
    Path("run.toml").write_text(lines + "train_on = 'all'\nseed = 7")
    assert command("--config", "run.toml", "--out", "run", "--steps", 2, "--seed", 8, "--device", "cpu")[0] == 0
    saved = tomllib.loads(Path("run/settings.toml").read_text())
    assert saved.items() >= {"steps": 2, "seed": 8, "batch_size": 2, "lr": 2e-5, "train_on": "all"}.items()
    assert command("--config", "run/settings.toml", "--out", "again")[0] == 0
    assert_same_run("run", "again")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stepz = 3", "unknown key stepz; did you mean steps?"),
        ("[training]\nsteps = 3", "[training] is a section"),
        ("steps = '3'", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("target_layers = [1]", "a list of names"),
        ("seq-len = 3\nseq_len = 4", "sets seq_len twice"),
        ("\nmethod = lora", "line 2"),
        ("method = 'qlora'", "--method must be one of full, lora, lokr"),
        ("lr = 1" + "0" * 400, "--lr must be"),
        ("rank = 8", "--rank has no meaning with --method full"),
        ("method = 'lora'\nfactor = 8", "give --method lokr"),
        ("quantize = 'nf4'", "give --method lora or lokr"),
        ("min_lr = 0.5", "--min-lr must be from 0 to"),
        ("save_minutes = nan", "--save-minutes must be"),
        ("step_in_backward = 'on'\ngrad_accum = 2", "raise --batch-size instead"),
        (None, "cannot read run.toml"),
    ],
)
def test_mistakes_in_a_file(finetune, text, words):
    if text is not None:
        Path("run.toml").write_text(text)
    assert_refused(finetune("--config", "run.toml"), words)
    assert not Path("run").exists()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(name=st.text(min_size=1).filter(str.strip), rate=st.floats(1e-12, 1))
def test_settings_survive_their_file(name, rate):
    original = Settings(name, Path("a", name), method="lora", target_layers=(name, "b"), lr=rate, dora=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file").write_text(to_toml(options_of(original)), encoding="utf-8")
        assert settings_of(read_config(Path(folder, "file"))) == original


def test_every_setting_has_a_flag(command, capsys):
    with pytest.raises(SystemExit):
        command("--help")
    words = capsys.readouterr().out.replace(",", " ").split()
    assert [name for name in KINDS if f"--{name.replace('_', '-')}" not in words] == []


def test_with_no_options_it_trains_the_demos_model_on_the_sample(command, model_folder, monkeypatch):
    for module in (shared_options, finetune_command):
        monkeypatch.setattr(module, "DEFAULT_MODEL", "nobody/absent")
    monkeypatch.setattr(finetune_command, "FALLBACK_MODEL", str(model_folder))
    status, _, stderr = command("--steps", 1)
    assert status == 0
    assert "no --model was given" in stderr
    assert "no --data was given" in stderr
    assert command("--resume", "--steps", 2)[0] == 0
    assert len(metrics("runs/demo_sample-1")) == 2


def test_a_run_that_named_the_default_model_and_has_no_checkpoint_keeps_it(
    finetune, command, model_folder, monkeypatch
):
    monkeypatch.setattr(finetune_command, "DEFAULT_MODEL", str(model_folder))
    with killed_after_step(1):
        finetune("--steps", 2)
    status, _, stderr = command("--resume", "--out", "run")
    assert (status, "has no checkpoint" in stderr) == (0, True)
    assert "no --model was given" not in stderr


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "min_lr": 0.0}, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"min_lr": 0.2}, [0.5, 1, 0.6 + 0.2 * math.sqrt(2), 0.6, 0.6 - 0.2 * math.sqrt(2), 0.2]),
    ],
)
def test_schedules(options, rates):
    schedule = Schedule(Settings("model", Path("data"), lr=1.0, steps=6, warmup_steps=2, **options), 4)
    assert [schedule.learning_rate(step) for step in range(1, 7)] == pytest.approx(rates)


def test_accumulating_four_batches_of_one_is_one_batch_of_four(finetune):
    options = ("--lr", 1e-3, "--dtype", "fp32", "--state-bits", 32, "--train-on", "all")
    finetune(*options, "--batch-size", 4)
    finetune(*options, "--batch-size", 1, "--grad-accum", 4, "--out", "accumulated")
    for whole, accumulated in zip(metrics(), metrics("accumulated"), strict=True):
        for name in ("loss", "grad_norm"):
            assert accumulated[name] == pytest.approx(whole[name], rel=1e-5)


def test_periodic_held_out_loss_in_the_log_and_on_tensorboard(finetune):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with killed_after_step(4):
        finetune("--steps", 6, "--lr", 1e-3, "--eval-every", 2, "--save-every", 3, "--tensorboard")
    finetune("--resume")
    scores = {record["step"]: record["held_out_loss"] for record in metrics() if "held_out_loss" in record}
    assert list(scores) == [2, 4, 6]
    assert scores[2] > scores[4] > scores[6] == json.loads(Path("run/summary.json").read_text())["held_out_loss_after"]
    assert all(record["seconds"] > 0 < record["memory_bytes"] and record["swap_bytes"] >= 0 for record in metrics())
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses())
    assert [event.step for event in board.Scalars("held_out_loss")] == [0, 2, 4, 6]


def test_tensorboard_is_an_extra(finetune, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert_refused(finetune("--tensorboard"), "tinsmith[tensorboard]")


@pytest.mark.parametrize(
    ("seconds", "warned"),
    [
        ([1] * 20 + [30] + [1] * 40, []),
        ([5] * 3 + [1, 1.4] * 30, []),
        ([1] * 20 + [2] * 60, ["from 100 to 50 tokens/s: look for other busy programs"]),
        ([1] * 20 + [4] * 20 + [1] * 20 + [4] * 20, ["from 100 to 25 tokens/s"] * 2),
    ],
    ids=["a hiccup", "a slow start and noise", "for good", "twice"],
)
def test_only_a_lasting_slowdown_gets_a_warning(seconds, warned):
    watch = SlowdownWatch()
    records = (StepRecord(1, 1, 1, 1, 1, False, 100, 100 / each, 0, 0, each) for each in seconds)
    for warning, words in zip(filter(None, map(watch.warning, records)), warned, strict=True):
        assert words in warning


@pytest.mark.parametrize(
    ("gib", "warned"),
    [
        ([3, 3, 3.1, 3.2], []),
        ([3, 4, 4.5, 5], ["1.0 GiB", "2.0 GiB"]),
        ([3, 1, 1, 1.5], ["512 MiB"]),
    ],
    ids=["what was there before", "from the loading on", "after it has shrunk"],
)
def test_growing_swap_gets_a_warning_at_once(finetune, monkeypatch, gib, warned):
    used = iter(gib)  # before the run, and after each step
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(used=next(used) * 2**30))
    assert re.findall(r"swap has grown by (.*?),", finetune("--steps", 3)[2]) == warned


def test_idle_sleep_is_held_off_for_as_long_as_the_run_lasts(finetune, monkeypatch):
    monkeypatch.setattr(signals, "_inhibitor", lambda: ["sh", "-c", '"$0"; touch released'])
    during = []
    with after_step(1, lambda: during.append(Path("released").exists())):
        finetune("--steps", 1)
    assert (during, Path("released").exists()) == ([False], True)
    monkeypatch.setattr(signals, "_inhibitor", lambda: ["./not-installed"])
    assert finetune("--resume")[0] == 0


def test_a_mac_is_kept_awake_by_caffeinate(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert signals._inhibitor() == ["caffeinate", "-i"]


def test_pretraining_from_a_bare_config_gives_a_model_that_transformers_runs(command):
    Path("tiny.json").write_text('{"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1}')
    Path("book.txt").write_text("étain, " * 200)
    options = ["--data", "book.txt", "--out", "run", "--steps", 30, "--lr", 1e-2, "--seq-len", 32]
    assert command("--from-scratch", "--model", "tiny.json", *options)[0] == 0
    assert losses()[0] == pytest.approx(math.log(259), abs=0.3)
    model, tokenizer = (kind.from_pretrained("run/final") for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokens = model.generate(**tokenizer("étain", return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(tokens[0]) == "<s>étain, étain"


def test_the_config_to_pretrain(model_folder):
    default, named = open_config(None), open_config(str(model_folder))
    assert (default.config.model_type, default.vocab_size, len(default.tokenizer)) == ("llama", 259, 259)
    assert named.tokenizer.chat_template
    assert named.config.hidden_size == 64


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"dim": 288}', "a Llama has no dim"),
        ('{"model_type": "mine"}', "knows no model_type 'mine'"),
        ('{"model_type": "t5"}', "not a causal language model"),
        ('{"vocab_size": 50}', "only 50 embeddings"),
        ('{"hidden_size": 50}', "tiny.json"),
        ("{", "tiny.json"),
    ],
)
def test_mistakes_in_a_config_to_pretrain(finetune, text, words):
    Path("tiny.json").write_text(text)
    assert_refused(finetune("--from-scratch", "--model", "tiny.json"), words)
