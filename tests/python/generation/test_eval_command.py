import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.replay.tape import Tape

from support.runners import DEVICES
from support.tiny_model import save_tiny_model

TEXT = "".join(f"Pot {number} is tinned à la main.\n" for number in range(9))
# Model-written.
METALS = ("tin", "copper", "iron", "zinc", "lead", "brass")
ITEMS = [
    {"question": f"Which is {metal}?", "choices": [METALS[(place + step) % 6] for step in (1, 0, 3)], "answer": 1}
    for place, metal in enumerate(METALS * 2)
]


@pytest.fixture
def scores(command):
    Path("text.txt").write_text(TEXT, encoding="utf-8")

    def run(*options):
        status, out, err = command("eval", "--json", *options)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def task_file(command, monkeypatch, tmp_path):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("tasks").mkdir()
    Path("items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    task = {
        "task": "metals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    }
    Path("tasks/metals.yaml").write_text(yaml.safe_dump(task))
    return "tasks/metals.yaml"


@torch.no_grad()
def plain_perplexity(folder, length):
    """The definition in docs/eval.md."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[0]
    total = 0.0
    for start in range(0, len(tokens) - 1, length):
        window = tokens[start : start + length + 1].clone()
        if tokens[0] == tokenizer.bos_token_id:
            window[0] = tokens[0]
        total += cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="sum").item()
    return math.exp(total / (len(tokens) - 1)), len(tokens) - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["chat_model", "text_model"])
@pytest.mark.parametrize(("length", "options"), [(128, ()), (37, ("--seq-len", 37, "--batch-size", 3))])
def test_perplexity_equals_plain_transformers(scores, request, model, length, options, device):
    folder = request.getfixturevalue(model)
    found = scores("--model", folder, "--data", "text.txt", "--device", device, *options)
    perplexity, count = plain_perplexity(folder, length)
    assert (found["perplexity"], found["tokens"]) == (pytest.approx(perplexity, rel=1e-4), count)
    assert (found["seq_len"], found["base"]) == (length, None)


def test_only_the_answers_of_conversations_are_scored(scores, chat_model):
    turns = [{"role": "user", "content": "Which metal?"}, {"role": "assistant", "content": "tin"}]
    Path("chat.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 20)
    assert scores("--model", chat_model, "--data", "chat.jsonl")["tokens"] == 20 * (len("tin") + 1)


@pytest.mark.parametrize(("method", "quantize"), [("full", "none"), ("lora", "nf4"), ("lokr", "int8")])
def test_a_run_stands_beside_its_base_and_generates(command, scores, chat_model, method, quantize):
    training = ("--method", method, "--quantize", quantize, "--steps", 6, "--lr", 1e-2, "--dtype", "fp32")
    assert command("finetune", "--model", chat_model, "--data", "text.txt", "--out", "run", *training)[0] == 0
    run = scores("--model", "run", "--data", "text.txt")
    base = scores("--model", chat_model, "--data", "text.txt", "--quantize", quantize)
    assert run["base"]["perplexity"] == base["perplexity"] > run["perplexity"]
    assert scores("--model", "run", "--data", "text.txt", "--no-base") == run | {"base": None}

    heading, row, *_ = command("eval", "--model", "run", "--data", "text.txt")[1].splitlines()
    assert heading.split()[-3:] == ["(base)", "run", "change"]
    before, after = base["perplexity"], run["perplexity"]
    assert row.split() == ["text.txt", "perplexity", f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"]

    answers = [
        command("generate", "--model", each, "--raw", "--prompt", "Pot", "--max-new-tokens", 8, "--quantize", quantize)
        for each in ("run", chat_model)
    ]
    assert [status for status, *_ in answers] == [0, 0]
    assert answers[0][1] != answers[1][1]


def test_a_run_whose_base_is_gone_is_scored_alone(command, scores, chat_model):
    shutil.copytree(chat_model, "run/final")
    Path("run/summary.json").write_text(json.dumps({"settings": {"model": "./gone"}}))
    status, out, err = command("eval", "--model", "run", "--data", "text.txt")
    assert (status, "(base)" in out, "give --base" in err) == (0, False, True)
    assert scores("--model", "run", "--data", "text.txt", "--base", chat_model)["base"]["model"] == str(chat_model)


def test_a_local_task_scores_as_in_lm_eval(command, scores, chat_model, task_file, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds to list the packages
    manager = TaskManager(include_path="tasks", include_defaults=False)
    loading = {"pretrained": str(chat_model), "dtype": "float32"}
    outcome = lm_eval.simple_evaluate("hf", loading, ["metals"], num_fewshot=1, device="cpu", task_manager=manager)
    expected = outcome["results"]["metals"]
    for naming in ((task_file,), ("tasks", "--batch-size", 4), ("metals", "--include-path", "tasks")):
        found = scores("--model", chat_model, "--num-fewshot", 1, "--tasks", *naming)["tasks"]["metals"]
        for metric in ("acc", "acc_norm", "acc_stderr", "brier_score"):
            assert found[metric] == pytest.approx(expected[f"{metric},none"], rel=1e-4)

    both = ("--base", chat_model, "--tasks", task_file, "--num-fewshot", 1, "--data", "text.txt")
    out = command("eval", "--model", chat_model, *both)[1]
    figure = [f"{expected['acc,none']:.4f}", "+-", f"{expected['acc_stderr,none']:.4f}"]
    assert ["metals", "acc", *figure, *figure, "+0.0000"] in [line.split() for line in out.splitlines()]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("items.jsonl", "absent.jsonl", "cannot load the tasks"),
        ("task: metals", "task: [", "cannot load the tasks"),
        ("task: metals", "task: metals\nunsafe_code: true", "runs code"),
    ],
)
def test_a_faulty_task_is_named(command, chat_model, task_file, old, new, words):
    Path(task_file).write_text(Path(task_file).read_text().replace(old, new))
    status, out, err = command("eval", "--model", chat_model, "--tasks", task_file)
    assert (status, out, words in err) == (2, "", True)


@pytest.mark.parametrize("scored", [("--data", "text.txt", "--seq-len", 16), ("--tasks", "tasks")])
@pytest.mark.usefixtures("task_file")
def test_scoring_is_replayed_unless_that_is_turned_off_and_scores_the_same(scores, chat_model, monkeypatch, scored):
    replays, play = [], Tape.__call__
    monkeypatch.setattr(Tape, "__call__", lambda *both: replays.append(1) or play(*both))
    expected = scores("--model", chat_model, *scored, "--replay", "off")
    assert not replays
    assert scores("--model", chat_model, *scored) == expected
    assert len(replays) > 2


def test_scoring_passes_the_mps_audit(scores, chat_model, task_file, monkeypatch, capsys):
    options = ["--model", str(chat_model), "--data", "text.txt", "--tasks", task_file, "--limit", "3"]
    expected = scores(*options)
    monkeypatch.setattr("tinsmith.devices.device", lambda _: torch.device("mps"))
    with mps_audit() as report:
        assert main(["eval", "--json", *options]) == 0
    assert not report.findings, report
    found = json.loads(capsys.readouterr().out)
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert found["tasks"]["metals"]["brier_score"] == pytest.approx(
        expected["tasks"]["metals"]["brier_score"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "nothing to score"),
        (("--data", "absent.txt"), "absent.txt"),
        (("--data", "text.txt", "--seq-len", 129), "128 positions"),
        (("--data", "text.txt", "--limit", 3), "--limit is for --tasks"),
        (("--data", "text.txt", "--base", "./absent"), "given to --base"),
        (("--data", "text.txt", "--tasks", ""), "names no task"),
        (("--tasks", "absent.yaml"), "check --tasks"),
    ],
)
@pytest.mark.usefixtures("scores")
def test_a_mistake_is_named(command, chat_model, options, words):
    status, out, err = command("eval", "--model", chat_model, *options)
    assert (status, out, words in err) == (2, "", True)


@pytest.fixture
def only_local_tasks(task_file, monkeypatch):
    """Indexing lm-eval's own tasks takes seconds."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(
        "tinsmith.evaluation.tasks.TaskManager", lambda include_path, **_: TaskManager(None, include_path, False)
    )


def test_a_folder_with_no_task_is_named(command, chat_model, task_file, only_local_tasks):
    Path(task_file).rename("tasks/metals.yml")
    status, _, err = command("eval", "--model", chat_model, "--tasks", "tasks")
    assert (status, "the folder tasks has no task in a .yaml file" in err) == (2, True)


def test_a_mixture_that_trains_with_a_balancing_loss_does_a_writing_task(scores, task_file, only_local_tasks):
    save_tiny_model("mixture", "mixtral", output_router_logits=True)
    writing = {"task": "naming", "output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    writing |= {"include": "metals.yaml", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    Path("tasks/naming.yaml").write_text(yaml.safe_dump(writing))
    found = scores("--model", "mixture", "--tasks", "tasks/naming.yaml", "--batch-size", 4)["tasks"]
    assert found["naming"]["exact_match"] == 0


def test_a_group_with_a_writing_task_takes_the_plain_template(scores, text_model, task_file, only_local_tasks):
    writing = {"task": "naming", "output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    writing |= {"include": "metals.yaml", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    Path("tasks/naming.yaml").write_text(yaml.safe_dump(writing))
    group = {"group": "shop", "task": ["metals", "naming"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/shop.yaml").write_text(yaml.safe_dump(group))
    found = scores("--model", text_model, "--tasks", "tasks/shop.yaml", "--limit", 2, "--apply-chat-template")["tasks"]
    assert (found["shop"]["acc"], found["naming"]["exact_match"]) == (found["metals"]["acc"], 0)
