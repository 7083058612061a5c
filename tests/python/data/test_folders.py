"""Which files of a folder are trained on, which are held out, and which are left."""

import json
from pathlib import Path

import pytest

from tinsmith.data.options import DataOptions
from tinsmith.data.readers.folders import files_in

PAIR = {"prompt": "q", "completion": "a"}


def test_a_folder(dump):
    contents = {"b/2.txt": "two", "1.md": "one", "3.jsonl": json.dumps(PAIR), "empty.txt": "", "README.md": "about"}
    for name, content in (contents | {".DS_Store": "\0", "._1.md": "\0", ".git/a": "\0", "a.png": "\0"}).items():
        Path("my data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my data", name).write_text(content)
    Path("my data/loop").symlink_to(".")
    assert dump("my data") == [{"text": "one"}, PAIR, {"text": "two"}]
    assert all(name in dump.notes for name in ("a.png", "README.md", "empty.txt", "loop"))
    Path("my data/b/4.jsonl").write_text("\n{")
    assert "my data/b/4.jsonl, line 2" in dump.refusal("my data")


def test_a_folders_test_split_is_not_trained_on(dump):
    dump("set/train-00.jsonl", json.dumps(PAIR))
    dump("set/test.jsonl", json.dumps({"data": [{"text": "t"}]}))
    assert dump("set") == [PAIR]
    assert "test.jsonl" in dump.notes
    assert dump("set", None, "--data-split test") == [{"text": "t"}]


@pytest.mark.parametrize(
    ("trained", "held_out", "left"),
    [
        (["training.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["train.jsonl.gz"], ["valid.jsonl"], ["Testing.JSONL"]),
        (["data/train_sft-00000-of-00002.parquet"], [], ["data/test_gen-00000-of-00001.parquet"]),
        (["train/a.txt", "train/the test.txt"], ["dev/b.txt"], ["test/the train.txt"]),
        (["my train set.csv"], ["my val set.csv"], ["my test set.csv"]),
        (["TrainData.json"], [], ["TestData.json"]),
        (["trainset"], ["valset"], ["testset"]),
        (["chats.jsonl"], ["validation.jsonl"], []),
        (["a test of will.txt", "the train ride.txt"], [], []),
        (["a_test_of_will.txt", "the_train_ride.txt"], [], []),
        (["test of will.txt", "train.txt"], [], []),
        (["dev.md", "notes.md", "test.md"], [], []),
        (["validation.jsonl"], [], []),
    ],
)
def test_a_name_marks_a_split_only_as_a_label(trained, held_out, left):
    for name in (*trained, *held_out, *left):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()
    found = files_in(Path("set"), DataOptions())[:2]
    assert [[path.relative_to("set").as_posix() for path in paths] for paths in found] == [trained, held_out]


def test_no_name_reaches_the_terminal_as_a_command(dump):
    dump("set/\x1b[2J.jsonl", json.dumps(PAIR | {"\x1b[2J\x9b": 1}))
    notes = dump.notes + dump.refusal("set/\x1b[1J.jsonl", "{")
    assert r"set/\x1b[1J.jsonl, line 1" in notes
    assert not {"\x1b", "\x9b"} & set(notes)
