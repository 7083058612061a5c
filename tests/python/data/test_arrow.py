import gzip
import sys
from pathlib import Path

import pytest

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

ROWS = [{"question": f"q{number}", "answer": number} for number in range(150)]
PAIRS = [{"prompt": f"q{number}", "completion": str(number)} for number in range(150)]


def saved(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=100)
    return Path("a.parquet").read_bytes()


def test_parquet_under_any_name_and_zipped(dump):
    content = saved(ROWS)
    assert dump("a.parquet") == dump("b.parquet.gz", gzip.compress(content)) == dump("part-0", content) == PAIRS


def test_a_struct_has_nulls_for_the_fields_that_a_message_lacks(dump):
    messages = [{"role": "user", "content": "q", "name": "n"}, {"role": "assistant", "content": "a"}]
    assert dump("a.parquet", saved([{"messages": messages}])) == [{"messages": messages}]


def test_mistakes_name_the_row(dump):
    assert len(dump("a.parquet", saved([*ROWS, {"question": None, "answer": 1}]))) == 150
    assert 'skipped 1 whose "question" is null (row 151)' in dump.notes
    assert "a.parquet, row 2: the record is larger" in dump.refusal(
        "a.parquet", saved([{"text": "a"}, {"text": "x" * (17 << 20)}])
    )
    assert "not a whole Parquet file" in dump.refusal("a.parquet", saved(ROWS)[:-20])


@pytest.mark.parametrize(("module", "name", "content"), [("pyarrow", "a.parquet", b"x"), ("datasets", "a/b", None)])
def test_a_missing_extra_is_named(dump, monkeypatch, module, name, content):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'tinsmith[data]'" in dump.refusal(name, content)


@pytest.fixture
def requests(monkeypatch):
    """Stands in for the Hub, with one data set, and lists what is asked of it."""
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["tin", "lead"]))
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    asked = []

    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        if name != "owner/metals":
            raise datasets.exceptions.DatasetNotFoundError("no such\ndata set")
        return rows

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return asked


def test_a_hub_data_set(dump, requests):
    assert dump("owner/metals") == [{"text": text} for text in "abc"]
    pairs = dump(
        "owner/metals", None, "--data-subset en --data-split test --prompt-field text --completion-field label"
    )
    assert pairs == [{"prompt": "a", "completion": "lead"}, {"prompt": "b", "completion": "tin"}]
    assert "(row 3)" in dump.notes
    assert requests == [("owner/metals", None, "train"), ("owner/metals", "en", "test")]
    assert "cannot be loaded from the Hub: no such data set" in dump.refusal("owner/other")


@pytest.mark.parametrize("name", ["absent", "absent/a.jsonl", "here/absent", "a/b/c"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(dump, requests, name):
    Path("here").mkdir()
    assert "does not exist; check the path" in dump.refusal(name)
    assert not requests


def test_each_call_keeps_its_own_keys(dump):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {
            "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        }

    records = [calling(metal="tin"), calling(size={"grams": 4})]
    assert dump("a.parquet", saved(records)) == records


def test_a_narrow_float_is_read_as_it_was_typed(dump):
    parquet.write_table(pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], "float32")}), "a.parquet")
    assert dump("a.parquet") == [{"prompt": "q", "completion": "0.1"}]


def test_a_folder_that_datasets_saved(dump):
    datasets = pytest.importorskip("datasets")
    train, test = (datasets.Dataset.from_list(rows) for rows in (ROWS[:100], ROWS[100:]))
    train.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"answer": -1})  # which leaves its cache in the folder
    datasets.DatasetDict(train=train, test=test).save_to_disk("both")
    assert dump("one") == dump("both") == PAIRS[:100]
    assert dump("both", None, "--data-split test") == PAIRS[100:]
