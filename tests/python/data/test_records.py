"""Every field that belongs to an example is in it, or the file is refused; and bad records are counted."""

import json

import numpy as np
import openpyxl
import pandas
import pytest

QUESTION, ANSWER = CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"metal": "tin"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CONTEXT = [{"role": "user", "content": "p", "weight": 0}, {"role": "assistant", "content": "b", "weight": 0}]


def pair(prompt, completion="a"):
    return {"prompt": prompt, "completion": completion}


def lines(*records):
    return "\n".join(each if isinstance(each, str) else json.dumps(each) for each in records)


@pytest.mark.parametrize(
    ("record", "read"),
    [
        ({"instruction": "q", "output": "a", "history": [["p", "b"]]}, {"messages": CONTEXT + CHAT}),
        ({"query": "q", "response": "a", "history": json.dumps(CONTEXT)}, {"messages": CONTEXT + CHAT}),
        ({"instruction": "q", "output": "a", "history": []}, pair("q")),
        ({"instruction": "Solve", "question": "2+2", "answer": "a"}, pair("Solve\n\n2+2")),
        ({"instruction": "Sum up", "text": "Tin is soft", "output": "a"}, pair("Sum up\n\nTin is soft")),
        ({"instruction": "Sum up", "text": "### Sum up\n### a", "output": "a"}, pair("Sum up")),
        ({"prompt": "Solve 2+2", "question": "2+2", "answer": "a"}, pair("Solve 2+2")),
        ({"question": "q", "choices": ["tin", 7], "answer": "B"}, pair("q\n\nA. tin\nB. 7", "B")),
        ({"question": "q", "options": {"x": "tin"}, "answer": "x"}, pair("q\n\nx. tin", "x")),
        ({"question": "q", "choices": {"label": ["1"], "text": ["tin"]}, "answer": 1}, pair("q\n\n1. tin", "1")),
        ({"question": "q", "option_a": "tin", "option_b": "lead", "answer": "A"}, pair("q\n\nA. tin\nB. lead", "A")),
        (
            {"question": "q", "reasoning": "r", "answer": "a"},
            {"messages": [QUESTION, ANSWER | {"reasoning_content": "r"}]},
        ),
        ({"question": "q", "reasoning": True, "answer": "a", "label": None}, pair("q")),
        ({"messages": [QUESTION], "response": "a"}, {"messages": CHAT}),
        ({"messages": CHAT, "prompt": "q", "response": "a"}, {"messages": CHAT}),
        ({"instruction": "i", "input": "x", "output": "a", "prompt": "Task: i, x"}, pair("i\n\nx")),
        ({"question": "q", "passage": "q? a.", "answer": "a"}, pair("q\n\nq? a.")),
        ({"prompt": "q", "options": {"temperature": 0.7}, "response": "a"}, pair("q")),
        ({"question": "q", "options": ["A) x", "B) y"], "answer": "A"}, pair("q\n\nA) x\nB) y", "A")),
        ({"question": "q", "choices": "['tin' \"it's\"]", "answer": 17}, pair("q\n\nA. tin\nB. it's", "17")),
        ({"question": "q", "a": 1, "b": 2, "answer": 1}, pair("q", "1")),
        ({"messages": CHAT, "instruction": "q", "images": []}, {"messages": CHAT}),
        ({"prompt": "q", "completion": CHAT}, {"messages": CHAT}),
        ({"prompt": "q", "completion": CHAT[1:]}, {"messages": CHAT}),
        ({"messages": [{"type": "human", "content": "q"}, {"type": "ai", "content": "a"}]}, {"messages": CHAT}),
        ({"speaker": "Hamlet", "text": "t"}, {"text": "t"}),
    ],
)
def test_a_field_that_belongs_to_the_example_is_in_it(dump, record, read):
    assert dump("a.jsonl", json.dumps(record)) == [read]


@pytest.mark.parametrize(
    ("messages", "read"),
    [
        ([{"role": "assistant", "content": [{"type": "text", "value": "a"}]}], [ANSWER]),
        ([ANSWER | {"label": False}, ANSWER], [ANSWER | {"weight": 0}, ANSWER]),
        ([{"role": "assistant", "toolCalls": [{"name": "weigh", "args": {"metal": "tin"}}]}], [CALLING]),
        (
            [ANSWER | {"channel": "analysis", "content": "r"}, ANSWER | {"channel": "final"}],
            [ANSWER | {"reasoning_content": "r"}],
        ),
        ([ANSWER | {"train": False}, ANSWER], [ANSWER | {"weight": 0}, ANSWER]),
        ([{"from": "gpt", "value": "a"}, {"from": "function_call", "value": json.dumps(CALL)}], [CALLING | ANSWER]),
        ([{"role": "assistant", "tool_calls": json.dumps([CALL["function"]])}], [CALLING]),
        (
            [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "weigh", "arguments": '{"metal": "tin"}'},
                {"type": "function_call_output", "call_id": "c", "output": {"grams": 4}},
            ],
            [
                CALLING | {"reasoning_content": "r", "tool_calls": [CALL | {"id": "c"}]},
                {"role": "tool", "tool_call_id": "c", "content": '{"grams": 4}'},
            ],
        ),
    ],
)
def test_messages_of_other_dialects(dump, messages, read):
    assert dump("a.jsonl", json.dumps({"messages": [QUESTION, *messages]})) == [{"messages": [QUESTION, *read]}]


@pytest.mark.parametrize(
    ("record", "options", "words"),
    [
        ({"messages": CHAT, "label": True}, "", 'preference data ("label" marks each answer as good or bad)'),
        (pair("q") | {"label": "False"}, "--prompt-field prompt --completion-field completion", "preference data"),
        ({"conversations": CHAT, "chosen": ANSWER, "rejected": ANSWER}, "", 'it has "chosen" and "rejected"'),
        ({"input": {"messages": []}, "preferred_output": [], "non_preferred_output": []}, "", "preference data"),
        (pair("q") | {"label": 0}, "", "to leave it out, add --prompt-field prompt --completion-field completion"),
        ({"question": "q", "response_chosen": "a", "response_rejected": "b", "text": "t"}, "", "preference data"),
        ({"messages": CHAT, "context": "Tin is soft."}, "", 'would see only "messages"; write it into one of the'),
        (pair("q") | {"document": "Tin."}, "", '"document" belongs to the example'),
        ({"text": "q", "choices": ["a"], "answer": "a"}, "", '"choices" belongs to the example'),
        ({"sender": "customer", "text": "q"}, "", "this is a single message"),
        ({"message_id": "a", "parent_id": None, "role": "prompter", "text": "q"}, "", "this is a single message"),
    ],
)
def test_data_of_another_kind_is_refused_by_name_and_never_skipped(dump, record, options, words):
    assert words in dump.refusal("a.jsonl", lines(pair("q"), record), f"{options} --skip-bad-records --objective sft")


def test_named_fields_take_the_good_half_of_preferences(dump):
    record = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert dump("a.jsonl", json.dumps(record), "--prompt-field prompt --completion-field chosen") == [pair("q")]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"question": "q", "choices": ["tin", "lead"], "answer": 1}, "from 0 or from 1"),
        ({"messages": [QUESTION, {"from": "function_call", "value": "weigh(tin)"}]}, "in the calls of message 2"),
        (
            {"messages": [QUESTION, {"role": "assistant", "function_call": {"name": "f", "arguments": "[1]"}}]},
            "an object",
        ),
        ({"question": "q", "choices": ["3", "1"], "answer": 1.0}, "from 0 or from 1"),
        ({"messages": [QUESTION, {"role": "assistant", "tool_calls": [{"name": "f", "with": {}}]}]}, 'no "arguments"'),
        ({"prompt": [QUESTION], "context": "c", "completion": "a"}, 'messages, to which "context" cannot be added'),
        ({"messages": [CALLING | {"role": "user"}, ANSWER]}, "only the assistant's may have"),
    ],
)
def test_what_is_ambiguous_is_refused(dump, record, words):
    assert words in dump.refusal("a.jsonl", json.dumps(record))


GOOD = [pair(f"q{number}") for number in range(4)]
BAD_LINES = ['{"prompt": "q", "completion": "a"', "{'prompt': 1}", "oops", '{"prompt": ["a"], "completion": "a"}']


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.jsonl", lines(*(each for both in zip(GOOD, BAD_LINES, strict=True) for each in both)), [2, 4, 6, 8]),
        ("a.jsonl", lines(BAD_LINES[0], *GOOD, BAD_LINES[0][:-2]), [1, 6]),
        ("a.json", json.dumps([GOOD[0], pair("X"), *GOOD[1:]], indent=2).replace('"X"', "X"), [7]),
        ("a.csv", "prompt,completion\nq0,a\nx\nq1,a\nq2,a\nx,y,z\nq3,a", [3, 6]),
    ],
    ids=["lines", "first and last", "array", "table"],
)
def test_bad_records_are_counted_and_can_be_skipped(dump, name, content, places):
    refusal = dump.refusal(name, content)
    assert all(f"line {place}" in refusal for place in places)
    assert f". {len(places)} " in refusal
    assert "add --skip-bad-records" in refusal
    assert dump(name, None, "--skip-bad-records") == GOOD
    assert f"skipped {len(places)} bad record" in dump.notes


def test_no_part_of_a_bad_record_is_taken_for_a_record(dump):
    broken = '{"prompt": "q", "completion": "Write\n{"text": "inner"}\nso"}'
    assert "line 2: not valid JSON" in dump.refusal("a.jsonl", lines(GOOD[0], broken, GOOD[1]), "--skip-bad-records")


def test_an_answer_beside_whole_messages_and_a_record_of_no_weight_are_said_to_be_left_out(dump):
    assert dump("a.jsonl", lines({"messages": CHAT, "response": "b"}, pair("q") | {"weight": 0})) == [
        {"messages": CHAT}
    ]
    assert 'not trained on: "response"' in dump.notes
    assert 'skipped 1 whose "weight" is 0 (line 2)' in dump.notes


def test_the_nulls_that_a_table_has_added_to_a_call_are_dropped(dump):
    padded = CALLING | {
        "tool_calls": [CALL | {"function": {"name": "weigh", "arguments": {"metal": "tin", "n": None}}}]
    }
    tool = {"name": "weigh", "inputSchema": {"properties": {"metal": {}, "n": None}}}
    (found,) = dump("a.jsonl", json.dumps({"messages": [QUESTION | {"tool_calls": None}, padded], "tools": [tool]}))
    assert found["messages"] == [QUESTION, CALLING]
    assert found["tools"] == [
        {"type": "function", "function": {"name": "weigh", "parameters": {"properties": {"metal": {}}}}}
    ]
    assert dump("a.jsonl", json.dumps({"messages": [QUESTION, padded]})) == [{"messages": [QUESTION, padded]}]


def test_of_thousands_of_bad_records_the_first_few_are_named(dump):
    refusal = dump.refusal("a.jsonl", lines(GOOD[0], *["7"] * 3000))
    assert "(also lines 3, 4, 5, 6). 3,000 are bad" in refusal
    assert "At least 1,000 are bad, and none is good" in dump.refusal("a.jsonl", lines(*["7"] * 3000))
    assert "none is good" in dump.refusal("a.jsonl", None, "--skip-bad-records")


@pytest.mark.parametrize("kind", [list, np.array])
def test_messages_as_pandas_writes_them(dump, kind):
    messages = [QUESTION | {"content": 'it\'s "} {"\narray(x)'}, CALLING | {"name": None}]
    held = [messages[0], messages[1] | {"tool_calls": kind([CALL])}]
    pandas.DataFrame({"messages": [kind(held)]}).to_csv("a.csv")
    assert dump("a.csv") == [{"messages": [messages[0], CALLING]}]


def test_a_workbook(dump):
    book = openpyxl.Workbook()
    for row in (["Our answers"], [], ["Question", "Answer"], ["007", 12], ["a\nb", 0.1], [], [" c", True], ["d"]):
        book.active.append(row)
    book.create_sheet("empty")
    book.save("a.xlsx")
    assert dump("a.xlsx") == [pair("007", "12"), pair("a\nb", "0.1"), pair(" c", "TRUE")]
    assert 'skipped 1 whose "Answer" is empty (row 8)' in dump.notes
    other = book.create_sheet("More")
    other["C3"], other["C4"], other["C6"], other["D6"] = "text", "t", "x", "stray"
    book.save("a.xlsx")
    assert '["Sheet", "More"]; choose one with --data-split' in dump.refusal("a.xlsx")
    assert "a.xlsx, row 6: the row has" in dump.refusal("a.xlsx", None, "--data-split more")
