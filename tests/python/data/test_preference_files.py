"""Every layout of preference data gives the same records, and their rows train on the answers alone."""

import csv
import io
import json

import pytest

from tinsmith.cli import main

from support.preferences import assistant, user, write_records
from support.tiny_model import save_tiny_model

BEFORE = [user("Name a metal."), assistant("Tin."), user("Its symbol?")]
SHARE_GPT = [{"from": "human" if each["role"] == "user" else "gpt", "value": each["content"]} for each in BEFORE]
TRANSCRIPT = "\n\nHuman: Name a metal.\n\nAssistant: Tin.\n\nHuman: Its symbol?\n\nAssistant:"
GOOD, BAD = assistant("Sn."), assistant("Ti.")
CONTEXT = [each | {"weight": 0} for each in BEFORE]
TEXTS = {"prompt": "Its symbol?", "chosen": "Sn.", "rejected": "Ti."}
CONVERSATIONS = {
    "trl, explicit": {"prompt": BEFORE, "chosen": [GOOD], "rejected": [BAD]},
    "trl, implicit": {"chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD]},
    "trl, both": {"prompt": BEFORE, "chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD]},
    "UltraFeedback": {
        "prompt": "Name a metal.",
        "chosen": [*BEFORE, GOOD],
        "rejected": [*BEFORE, BAD],
        "messages": [*BEFORE, GOOD],
        "score_chosen": 8,
    },
    "OpenAI": {"input": {"messages": BEFORE, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "LLaMA-Factory, ShareGPT": {
        "conversations": SHARE_GPT,
        "chosen": {"from": "gpt", "value": "Sn."},
        "rejected": {"from": "gpt", "value": "Ti."},
    },
    "LLaMA-Factory, Alpaca": {
        "instruction": "Its symbol?",
        "input": "",
        "history": [["Name a metal.", "Tin."]],
        "chosen": "Sn.",
        "rejected": "Ti.",
    },
    "hh-rlhf": {"chosen": f"{TRANSCRIPT} Sn.", "rejected": f"{TRANSCRIPT} Ti."},
    "hh-rlhf, with its prompt": {"prompt": TRANSCRIPT, "chosen": " Sn.", "rejected": " Ti."},
}


def lines(*records):
    return "".join(json.dumps(each) + "\n" for each in records)


def table(record):
    rows = io.StringIO()
    csv.writer(rows).writerows(
        [record, [each if isinstance(each, str) else json.dumps(each) for each in record.values()]]
    )
    return rows.getvalue()


@pytest.mark.parametrize("layout", CONVERSATIONS)
def test_a_pair_of_conversations(dump, layout):
    expected = [{"chosen": [*CONTEXT, GOOD], "rejected": [*CONTEXT, BAD]}]
    assert dump("a.jsonl", lines(CONVERSATIONS[layout])) == expected
    assert "1 pair" in dump.notes
    assert "the objective is dpo" in dump.notes
    assert 'not trained on: "input"' not in dump.notes
    if layout not in ("OpenAI", "LLaMA-Factory, ShareGPT"):  # whose cells would hold objects
        assert dump("a.csv", table(CONVERSATIONS[layout])) == expected


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (TEXTS, ""),
        ({"Question": "Its symbol?", "response_chosen": "Sn.", "response_rejected": "Ti.", "system": ""}, ""),
        (
            {"q": "Its symbol?", "best": "Sn.", "rejected": "Ti."},
            "--objective dpo --prompt-field q --completion-field best",
        ),
    ],
)
def test_a_pair_of_texts(dump, record, options):
    assert dump("a.jsonl", lines(record), options) == dump("a.csv", table(record), options) == [TEXTS]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": BEFORE, "completion": [BAD], "label": False}, ""),
        ({"messages": [*BEFORE, BAD], "label": "FALSE"}, ""),
        ({"conversations": [*SHARE_GPT, {"from": "gpt", "value": "Ti."}], "kto_tag": 0}, ""),
        ({"messages": [*BEFORE, BAD], "label": 0}, "--objective kto"),
    ],
)
def test_a_label_judges_only_the_last_answer(dump, record, options):
    (read,) = dump("a.jsonl", lines(record), options)
    assert read["label"] is False
    assert [each["content"] for each in read["messages"] if each.get("weight") != 0][-1:] == ["Ti."]
    assert read["messages"][1] == assistant("Tin.") | {"weight": 0}


@pytest.mark.parametrize(
    ("key", "good", "bad", "options"),
    [
        ("label", "up", "down", ""),
        ("feedback", "thumbs_up", "Thumbs down", ""),
        ("Rating", "\N{THUMBS UP SIGN}", "\N{THUMBS DOWN SIGN}", ""),
        ("thumbs_up", True, False, ""),
        ("rating", 1, -1, "--objective kto"),
        ("label", "yes", "no", "--objective kto"),
    ],
)
def test_a_log_of_thumbs_is_read_as_verdicts(dump, key, good, bad, options):
    log = lines(*({"prompt": "q", "response": "a", key: each} for each in (None, good, bad)))
    assert [each["label"] for each in dump("a.jsonl", log, options)] == [True, False]
    assert f'skipped 1 whose "{key}" is empty (line 1)' in dump.notes


def test_a_thumb_down_is_not_imitated_under_other_names(dump):
    log = lines(*({"asked": "q", "said": "a", "vote": each} for each in ("up", "down")))
    named = "--prompt-field asked --completion-field said"
    assert 'line 2: "vote" marks this answer as bad' in dump.refusal("a.jsonl", log, named)
    assert [each["label"] for each in dump("a.jsonl", log, f"{named} --objective kto")] == [True, False]


@pytest.mark.parametrize("extra", [{"rating": 1}, {"rating": "good"}, {"feedback": "Too long."}, {"thumbs_up": 12}])
def test_any_other_rating_is_no_verdict(dump, extra):
    plain = {"prompt": "q", "completion": "a"}
    assert dump("a.jsonl", lines(plain | extra)) == [plain]


@pytest.mark.parametrize(("good", "bad"), [(1, -1), ("positive", "Negative"), ("good", "bad"), (True, False)])
def test_an_answer_that_is_rated_as_bad_is_not_imitated_unasked(dump, good, bad):
    log = lines(*({"prompt": "q", "response": "a", "rating": each} for each in (good, bad)))
    assert 'line 2: "rating" marks this answer as bad' in dump.refusal("a.jsonl", log)
    assert [each["label"] for each in dump("a.jsonl", log, "--objective kto")] == [True, False]
    assert len(dump("a.jsonl", log, "--objective sft")) == 2
    assert dump("reviews.jsonl", lines({"text": "Dull.", "rating": bad})) == [{"text": "Dull."}]


def test_what_gives_no_verdict_is_skipped_by_name(dump):
    empty, parted = TEXTS | {"rejected": " "}, {"chosen": [*BEFORE, GOOD], "rejected": [user("Why?"), BAD]}
    assert dump("a.jsonl", lines(TEXTS | {"rejected": "Sn."}, empty, parted, TEXTS)) == [TEXTS]
    for words in ("are the same (line 1)", '"rejected" is empty (line 2)', "do not part at an answer (line 3)"):
        assert words in dump.notes
    rated = {"prompt": "q", "completion": "a", "label": True}
    assert dump("b.jsonl", lines(rated | {"label": None}, rated)) == [rated]
    assert 'skipped 1 whose "label" is empty (line 1)' in dump.notes


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "q", "completion": "a"}, "line 1: this is no preference data"),
        ({"prompt": "q", "chosen": "a"}, 'line 1: it has "chosen", and no "rejected"'),
        ({"chosen": "a", "rejected": "b"}, "line 1: there is no prompt"),
        (TEXTS | {"document": "Tin."}, '"document" belongs to the example'),
        ({"messages": [*BEFORE, GOOD], "chosen": "a", "rejected": "b"}, '"messages" ends with an answer'),
        ({"prompt": "q", "completion": "a", "kto_tag": "maybe"}, '"kto_tag" is "maybe"'),
    ],
)
def test_a_record_that_does_not_belong_is_named(dump, record, words):
    assert words in dump.refusal("a.jsonl", lines(record, TEXTS))


def test_the_rows_train_on_the_answers_alone(tmp_path, capsys):
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is brown."}
    cut = {"prompt": "q", "chosen": "a" * 200 + "b", "rejected": "a" * 200 + "c"}
    arguments = ["data", str(write_records("a.jsonl", [CONVERSATIONS["hh-rlhf"], implicit, cut])), "--show", "4"]
    arguments += ["--model", str(save_tiny_model(tmp_path))]
    assert main(arguments) == 0
    shown = capsys.readouterr().out
    prompt = r"<s><|start|>user\nName a metal.<|end|>\n<|start|>assistant\nTin.<|end|>\n<|start|>user\nIts symbol?"
    prompt += r"<|end|>\n<|start|>assistant\n"
    assert f"line 1:\n  good: {prompt}[[Sn.<|end|>]]\n  bad:  {prompt}[[Ti.<|end|>]]\n" in shown
    assert "line 2:\n  good: <s>The sky is[[ blue.</s>]]\n  bad:  <s>The sky is[[ brown.</s>]]\n" in shown
    assert "rows: 2 to train on" in shown  # cut to the model's positions, the last pair's answers are the same
    assert main([*arguments, "--objective", "kto"]) == 0
    assert "rows: 6 to train on" in capsys.readouterr().out
