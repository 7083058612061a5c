import codecs
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.data.readers.small_files import read_text
from tinsmith.data.records.types import Conversation, Passage
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError

MESSAGES = [{"role": "user", "content": "Un café\u2028ou 茶?"}, {"role": "assistant", "content": "Thé\x85 🍵"}]
RECORD = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
TEXT = "First line, café\n\n  indented\u2028茶\n"


def read(folder, content, name="data.jsonl"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record for _, record in read_source(path).entries()]


def record(*messages, **fields):
    return json.dumps({"messages": messages, **fields})


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_encodings_and_line_endings_give_the_clean_result(tmp_path, mark, encoding, ending):
    def saved(text):
        return mark + text.replace("\n", ending).encode(encoding)

    assert read(tmp_path, saved(TEXT), "book.txt")[0].text == TEXT
    read(tmp_path, saved(f"{RECORD}\n\n  \n{RECORD}"))
    entries = read_source(tmp_path / "data.jsonl").entries()
    assert [(line, each.messages) for (_, line), each in entries] == [(1, MESSAGES), (4, MESSAGES)]


def test_files_joined_with_their_marks(tmp_path):
    assert len(read(tmp_path, f"\ufeff{RECORD}\n" * 2)) == 2


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ({" Role": "Assistant ", "CONTENT": "Yes"}, "Yes"),
        ({"role": "assistant", "content": [{"type": "text", "text": "Y"}, "es"]}, "Yes"),
        ({"role": "assistant", "content": {"type": "text", "text": "Yes"}}, "Yes"),
        ({"role": "assistant", "content": 42}, "42"),
        ({"role": "assistant", "content": "Yes", "name": None, "tool_calls": None}, "Yes"),
        ({"role": "assistant", "content": "x" * 1_000_000}, "x" * 1_000_000),
    ],
    ids=["letter case", "parts", "one part", "number", "null columns", "very long"],
)
def test_messages_come_out_in_one_form(tmp_path, message, content):
    assert read(tmp_path, record(MESSAGES[0], message))[0].messages[1:] == [{"role": "assistant", "content": content}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (RECORD[:-1], "not valid JSON .*column"),
        ("[", "never closed"),
        (json.dumps(MESSAGES), "a single message"),
        (str({"messages": MESSAGES}), "quotes"),
        ('{"text": "a\\qb"}', "no known escape"),
        ('{"text": "a', "string is not closed"),
        ('{"text": None}', "None is Python"),
        ('{"text": "a "b" c"}', "a quote inside a string"),
        ('{"text": ["a"]}', "not text"),
        ("7", "must be an object"),
        ('{"prompt": "a", "reply": "b"}', r'\["prompt", "reply"\], with no .*--completion-field'),
        ('{"messages": "hello"}', "must be a list"),
        (record("hello"), "message 1 must be an object"),
        (record(MESSAGES[0], {"role": "Ann", "content": "a"}), 'message 2 has the "role" "Ann"'),
        (record({"role": "user", "content": None}), 'no "content"'),
        (record({"role": "user", "content": [{"type": "video", "url": "a.mp4"}]}), "not text"),
        (record({"role": "assistant", "content": "a", "weight": 0.5}), '"weight" 0.5'),
        (record(*MESSAGES, tools="none"), '"tools" must be a list'),
        (record({"role": "user", "content": "\ud83d"}), "half of a character"),
        pytest.param('{"messages": ' + "[" * 200_000, "nested too deeply", id="deep"),
        (RECORD.encode().replace("é".encode(), b"\xe9"), "0xe9 is not valid UTF-8"),
        (b"\0\0\0", "zero byte"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    line = line if isinstance(line, bytes) else line.encode()
    with pytest.raises(UsageError, match=rf"data\.jsonl, line 3: .*{cause}"):
        read(tmp_path, f"{RECORD}\r\n\r\n".encode() + line + f"\r\n{RECORD}".encode())


def test_the_error_of_a_bad_record_keeps_its_cause_and_remedy(tmp_path):
    with pytest.raises(UsageError) as caught:
        read(tmp_path, RECORD + '\n{"text": ["a"]}')
    assert str(caught.value.cause).endswith('line 2: "text" holds ["a"], which is not text')
    assert caught.value.setting == "text_field"
    assert caught.value.remedy.settings[-1] == "skip_bad_records"


def test_only_data_is_offered_another_encoding(tmp_path):
    with pytest.raises(UsageError, match="--encoding cp1252"):
        read(tmp_path, b"caf\xe9", "a.txt")
    with pytest.raises(UsageError, match=r"a\.txt, line 1: byte 0xe9 .*; save the file as UTF-8 text$"):
        read_text(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("chat.JSONL", RECORD, Conversation),
        ("chat.jsonl.txt", RECORD, Conversation),
        ("notes", "{braces} open this text", Passage),
        ("essay.txt", "Input, output, and the rest\nof it", Passage),
        ("play.md", "[Enter the tinsmith]", Passage),
    ],
)
def test_kind_of_file(tmp_path, name, content, kind):
    assert isinstance(read(tmp_path, content, name)[0], kind)


def test_unusable_paths_are_refused(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        read_source(tmp_path / "absent.csv")
    with pytest.raises(UsageError, match="is a folder"):
        read_source(tmp_path)
    with pytest.raises(UsageError, match="cannot read"):
        read_source(tmp_path / ("long" * 100 + ".csv"))
    with pytest.raises(UsageError, match="is empty"):
        read(tmp_path, "\ufeff \n", "blank.txt")
    with pytest.raises(UsageError, match=r"cannot train on a \.html file"):
        read(tmp_path, "<p>a</p>", "page.html")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(content=st.text(), escaped=st.booleans())
def test_any_content_is_read_back_unchanged(tmp_path_factory, content, escaped):
    messages = [{"role": "user", "content": content}, MESSAGES[1]]
    source = read(tmp_path_factory.getbasetemp(), json.dumps({"messages": messages}, ensure_ascii=escaped))
    assert source[0].messages == messages


@settings(derandomize=True, deadline=None, max_examples=150)
@given(start=st.integers(0, len(RECORD)), length=st.integers(0, 12), damage=st.binary(max_size=4))
def test_a_damaged_record_is_read_or_refused_by_line(tmp_path_factory, start, length, damage):
    whole = RECORD.encode()
    try:
        outcome = read(tmp_path_factory.getbasetemp(), b"\n" + whole[:start] + damage + whole[start + length :])
    except UsageError as error:
        outcome = error
    assert re.search(r"\bline \d|is empty", str(outcome)) if isinstance(outcome, UsageError) else len(outcome) == 1
