import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.data.dataset import load_dataset
from tinsmith.data.encoder import ChatEncoder
from tinsmith.data.options import DataOptions
from tinsmith.data.rows import IGNORED, padded_size
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError

from support.tiny_model import CHAT_TEMPLATE, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZERS = {True: TOKENIZER, False: tiny_tokenizer(adds_bos=False)}
BASE_TOKENIZER = tiny_tokenizer(chat_template=None)


def load(name, content, max_length=64, tokenizer=TOKENIZER, options=None, **more):
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(read_source(Path(name), options), tokenizer, [], max_length, **more)


def chat(pairs, max_length=64, tokenizer=TOKENIZER, **more):
    records = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in pairs
    ]
    return load("chat.jsonl", records, max_length, tokenizer, **more)[1]


def shown(records, **more):
    encoder, dataset = load("data.jsonl", records, held_out_tokens=0, **more)
    return [encoder.show(dataset.train.example(index), whole=True) for index in range(len(dataset.train))]


def targets(rows):
    found = (rows.batch([index]).targets[0] for index in range(len(rows)))
    return [row[row != IGNORED].tolist() for row in found]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(text=st.text("abc \né", max_size=200).filter(str.strip), max_length=st.integers(1, 40), has_bos=st.booleans())
def test_every_token_of_a_text_is_a_target_once(text, max_length, has_bos):
    dataset = load("book.txt", text, max_length, TOKENIZERS[has_bos])[1]
    tokens = [*TOKENIZER.encode(text, add_special_tokens=False), TOKENIZER.eos_token_id][0 if has_bos else 1 :]
    expected = [tokens[start : start + max_length] for start in range(0, len(tokens), max_length)]
    assert sorted(targets(dataset.train) + targets(dataset.held_out)) == sorted(expected)
    inputs = dataset.train.batch([0]).inputs[0].tolist()
    assert len(inputs) <= max_length
    assert (inputs[0] == TOKENIZER.bos_token_id) == has_bos


def test_a_batch_pairs_each_input_with_the_next_token_and_ignores_padding():
    dataset = chat([("q", "a" * length) for length in (1, 9, 20)])
    batch = dataset.train.batch([0, 1])
    trained = batch.targets[:, :-1] != IGNORED
    lengths = [len(row) for row in targets(dataset.train)]
    assert trained.sum(axis=1).tolist() == lengths
    assert batch.target_count == sum(lengths)
    end_of_turn = TOKENIZER.convert_tokens_to_ids("<|end|>")
    before_end = trained & (batch.targets[:, :-1] != end_of_turn)
    assert (batch.targets[:, :-1] == batch.inputs[:, 1:])[before_end].all()


def test_what_is_cut_or_skipped_is_reported_by_line():
    dataset = chat([("q", "a"), ("q" * 70, "a"), ("q", "a" * 99), ("q", ""), ("q" * 80, "a")])
    notes = "\n".join(dataset.notes)
    assert len(dataset.train) + len(dataset.held_out) == 2
    assert "skipped 1 with no answer from the assistant (line 4)" in notes
    assert "skipped 2 whose prompt alone fills --seq-len 64; the longest conversation needs 120 (lines 2, 5)" in notes
    assert "truncated 1 to --seq-len 64; the longest conversation needs 120 (line 3)" in notes
    assert r"assistant\n[[a<|end|>]]" in notes


@pytest.mark.parametrize(("pair", "remedy"), [(("q" * 70, "a"), "Raise --seq-len"), (("q", ""), "Add messages")])
def test_nothing_left_to_train_on(pair, remedy):
    with pytest.raises(UsageError, match=f"nothing is left to train on.*{remedy}"):
        chat([pair, pair])


def test_a_conversation_that_the_template_refuses_is_named():
    strict = "{% if messages[0].content == 'bad' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    with pytest.raises(UsageError, match=r"chat\.jsonl, line 2: .*roles must alternate"):
        chat([("q", "a"), ("bad", "a")], tokenizer=tiny_tokenizer(chat_template=strict + CHAT_TEMPLATE))


def test_a_sorted_file_has_a_shuffled_split():
    answers = [f"{label}{number}" for label in "ab" for number in range(100)]
    dataset = chat([("q", answer) for answer in answers])
    train, held_out = (
        TOKENIZER.decode(targets(rows), skip_special_tokens=True) for rows in (dataset.train, dataset.held_out)
    )
    assert len(held_out) == 20
    assert {answer[0] for answer in held_out} == {"a", "b"}
    assert sorted(train + held_out) == sorted(answers)


def test_a_large_file_holds_out_a_bounded_number_of_tokens():
    dataset = load("book.txt", "x" * 9999, 10, held_out_tokens=50)[1]
    assert (len(dataset.train), len(dataset.held_out)) == (995, 5)


def test_a_single_row_is_trained_on():
    dataset = chat([("q", "a")])
    assert (len(dataset.train), len(dataset.held_out)) == (1, 0)
    assert "too little data" in dataset.notes[-1]


def test_nothing_is_held_out_on_request():
    dataset = chat([("q", "a")] * 30, held_out_tokens=0)
    assert (len(dataset.train), len(dataset.held_out)) == (30, 0)


def test_the_rows_of_one_conversation_are_held_out_together():
    forgetful = CHAT_TEMPLATE.replace("message['content']", "message['content'] if loop.last else '-'")
    turns = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]
    _, dataset = load("chat.jsonl", [{"messages": turns}] * 10, tokenizer=tiny_tokenizer(chat_template=forgetful))
    assert len(dataset.held_out) == 2
    assert dataset.held_out.origin(0) == dataset.held_out.origin(1)


def test_each_text_record_is_a_document_with_one_bos_and_one_eos():
    records = [{"text": "abcde"}, {"text": "<s>fg</s>"}]
    assert shown(records, max_length=4) == ["[[<s>abcd]]", "[[<s>e</s>]]", "[[<s>fg</s>]]"]
    assert shown(records[:1], closes_text=False) == ["[[<s>abcde]]"]


def test_a_prompt_is_a_turn_if_the_model_has_a_template_and_else_plain_text():
    records = [{"prompt": "2+2=", "completion": "4"}]
    assert shown(records) == [r"<s><|start|>user\n2+2=<|end|>\n<|start|>assistant\n[[4<|end|>]]"]
    assert shown(records, tokenizer=BASE_TOKENIZER) == ["<s>2+2=[[4</s>]]"]
    assert shown(records, tokenizer=BASE_TOKENIZER, options=DataOptions(train_on="all")) == ["[[<s>2+2=4</s>]]"]
    assert BASE_TOKENIZER.chat_template is None


def test_an_instruction_gives_a_base_model_the_plain_template():
    records = [{"instruction": "Add", "input": "2, 2", "output": "4"}, {"text": "x"}]
    tokenizer = tiny_tokenizer(chat_template=None)
    assert shown(records, tokenizer=tokenizer) == [r"<s>User: Add\n\n2, 2\nAssistant:[[ 4</s>]]", "[[<s>x</s>]]"]
    assert not ChatEncoder(tokenizer).added_template


def test_a_conversation_of_many_turns_costs_only_those_that_fit(monkeypatch):
    turns, turn = [], ChatEncoder._turn
    monkeypatch.setattr(ChatEncoder, "_turn", lambda *given: turns.append(1) or turn(*given))
    messages = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 500]
    _, dataset = load("chat.jsonl", [{"messages": messages}])
    assert len(turns) < 6
    assert "the longest conversation needs 12499 (line 1)" in dataset.notes[2]


def test_a_row_names_its_line():
    lines = [f"{number:09}\n" for number in range(1, 9001)]
    rows = load("book.txt", "".join(lines), 30, held_out_tokens=0)[1].train
    assert [rows.origin(index) for index in (0, 1, 2999)] == [f"book.txt, line {line}" for line in (1, 4, 8998)]
    assert chat([("q", ""), ("q", "a")]).train.origin(0) == "chat.jsonl, line 2"


def test_the_fingerprint_is_of_tokens_masks_and_split_alone():
    pairs = [{"prompt": f"q{number}", "completion": "a"} for number in range(20)]
    table = gzip.compress(("Prompt;Completion\r\n\r\n" + "".join(f"q{n};a\r\n" for n in range(20))).encode("utf-16"))
    fingerprint = load("a.jsonl", pairs)[1].fingerprint
    assert fingerprint == load("b.csv.gz", table)[1].fingerprint
    assert fingerprint == "67a5f6e3c0374e3ef40a679566f45e95"  # runs keep it, and compare it when they resume
    others = [
        load("a.jsonl", pairs[::-1]),
        load("a.jsonl", pairs, held_out_tokens=0),
        load("a.jsonl", pairs, options=DataOptions(train_on="all")),
        load("a.jsonl", pairs, tokenizer=BASE_TOKENIZER),
    ]
    assert len({fingerprint, *(dataset.fingerprint for _, dataset in others)}) == 5


def test_a_file_that_changes_between_its_readings_is_refused():
    Path("book.txt").write_text("one")
    source = read_source(Path("book.txt"))
    Path("book.txt").write_text("two")
    with pytest.raises(UsageError, match="changed while it was read"):
        load_dataset(source, TOKENIZER, [], 8)
    assert not list(Path("cache/tokens").iterdir())


def test_thousands_of_lengths_become_few_shapes():
    sizes = {size: padded_size(size) for size in range(1, 8193)}
    assert len(set(sizes.values())) <= 32
    assert all(size <= padded <= max(size + 15, 1.25 * size) for size, padded in sizes.items())
