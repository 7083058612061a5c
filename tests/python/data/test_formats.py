"""Files as people save and type them give the clean file's records, or a message with the file and the line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.data.readers import files

PAIRS = [{"prompt": "Tin, or lead?", "completion": 'Say "tin"'}, {"prompt": "007", "completion": "NA\nnull\u2028é"}]
LINES = [json.dumps(pair) for pair in PAIRS]
ROWS = [pair.values() for pair in PAIRS]
PRETTY = json.dumps(PAIRS, indent=2)
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
SYSTEM = {"role": "system", "content": "s"}
TOO_LARGE = 17 << 20


def table(header=("prompt", "completion"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "array.json": PRETTY,
    "array.jsonl": json.dumps(PAIRS),
    "one after another.json": "\n".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "wrapped.json": json.dumps({"version": [1, {}], "data": PAIRS, "by": "a model"}, indent=2),
    "commas.jsonl": ",\n".join(line[:-1] + ",}" for line in LINES) + ",",
    "from a chat.json": f"```json\n// today\n{PRETTY}\n```",
    "zipped.jsonl.gz": gzip.compress(LINES[0].encode() + b"\n") + gzip.compress(LINES[1].encode()),
    "zipped in secret.csv": gzip.compress(table().encode()),
    "a.jsonl.xz": lzma.compress(PRETTY.encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.zst": pyarrow.compress(PRETTY.encode(), "zstd", asbytes=True),
    "unzipped by a browser.json.gz": PRETTY,
    "comments.json": PRETTY.replace('",\n', '", // it\'s "so"\n/* and\n] */').replace("\n  }", ",\n  }"),
    "hashes.jsonl": "\n".join(f"# it's\n{line}" for line in LINES),
    "plurals.csv": table(("Questions", "Answers")),
    "misnamed.csv": "\n".join(LINES),
    "odd blanks.jsonl": "\n\f\n\u2028\n\u3000\n".join(LINES),
    "plain.CSV": table(),
    "semicolons.csv": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "old mac.csv": table().replace("\r\n", "\r"),
    "from excel.txt": table(delimiter="\t").encode("utf-16"),
    "marked.csv": "\ufeffsep=;\r\n" + table(delimiter=";"),
    "titled.csv": '"Shop" report,\n# Exported: today, by a model\n,\nDetails,Values\n' + table(),
    "other case.csv": table((" Prompt", "COMPLETION ")),
    "empty rows.csv": table(lineterminator=",\n   \n,,\n"),
    "other headers.csv": table(rows=[PAIRS[0].values()]) + table(("Prompt", "Completion"), [PAIRS[1].values()]),
    "markdown.csv": table(delimiter="|").replace("\r\n", "\n:--|---\n", 1),
    "joined.csv": "\ufeff".join(table(rows=[pair.values()]) for pair in PAIRS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_records(dump, name):
    assert dump(name, SAVED[name]) == PAIRS


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 11])
def test_json_is_the_same_wherever_its_chunks_end(dump, monkeypatch, size):
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", size)
    for name in ("comments.json", "wrapped.json", "from a chat.json", "commas.jsonl"):
        assert dump(name, SAVED[name]) == PAIRS
    assert dump("a.json", '[{"text": "a,] // b\t/* c */",},' + "]") == [{"text": "a,] // b\t/* c */"}]


@pytest.mark.parametrize(
    ("record", "options", "read"),
    [
        ("just text", "", {"text": "just text"}),
        ({"Text": 12, "id": 1}, "", {"text": "12"}),
        ({"instruction": "i", "input": "", "output": "o", "text": "t"}, "", {"prompt": "i", "completion": "o"}),
        ({"instruction": "i", "context": "c", "response": "o"}, "", {"prompt": "i\n\nc", "completion": "o"}),
        ({"question": "q", "answer": True}, "", {"prompt": "q", "completion": "true"}),
        ({"System Prompt": "s", "input": "q", "target": "a"}, "", {"messages": [SYSTEM, *CHAT]}),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "GPT", "value": "a"}]}, "", {"messages": CHAT}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "", {"messages": [CHAT[0] | {"weight": 0}, CHAT[1]]}),
        ({"messages": json.dumps(CHAT), "tools": '[{"a": 1}]'}, "", {"messages": CHAT, "tools": [{"a": 1}]}),
        ({"conversations": [{"messages": CHAT}]}, "", {"messages": CHAT}),
        ({"system": [{"type": "text", "text": "s"}], "messages": CHAT}, "", {"messages": [SYSTEM, *CHAT]}),
        ({"system": "s", "messages": [SYSTEM, *CHAT]}, "", {"messages": [SYSTEM, *CHAT]}),
        ({"system": "r", "messages": [SYSTEM, *CHAT]}, "", {"messages": [SYSTEM | {"content": "r\n\ns"}, *CHAT]}),
        ({"system": {"os": "linux"}, "messages": CHAT}, "", {"messages": CHAT}),
        ({"prompt": "", "completion": None, "text": "t"}, "", {"text": "t"}),
        ({"messages": None, "text": "t"}, "", {"text": "t"}),
        ({"examples": PAIRS, "text": "t"}, "", {"text": "t"}),
        ({"body": "b", "text": "t"}, "--text-field BODY", {"text": "b"}),
        ({"log": CHAT}, "--messages-field log", {"messages": CHAT}),
        (
            {"a": "1", "b": "2", "c": "3"},
            "--prompt-field b,a --completion-field c",
            {"prompt": "2\n\n1", "completion": "3"},
        ),
    ],
)
def test_each_kind_of_record(dump, record, options, read):
    assert dump("data.jsonl", json.dumps(record), options) == [read]


def test_nothing_is_passed_over_in_silence(dump):
    assert dump("a.csv", "Report\ntext,category\na,x\n,y\n") == [{"text": "a"}]
    assert 'not trained on: "category". To have the model answer with it, add --prompt-field text' in dump.notes
    assert "passed over on 1 of the lines: what stands above the header (line 1)" in dump.notes
    assert 'skipped 1 whose "text" is empty (line 4)' in dump.notes
    assert dump("a.csv", None, "--prompt-field text --completion-field category")[0] == {
        "prompt": "a",
        "completion": "x",
    }
    assert 'kept 1 whose "text" is empty (line 4)' in dump.notes

    whole = {"instruction": "i", "input": "x", "output": "o"}
    records = [whole, whole, {"input": "x", "output": "o"}, whole | {"output": None}]
    assert len(dump("a.jsonl", "\n".join(map(json.dumps, records)))) == 3
    assert 'read 1 as prompts from "input", answers from "output" (line 3)' in dump.notes
    assert 'skipped 1 whose "output" is empty (line 4)' in dump.notes

    dump("a.jsonl", json.dumps({"messages": [CHAT[0] | {"mood": "calm"}, CHAT[1]]}))
    assert 'may use or ignore: "mood"' in dump.notes

    assert dump("a.jsonl", '{"text": "lost", "text": 1.10}') == [{"text": "1.10"}]
    assert "all but the last value of a repeated name (line 1)" in dump.notes

    assert dump("task.json", json.dumps({"canary": "never train", "examples": PAIRS})) == PAIRS
    assert "a benchmark" in dump.notes


def test_a_prompt_without_its_answer_is_not_trained_on_as_text(dump):
    content = "instruction,output,text\nq,a,### q a\nr,,### r\n"
    assert dump("a.csv", content) == [{"prompt": "q", "completion": "a"}]
    assert 'skipped 1 whose "output" is empty (line 3)' in dump.notes


def test_spaces_that_a_cell_loses_are_named(dump):
    found = dump("a.csv", 'prompt,completion\na," b"\nc, "d"\ne, f\n')
    assert [each["completion"] for each in found] == [" b", "d", "f"]
    assert "spaces around a cell, which double quotes would keep (line 4)" in dump.notes


def test_doubtful_quotes_are_named(dump):
    assert dump("a.csv", 'text,n\n"say "tin" now",1\n') == [{"text": '"say "tin" now"'}]
    assert 'as those inside it are not written as "" (line 2)' in dump.notes
    assert len(dump("a.tsv", 'text\tn\n"Tin\t1\nlead\t2\n5"\t3\n"two\nlines"\t4\n')) == 2
    assert "warning: in 1 of the rows, quotes join lines that look like rows of their own" in dump.notes


def test_a_message_keeps_a_number_as_typed(dump):
    (found,) = dump("a.jsonl", json.dumps({"messages": CHAT}).replace('"a"', "1.10"))
    assert found["messages"][1]["content"] == "1.10"


@pytest.mark.parametrize("header", [("text",), ("id", "text")])
@pytest.mark.parametrize("filler", ["", "x" * 300_000], ids=["short", "past the search"])
def test_a_table_inside_a_cell_is_not_the_header(dump, header, filler):
    text = f"See:\n| Input | Output |\nquestion,answer\n{filler}."
    assert dump("a.csv", table(header, [("1", text)[-len(header) :]])) == [{"text": text}]


def test_a_title_may_be_a_fields_name(dump):
    assert dump("a.csv", "Messages\n\ntext,category\na,x\n") == [{"text": "a"}]
    assert dump("a.csv", "text\nQuestion, he said\n") == [{"text": "Question, he said"}]


def test_a_text_file_is_a_table_only_with_a_header_and_a_row(dump):
    assert dump("a.txt", "text\tcategory\r\na\tx\r\n".encode("utf-16")) == [{"text": "a"}]
    for prose in ("Question;Answer\nAn essay\n", "Text\none, two\n"):
        assert dump("a.txt", prose) == [{"text": prose}]
    assert "add --data-format text" in dump.refusal("a.txt", "Input,Output\nOne, two, three\n")


def test_a_single_column_needs_no_quotes(dump):
    assert dump("a.csv", 'text\none, two; three\n"Tin" he said\n') == [
        {"text": "one, two; three"},
        {"text": '"Tin" he said'},
    ]


def test_a_list_is_chosen_by_its_split(dump):
    splits = json.dumps({"train": PAIRS[:1], "test": PAIRS[1:]})
    assert 'both "train" and "test"' in dump.refusal("a.json", splits)
    assert dump("a.json", splits, "--data-split test") == PAIRS[1:]
    assert "no list of records named" in dump.refusal("a.json", splits, "--data-split dev")


def test_a_named_encoding_and_delimiter(dump):
    saved = "text:n\nfine:1\ncafé, €2:2\n".encode("cp1252")
    assert "a.csv, line 3: byte 0xe9" in dump.refusal("a.csv", saved)
    assert "a.csv, line 3: the bytes are not valid ascii" in dump.refusal("a.csv", saved, "--encoding ascii")
    assert dump("a.csv", saved, "--encoding cp1252 --delimiter :")[1] == {"text": "café, €2"}


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd, e,f\n', "", "a.csv, line 4: the row has 3 cells"),
        ("a.csv", "prompt,completion,\nd, e,f\n", "", "a.csv, line 2: the row has 3 cells"),
        ("a.csv", "prompt,completion\nbroken\nline,c\n", "", "a.csv, line 2: the row has 1 cell"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "", "a.csv, line 3: a cell opens with a quote"),
        ("a.csv", 'prompt,completion\n"c,d\ne,"f"\n', "", "a.csv, line 2: the quoted cell"),
        ("a.csv", "prompt,completion\na,b\ncompletion,prompt\n", "", "a.csv, line 3: the header is repeated with"),
        ("a.jsonl", '"{""text"": ""a""}"', "", "a.jsonl, line 1: not valid JSON: its quotes are doubled"),
        ("a.json", json.dumps(PRETTY), "", "a.json, line 1: the record is a string that holds JSON"),
        ("a.jsonl", '["q", "a"]\n["r", "b"]', "", "a.jsonl, line 2: here is a second list of strings"),
        ("a.json", PRETTY, "--data-split test", "leave out --data-split"),
        ("a.csv", "text,Text\na,b\n", "", "a.csv, line 1: two columns"),
        ("a.csv", "hello,there\nwhat,text\nis,it\n", "", 'a.csv, line 2: the fields are ["hello", "there"]'),
        ("a.csv", "\n", "", "a.csv is empty"),
        ("a.csv", "Q,A\nq,a\n", "", "a repeated header, in any letter case (line 2)"),
        ("a.csv", "prompt,completion\n", "", "nothing but a header"),
        ("a.csv", "messages\n[{'role': user}]\n", "", 'line 2: inside "messages"'),
        ("a.csv", table(), "--text-field body", 'no field "body", only ["prompt", "completion"]'),
        ("a.json", PRETTY[:-2], "", "a.json, line 1: not valid JSON: the bracket"),
        ("a.json", PRETTY.replace('"007",', '"007"'), "", "a.json, line 8: not valid JSON (column 5)"),
        ("a.json.gz", gzip.compress(PRETTY.encode(), mtime=0)[:-9], "", "cut short"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "", 'orient="records"'),
        ("a.jsonl", '{"messages": [{},\n{}\n{}', "", "the record opens on line 1"),
        ("a.docx", b"PK\x03\x04", "", "export it as CSV"),
        ("a.xlsx", b"PK\x03\x04", "", "not a whole workbook"),
        ("a.txt", "{\\rtf1 text}", "", "rich text"),
        ("a.txt", "prose", "--text-field body", "--text-field does not apply"),
        ("a.txt", "prose", "--prompt-field q", "go together"),
        ("a.txt", "prose", "--encoding hex", "--encoding hex is unknown"),
        ("a.csv", "text\na", "--delimiter ab", "one ASCII character"),
        ("a.txt", "prose", "--show 1", "give --model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_mistake_is_named(dump, name, content, options, words):
    assert words in dump.refusal(name, content, options)


@pytest.mark.parametrize(
    ("name", "start", "filler", "words"),
    [
        ("a.jsonl.gz", '{"text": "a"}\n{"text": "', "x", "line 2: the record is larger than the limit of 16 MiB"),
        (
            "a.json.gz",
            '{"messages": [',
            json.dumps({"role": "user", "content": "x" * 999}) + ",",
            "line 1: the record is larger",
        ),
        ("a.json.gz", '{"text": [', "0,", "line 1: the record is larger"),
        ("a.json.gz", "", "[", "line 1: the record is nested too deeply"),
        ("a.csv.gz", 'text\n"', "x\n", "line 2: the record is larger than the limit of 16 MiB; close the quote"),
        ("a.csv.gz", "text,n\n", ",", "line 2: the record is larger"),
    ],
    ids=["string", "messages", "values", "nesting", "cell", "cells"],
)
def test_a_record_past_a_limit_is_refused_before_the_rest_is_read(dump, name, start, filler, words):
    content = start + filler * (TOO_LARGE // len(filler))
    assert words in dump.refusal(name, gzip.compress(content.encode(), 1) + b"never reached")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", json.dumps({"text": "a", "n": [0] * 1_000_001}), "more than the limit of 1000000 values"),
        ("a.json", '{"text": "a", "n": ' + "[" * 101 + "]" * 101 + "}", "nested too deeply"),
        ("a.json", json.dumps({"text": "é" * (9 << 20)}, ensure_ascii=False), "larger than the limit"),
        ("a.csv", "text,n\n" + "," * 16_384, "line 2: the row has more than the limit"),
    ],
    ids=["values", "nesting", "bytes", "cells"],
)
def test_a_limit_holds_for_a_whole_record_and_cannot_be_skipped(dump, name, content, words):
    assert words in dump.refusal(name, content, "--skip-bad-records")


def test_neither_a_wrapper_nor_a_line_of_text_is_a_record(dump):
    records = [{"text": "x" * (TOO_LARGE // 2)}] * 2
    assert dump("a.json", json.dumps({"rows": records})) == records
    assert dump("a.txt", "é" * (TOO_LARGE // 2)) == [{"text": "é" * (TOO_LARGE // 2)}]


CELLS = st.text(' ,;\t\n"\\aé\u2028🍵', max_size=8).map(lambda cell: f"<{cell}>")


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_a_table_is_read_as_the_csv_module_wrote_it(dump, rows, delimiter):
    assert [tuple(record.values()) for record in dump("a.csv", table(rows=rows, delimiter=delimiter))] == rows


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(value=VALUES, indent=st.sampled_from([None, 1]), escaped=st.booleans())
def test_json_is_read_as_the_json_module_wrote_it(dump, monkeypatch, value, indent, escaped):
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 37)
    records = [{"messages": CHAT, "tools": [{"value": value}]}] * 40
    assert dump("a.json", json.dumps(records, indent=indent, ensure_ascii=escaped)) == records


def test_a_pipe_is_read_once(dump):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=(PRETTY,), daemon=True).start()
    assert dump("pipe") == PAIRS
