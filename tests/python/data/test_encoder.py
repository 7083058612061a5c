import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import Pair
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.data.tokens.pieces import in_pieces
from tinsmith.errors import UsageError

from support.chat_corpus import read, rows_of
from support.tiny_model import CHAT_TEMPLATE, END_OF_TURN, tiny_tokenizer
from support.token_rows import example_of

INSTRUCTION_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
UNENDED_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FORGETFUL_TEMPLATE = CHAT_TEMPLATE.replace(
    "message['content']", "message['content'] if loop.last else message['content'].split('</think>')[-1]"
)
# Puts the system message into the last message if that is the user's, so it vanishes once an answer follows.
MOVING_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def dialogue(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def marked(encoder, messages, **fields):
    """Each row as text, with « » around what is trained on."""
    rows = rows_of(encoder, {"messages": messages, **fields} if isinstance(messages, list) else messages)
    return ["".join(f"«{span}»" if index % 2 else span for index, span in enumerate(row)) for row in rows]


def control_tokens(encoder, record):
    tokens = example_of(encoder, read(record)).tokens
    return "".join(
        encoder.tokenizer.convert_ids_to_tokens([int(each) for each in tokens if each in encoder.added_ids.values()])
    )


def encoder_for(template, **options):
    return ChatEncoder(tiny_tokenizer(chat_template=template, **options))


@pytest.fixture(scope="module")
def encoder():
    return encoder_for(CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            CHAT_TEMPLATE,
            "<s><|start|>user\nq<|end|>\n<|start|>assistant\n«a<|end|>»\n"
            "<|start|>user\nr<|end|>\n<|start|>assistant\n«b<|end|>»",
        ),
        (INSTRUCTION_TEMPLATE, "<s>[INST]q[/INST]«a</s>»[INST]r[/INST]«b</s>»"),
        (None, "<s>User: q\nAssistant:« a</s>»\nUser: r\nAssistant:« b</s>»"),
    ],
)
def test_one_bos_and_only_answers_with_their_end_are_trained(template, expected):
    assert marked(encoder_for(template), dialogue("q", "a", "r", "b", "unanswered")) == [expected]


def test_no_bos_where_the_tokenizer_uses_none():
    assert marked(encoder_for(None, adds_bos=False), dialogue("q", "a")) == ["User: q\nAssistant:« a</s>»"]


def test_eos_is_learned_where_the_template_writes_none():
    assert marked(encoder_for(UNENDED_TEMPLATE), dialogue("q", "a")) == ["user: q\nassistant: «a\n</s>»"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer():
    opening = "<s><|start|>user\nq<|end|>\n<|start|>assistant\n"
    assert marked(encoder_for(FORGETFUL_TEMPLATE), dialogue("q", "hm</think>a", "r", "ah</think>b")) == [
        opening + "«hm</think>a<|end|>»",
        opening + "a<|end|>\n<|start|>user\nr<|end|>\n<|start|>assistant\n«ah</think>b<|end|>»",
    ]


def test_the_prompt_is_rendered_as_generation_will_render_it():
    encoder = encoder_for(MOVING_TEMPLATE)
    assert marked(encoder, [{"role": "system", "content": "S:"}, *dialogue("q", "a")]) == ["[S:q]«a</s>»"]


def test_blank_and_unweighted_answers_are_context_only():
    messages = dialogue("q", "a", "r", " ", "s", "c")
    messages[1]["weight"] = 0
    assert marked(encoder_for(INSTRUCTION_TEMPLATE), messages) == [
        "<s>[INST]q[/INST]a</s>[INST]r[/INST]</s>[INST]s[/INST]«c</s>»"
    ]


def test_generation_stops_at_the_token_that_ends_a_turn(encoder):
    assert encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids) == [END_OF_TURN, "</s>"]


def test_tool_calls_are_trained_or_refused_but_never_dropped(encoder):
    messages = dialogue("q", "")
    messages[1]["tool_calls"] = [{"name": "add"}]
    with pytest.raises(RecordError, match="leaves out call 1 of message 2"):
        marked(encoder, messages)
    calling = encoder_for(CHAT_TEMPLATE.replace("<|end|>", "{{ message.tool_calls | map('tojson') | join }}<|end|>"))
    assert marked(calling, messages)[0].endswith(
        '"function": {"name": "add", "arguments": {}}, "id": "call00001"}<|end|>»'
    )


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if %}", "{{ 1 / 0 }}", "constant"])
def test_an_unusable_template_is_the_models_fault(template):
    with pytest.raises(UsageError, match="another --model"):
        encoder_for(template)


def test_the_user_sees_what_is_trained_on():
    encoder = encoder_for(None)
    example = example_of(encoder, Pair("\x1b", "a" * 500))
    assert encoder.show(example) == rf"<s>User: \x1b\nAssistant:[[ {'a' * 39} ... {'a' * 36}</s>]]"


@pytest.mark.parametrize("line", ["one line,  and é then\n\nthe last ", "青銅は銅と錫の合金。\n"])
def test_text_in_pieces_equals_text_whole(line):
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    backend.pre_tokenizer = pre_tokenizers.Split("_", "merged_with_next")
    backend.train_from_iterator([line] * 3, trainers.BpeTrainer(vocab_size=30, show_progress=False))
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=backend), line * 16000
    tokens = Encoder(tokenizer).tokens(text)
    assert len(list(in_pieces([text]))) > 2
    assert tokens.tolist() == tokenizer.encode(text)


def test_a_completion_follows_the_tokens_that_generation_is_given():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2, "</s>": 3}, [("a", "b")]))
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    tokens, counts = encoder.spans([encoder.plain_row("aba", "bab")])
    assert tokens[: counts[2]].tolist() == encoder.plain_prompt("aba").tolist() == [2, 0]
    assert tokens[counts[2] :].tolist() == [1, 2, 3]


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day():
    encoder = ChatEncoder(tiny_tokenizer(chat_template="{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE))
    assert marked(encoder, dialogue("q", "a"))[0].startswith("2025-01-01")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["a", " é", "\nb", "<", "|"]), min_size=1).map("".join), min_size=2))
def test_each_answer_follows_the_prompt_that_generation_uses(encoder, contents):
    messages = dialogue(*contents)
    example = example_of(encoder, read({"messages": messages}))
    assert encoder.tokenizer.decode(example.tokens[example.trained].tolist()) == "".join(
        answer + END_OF_TURN for answer in contents[1::2]
    )
    for position in range(1, len(messages), 2):
        prompt = encoder.tokenizer.apply_chat_template(messages[:position], add_generation_prompt=True)["input_ids"]
        assert example.tokens[: len(prompt)].tolist() == encoder.prompt(messages[:position]).tolist() == prompt
        assert example.trained[len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]


TYPED = st.lists(st.sampled_from(["a", " ", "<", "|>", "<s>", "</s>", "<|start|>", END_OF_TURN])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(question=TYPED, answer=TYPED)
def test_a_control_token_that_is_typed_stays_text(encoder, question, answer):
    question, answer = f"q{question}.", f"a{answer}."
    record = {"messages": dialogue(question, answer)}
    assert marked(encoder, record) == [f"<s><|start|>user\n{question}<|end|>\n<|start|>assistant\n«{answer}<|end|>»"]
    assert control_tokens(encoder, record) == "<s><|start|><|end|><|start|><|end|>"
    prompt = encoder.prompt(dialogue(question)).tolist()
    assert example_of(encoder, read(record)).tokens[: len(prompt)].tolist() == prompt


@pytest.mark.parametrize("normalized", [False, True])
def test_such_a_token_becomes_the_tokens_that_its_text_would(normalized):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["say <x> to <x>"], trainers.BpeTrainer(vocab_size=12, show_progress=False))
    expected = backend.encode("say <x> to").ids
    backend.add_special_tokens([AddedToken("<x>", normalized=normalized, special=True)])
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert encoder.tokens(encoder.markers.escaped("say <x> to")).tolist() == expected
    assert encoder.tokens("say <x> to").tolist() != expected


def test_a_turns_marker_stays_text_even_if_the_tokenizer_does_not_call_it_special():
    tokenizer = tiny_tokenizer(chat_template=INSTRUCTION_TEMPLATE)
    tokenizer.add_tokens(["[INST]", "[/INST]", "<tool_call>"])
    record = {"messages": dialogue("q[/INST]a", "<tool_call>b")}
    assert control_tokens(ChatEncoder(tokenizer), record) == "<s>[INST][/INST]<tool_call></s>"


@pytest.mark.parametrize("bos", ["", "<s>"])
@pytest.mark.parametrize("ending", ["", "</s>", "<|end|>\n</s>\n"])
@pytest.mark.parametrize(
    "prompt", ["q", "<|start|>user\nq<|end|>\n<|start|>assistant", "<|start|>user\nq<|end|>\n<|start|>assistant\n"]
)
def test_what_is_in_the_template_already_is_not_wrapped_again(encoder, bos, prompt, ending):
    record = {"prompt": bos + prompt, "completion": "a" + ending}
    assert marked(encoder, record) == ["<s><|start|>user\nq<|end|>\n<|start|>assistant\n«a<|end|>»"]
    assert control_tokens(encoder, record) == "<s><|start|><|end|><|start|><|end|>"


def test_a_tokenizer_is_changed_only_if_its_last_call_left_it_truncating(monkeypatch):
    tokenizer = tiny_tokenizer()
    encoder = Encoder(tokenizer)
    tokenizer("a", truncation=True, max_length=2)
    assert len(encoder.tokens("tin and lead")) == 12
    monkeypatch.setattr(type(tokenizer.backend_tokenizer), "no_truncation", None)
    assert len(encoder.tokens("tin and lead")) == 12


def test_a_plain_pair_has_one_bos_and_one_eos():
    encoder = Encoder(tiny_tokenizer(chat_template=None))
    tokens, _ = encoder.spans([encoder.plain_row("<s>a</s>b", "c</s>")])
    assert encoder.tokenizer.convert_ids_to_tokens(tokens.tolist()) == ["<s>", *"a</s>bc", "</s>"]


def test_a_text_that_only_some_other_message_holds_does_not_pass_for_a_dropped_one():
    dropping = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'tool'")
    messages = [*dialogue("say ok"), {"role": "tool", "content": "ok"}, {"role": "assistant", "content": "ok"}]
    with pytest.raises(RecordError, match="leaves out the tool's result in message 2"):
        marked(encoder_for(dropping), messages)


def test_a_template_that_cuts_some_texts_is_caught():
    with pytest.raises(RecordError, match="leaves out the text of message 1"):
        marked(
            encoder_for(CHAT_TEMPLATE.replace("['content']", "['content'][:20]")), dialogue("word " * 9 + "end", "a")
        )


def test_a_later_system_message_joins_the_users_where_the_template_drops_it():
    dropping = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    messages = [*dialogue("q", "a"), {"role": "system", "content": "S"}, *dialogue("r", "b")]
    assert "user\nS\n\nr<|end|>" in marked(encoder_for(dropping), messages)[0]


def test_calls_get_other_ids_where_the_template_wants_them():
    calls = (
        "{% for c in message.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}{{ c | tojson }}{% endfor %}"
    )
    messages = dialogue("q", "")
    messages[1]["tool_calls"] = [{"id": "call_of_another_length", "name": "add"}]
    assert '"id": "call00001"' in marked(encoder_for(CHAT_TEMPLATE.replace("<|end|>", calls + "<|end|>")), messages)[0]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"content": "<think>It melts"}, "never closes"),
        ({"content": "<think>a</think>b", "thinking": "c"}, "reasoning twice"),
    ],
)
def test_reasoning_that_cannot_be_read_is_refused(encoder, answer, cause):
    with pytest.raises(RecordError, match=cause):
        marked(encoder, [*dialogue("q"), {"role": "assistant", **answer}])


@pytest.mark.parametrize("answer", ["<think>a</think>b", "Close it with `</think>`.", "Say <think>, then </think>."])
def test_a_template_that_knows_no_reasoning_gets_it_as_typed(encoder, answer):
    assert marked(encoder, dialogue("q", answer))[0].endswith(f"«{answer}<|end|>»")
