import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.chat.renderer import Renderer
from tinsmith.data.dataset import encoder_for, load_dataset
from tinsmith.data.options import DataOptions
from tinsmith.data.rows.lengths import padded_size, row_lengths
from tinsmith.data.rows.store import IGNORED
from tinsmith.data.sources import read_source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.errors import UsageError

from support.tiny_model import CHAT_TEMPLATE, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZERS = {True: TOKENIZER, False: tiny_tokenizer(adds_bos=False)}
BASE_TOKENIZER = tiny_tokenizer(chat_template=None)


def write(name, content):
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def load(name, content, max_length=64, tokenizer=TOKENIZER, options=None, eval_data=None, **more):
    source = read_source(Path(name) if content is None else write(name, content), options, eval_data)
    encoder = encoder_for(source, tokenizer, [])
    return encoder, load_dataset(source, encoder, row_lengths(max_length, None, ""), **more)


def numbered(numbers):
    return [{"prompt": "q", "completion": str(number)} for number in numbers]


def answers(rows):
    return sorted(int(TOKENIZER.decode(each, skip_special_tokens=True)) for each in targets(rows))


def chat(pairs, max_length=64, tokenizer=TOKENIZER, **more):
    records = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in pairs
    ]
    return load("chat.jsonl", records, max_length, tokenizer, **more)[1]


def shown(records, **more):
    encoder, dataset = load("data.jsonl", records, held_out=0, **more)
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
    dataset = chat([("q", "a" * length) for length in (1, 9)])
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
    notes = "\n".join(dataset.notes + dataset.examples)
    assert len(dataset.train) + len(dataset.held_out) == 2
    assert "skipped 1 with no answer from the assistant (line 4)" in notes
    assert "skipped 2 whose prompt alone fills --seq-len 64; the longest conversation needs 120 (lines 2, 5)" in notes
    assert "truncated 1 to --seq-len 64; the longest conversation needs 120 (line 3)" in notes
    assert r"assistant\n[[a<|end|>]]" in notes


@pytest.mark.parametrize(("pair", "remedy"), [(("q" * 70, "a"), "raise --seq-len"), (("q", ""), "add messages")])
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
    dataset = load("book.txt", "".join(f"{n:010}" for n in range(1000))[1:], 10, held_out_tokens=50)[1]
    assert (len(dataset.train), len(dataset.held_out)) == (995, 5)


def test_a_single_row_is_trained_on():
    dataset = load("book.txt", "one row")[1]
    assert (len(dataset.train), len(dataset.held_out)) == (1, 0)
    assert "too little data" in dataset.notes[-1]


@pytest.mark.parametrize(("count", "asked", "held"), [(29, None, 0), (30, None, 3), (5, 2, 2), (200, 77, 77)])
def test_how_many_records_are_held_out(count, asked, held):
    dataset = load("a.jsonl", numbered(range(count)), held_out=asked)[1]
    assert len(dataset.held_out) == held
    assert sorted(answers(dataset.train) + answers(dataset.held_out)) == list(range(count))
    with pytest.raises(UsageError, match=f"--held-out {count} is more than the {count - 1}"):
        load("a.jsonl", None, held_out=count)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(numbers=st.lists(st.integers(0, 25), min_size=30, max_size=90), asked=st.sampled_from([None, 1, 7]))
def test_equal_records_fall_on_one_side(numbers, asked):
    dataset = load("a.jsonl", numbered(numbers), held_out=asked)[1]
    train, held_out = answers(dataset.train), answers(dataset.held_out)
    assert sorted(train + held_out) == sorted(numbers)
    assert train
    assert not set(train) & set(held_out)
    assert held_out or len(set(numbers)) == 1


def test_data_for_evaluation_is_held_out_unless_it_is_trained_on():
    given = write("b.csv", "prompt,completion\nq,70\nq,3\nq,71\n")
    dataset = load("a.jsonl", numbered(range(40)), eval_data=given)[1]
    assert (answers(dataset.train), answers(dataset.held_out)) == (list(range(40)), [70, 71])
    assert {dataset.held_out.origin(index) for index in (0, 1)} == {"b.csv, line 2", "b.csv, line 4"}
    assert "not held out: 1 that the data to train on has too" in dataset.notes
    assert len(load("a.jsonl", None, eval_data=given, held_out=1)[1].held_out) == 1
    with pytest.raises(UsageError, match=r"every record of a\.jsonl is trained on too"):
        load("a.jsonl", None, eval_data=Path("a.jsonl"))


def test_a_folders_validation_file_is_held_out_and_its_test_file_left():
    for name, numbers in {"training": range(40), "validation": [50, 51], "test": [60]}.items():
        write(f"set/{name}.jsonl", numbered(numbers))
    dataset = load("set", None)[1]
    assert (answers(dataset.train), answers(dataset.held_out)) == (list(range(40)), [50, 51])
    assert answers(load("set", None, eval_data=write("b.jsonl", numbered([9000])))[1].held_out) == [9000]


def test_records_that_the_template_cannot_carry_are_counted_and_can_be_skipped():
    with_tools = {"prompt": "q", "completion": "1", "tools": [{"name": "weigh"}]}
    with pytest.raises(UsageError, match=r"(?s)line 2: .*leaves out the tools.*also line 4.*2 are bad.*--skip-bad"):
        load("a.jsonl", [*numbered([7]), with_tools, *numbered([8]), with_tools])
    dataset = load("a.jsonl", None, options=DataOptions(skip_bad_records=True))[1]
    assert answers(dataset.train) == [7, 8]
    assert "skipped 2 bad records:" in dataset.notes


def test_without_a_length_examples_are_whole_and_text_keeps_its_rows():
    source = read_source(write("a.jsonl", [{"prompt": "q", "completion": "a" * 3000}, {"text": "t" * 1000}]))
    encoder = encoder_for(source, TOKENIZER, [])
    dataset = load_dataset(source, encoder, row_lengths(None, 4096, ""))
    assert [len(each) for each in targets(dataset.train)] == [3001, 512, 489]
    assert dataset.excessive_loss("it") is None
    assert dataset.train.batch([1, 2], packed=True).inputs.shape == (2, 512)
    assert load_dataset(source, encoder, row_lengths(None, 3000, "")).excessive_loss("it") is None
    assert load_dataset(source, encoder, row_lengths(None, 2048, "")).excessive_loss("it").startswith("32.4% of")


def test_nothing_is_held_out_on_request():
    dataset = chat([("q", "a")] * 30, held_out=0)
    assert (len(dataset.train), len(dataset.held_out)) == (30, 0)


def test_the_rows_of_one_conversation_are_held_out_together():
    forgetful = CHAT_TEMPLATE.replace(
        "message['content']", "message['content'] if loop.last or message.role == 'user' else '-'"
    )
    records = [{"messages": [{"role": role, "content": text} for role in ("user", "assistant") * 2]} for text in "abc"]
    _, dataset = load("chat.jsonl", records, tokenizer=tiny_tokenizer(chat_template=forgetful), held_out=1)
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
    turns, turn = [], Renderer._turn
    monkeypatch.setattr(Renderer, "_turn", lambda *given: turns.append(1) or turn(*given))
    messages = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 500]
    _, dataset = load("chat.jsonl", [{"messages": messages}])
    assert len(turns) < 30
    assert "the longest conversation needs 3000 (line 1)" in dataset.notes[2]
    assert dataset.stats.targets == 500 * 3


def test_a_row_names_its_line():
    lines = [f"{number:09}\n" for number in range(1, 9001)]
    rows = load("book.txt", "".join(lines), 30, held_out=0)[1].train
    assert [rows.origin(index) for index in (0, 1, 2999)] == [f"book.txt, line {line}" for line in (1, 4, 8998)]
    assert chat([("q", ""), ("q", "a")]).train.origin(0) == "chat.jsonl, line 2"


def test_the_fingerprint_is_of_tokens_masks_and_split_alone():
    pairs = [{"prompt": f"q{number}", "completion": "a"} for number in range(20)]
    table = gzip.compress(("Prompt;Completion\r\n\r\n" + "".join(f"q{n};a\r\n" for n in range(20))).encode("utf-16"))
    fingerprint = load("a.jsonl", pairs, held_out=2)[1].fingerprint
    assert fingerprint == load("b.csv.gz", table, held_out=2)[1].fingerprint
    assert fingerprint == "67a5f6e3c0374e3ef40a679566f45e95"  # runs keep it, and compare it when they resume
    assert load("a.jsonl", pairs, resumed=fingerprint)[1].fingerprint == fingerprint
    others = [
        load("a.jsonl", pairs[::-1], held_out=2),
        load("a.jsonl", pairs, held_out=0),
        load("a.jsonl", pairs, options=DataOptions(train_on="all"), held_out=2),
        load("a.jsonl", pairs, tokenizer=BASE_TOKENIZER, held_out=2),
    ]
    assert len({fingerprint, *(dataset.fingerprint for _, dataset in others)}) == 5


def test_a_file_that_changes_between_its_readings_is_refused():
    Path("book.txt").write_text("one")
    source = read_source(Path("book.txt"))
    Path("book.txt").write_text("three")
    with pytest.raises(UsageError, match="changed while it was read"):
        load_dataset(source, Encoder(TOKENIZER), row_lengths(8, None, ""))
    assert not list(Path("cache").rglob("*.*"))


def test_thousands_of_lengths_become_few_shapes():
    sizes = {size: padded_size(size) for size in range(1, 8193)}
    assert len(set(sizes.values())) <= 32
    assert all(size <= padded <= max(size + 15, 1.25 * size) for size, padded in sizes.items())
