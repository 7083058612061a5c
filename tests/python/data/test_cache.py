import json
import os
import shutil
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tinsmith.cli import main
from tinsmith.data.dataset import encoder_for, load_dataset
from tinsmith.data.options import DataOptions
from tinsmith.data.rows import builder
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import read_source
from tinsmith.data.tokens import encoder
from tinsmith.errors import UsageError, as_keyword, spelling

from support.tiny_model import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer

TABLE = "prompt,completion\nq,tin\nq," + "x" * 99 + "\n"


def load(name="a.csv", content=TABLE, tokenizer=None, max_length=64, **options):
    Path(name).write_text(content)
    source = read_source(Path(name), DataOptions(**options))
    return load_dataset(
        source, encoder_for(source, tokenizer or tiny_tokenizer(), []), row_lengths(max_length, None, "")
    )


def stores():
    return sorted(Path("cache/tokens").iterdir())


@pytest.fixture
def builds(monkeypatch):
    count, build = [], builder.StoreBuilder.build
    monkeypatch.setattr(builder.StoreBuilder, "build", lambda *given: count.append(1) or build(*given))
    return count


def test_the_same_content_under_another_name_is_tokenized_once(builds):
    first, second = load(), load("b.csv")
    assert len(builds) == 1
    assert second.notes == [note.replace("a.csv", "b.csv") for note in first.notes]
    assert "truncated 1 to --seq-len 64; the longest record needs 120 (line 3)" in second.notes
    assert second.train.origin(0).startswith("b.csv")


def test_cached_notes_are_spelled_for_whoever_reads_them(builds):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "x" * 99}]
    records = [{"messages": turns}, {"messages": turns, "tools": [{"name": "weigh"}]}]
    given = {"name": "a.jsonl", "content": "\n".join(map(json.dumps, records)), "skip_bad_records": True}
    as_flags = "\n".join(load(**given).notes)
    with spelling(as_keyword):
        as_keywords = "\n".join(load(**given).notes)
    assert len(builds) == 1
    assert all(each in as_flags for each in ("truncated 1 to --seq-len 64", "choose a --model that"))
    assert all(each in as_keywords for each in ("truncated 1 to `seq_len=64`", "choose a `model` that"))
    assert "--" not in as_keywords


def test_whatever_changes_the_tokens_changes_the_key(builds):
    larger = tiny_tokenizer()
    larger.add_tokens(["tin"])
    load()
    load(content=TABLE.replace("tin", "TIN"))
    load(content=TABLE.replace("\nq,tin", "\n\nq,tin"))
    load(tokenizer=larger)
    load(tokenizer=tiny_tokenizer(chat_template=" " + CHAT_TEMPLATE))
    load(max_length=63)
    load(train_on="all")
    load(prompt_field="completion", completion_field="prompt")
    assert len(builds) == len(stores()) == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-8],
        lambda whole: whole[:150] + b"?" + whole[151:],
        lambda whole: whole[:8] + b"\1" + whole[9:],
    ],
    ids=["empty", "cut short", "one byte", "another version"],
)
def test_a_damaged_store_is_made_again(damage):
    fingerprint = load().fingerprint
    (path,) = stores()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert load().fingerprint == fingerprint
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_no_failure_but_a_full_disk_is(monkeypatch):
    Path("cache").write_text("in the way")
    assert len(load().train) == 2
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("cache").open("rb"))  # noqa: SIM115
    with pytest.raises(UsageError, match=r"cannot store the tokens.*TINSMITH_CACHE_DIR"):
        load()


def test_rows_outlive_the_cache():
    rows = load().train
    before = rows.batch([0]).inputs
    shutil.rmtree("cache")
    assert (rows.batch([0]).inputs == before).all()


def test_several_may_build_one_store_at_once(monkeypatch):
    all_writing, build = threading.Barrier(3), builder.StoreBuilder.build
    monkeypatch.setattr(builder.StoreBuilder, "build", lambda *given: (all_writing.wait(60), build(*given)))
    with ThreadPoolExecutor(3) as pool:
        assert len({dataset.fingerprint for dataset in pool.map(load, ["a.csv", "b.csv", "c.csv"])}) == 1
    assert len(stores()) == 1


def test_old_stores_and_abandoned_drafts_are_removed_and_nothing_of_the_users():
    Path("cache/tokens").mkdir(parents=True)
    for name in (f"{'0' * 64}.tokens", "tmp_old_one.draft", "tmp_new_one.draft", "my.tokens", "my.draft"):
        Path("cache/tokens", name).touch()
        if "new" not in name:
            os.utime(Path("cache/tokens", name), (0, 0))
    load()
    assert [path.name for path in stores()][1:] == ["my.draft", "my.tokens", "tmp_new_one.draft"]


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1 << 15)
    monkeypatch.setattr(builder, "BATCH_CHARACTERS", 1 << 15)
    tokenizer, peaks = tiny_tokenizer(), []
    tokenizer.add_tokens(["tin and lead "])
    for count in (60_000, 240_000):
        Path("a.txt").write_text("tin and lead " * count)
        tracemalloc.start()
        load_dataset(read_source(Path("a.txt")), encoder.Encoder(tokenizer), row_lengths(64, None, ""))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000


def test_the_command_shows_counts_truncations_and_trained_tokens(capsys):
    Path("a.csv").write_text(TABLE + "q,lead\n" * 8)
    model = str(save_tiny_model(Path("model")))
    assert main(["data", "a.csv", "--model", model, "--seq-len", "30", "--show", "9"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "a.csv: 10 records, 54 tokens in answers"
    assert "truncated 1 to --seq-len 30; the longest record needs 120 (line 3)" in lines
    assert "rows: 10 to train on, 0 held out" in lines
    assert r"a.csv, line 2: <s><|start|>user\nq<|end|>\n<|start|>assistant\n[[tin<|end|>]]" in lines
