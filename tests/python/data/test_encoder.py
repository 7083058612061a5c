from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tinsmith.data.conversations import Conversation, RecordError
from tinsmith.data.encoder import ChatEncoder, Encoder
from tinsmith.data.scanning import pieces_of
from tinsmith.errors import UsageError

from support.tiny_model import CHAT_TEMPLATE, END_OF_TURN, tiny_tokenizer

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
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def dialogue(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def marked(encoder, messages):
    """Each example as text, with « » around what is trained on."""
    texts = []
    for example in encoder.examples(Conversation(1, messages)):
        text = ""
        for trained, pairs in groupby(zip(example.trained, example.tokens, strict=True), lambda pair: pair[0]):
            part = encoder.tokenizer.decode([int(token) for _, token in pairs])
            text += f"«{part}»" if trained else part
        texts.append(text)
    return texts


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


def test_the_prompt_is_worded_as_generation_will_word_it():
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
    with pytest.raises(RecordError, match="would drop"):
        marked(encoder, messages)
    calling = encoder_for(CHAT_TEMPLATE.replace("<|end|>", "{{ message.tool_calls | map('tojson') | join }}<|end|>"))
    assert marked(calling, messages)[0].endswith('«{"name": "add"}<|end|>»')


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if %}", "{{ 1 / 0 }}", "constant"])
def test_an_unusable_template_is_the_models_fault(template):
    with pytest.raises(UsageError, match="another --model"):
        encoder_for(template)


def test_the_user_sees_what_is_trained_on():
    encoder = encoder_for(None)
    (example,) = encoder.examples(Conversation(1, dialogue("\x1b", "a" * 500)))
    assert encoder.show(example) == rf"<s>User: \x1b\nAssistant:[[ {'a' * 39} ... {'a' * 36}</s>]]"


@pytest.mark.parametrize("line", ["one line,  and é then\n\nthe last ", "青銅は銅と錫の合金。\n"])
def test_text_in_pieces_equals_text_whole(line):
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    backend.pre_tokenizer = pre_tokenizers.Split("_", "merged_with_next")
    backend.train_from_iterator([line * 3], trainers.BpeTrainer(vocab_size=30, show_progress=False))
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=backend), line * 6000
    (tokens,) = Encoder(tokenizer).continuations([("", text)])
    assert len(pieces_of(text)) > 2
    assert tokens.tolist() == tokenizer.encode(text)


def test_a_completion_follows_the_tokens_that_generation_is_given():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2, "</s>": 3}, [("a", "b")]))
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    example = encoder.plain_example("aba", "bab")
    assert example.tokens[~example.trained].tolist() == encoder.plain_prompt("aba").tolist() == [2, 0]
    assert example.tokens[example.trained].tolist() == [1, 2, 3]


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day():
    encoder = ChatEncoder(tiny_tokenizer(chat_template="{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE))
    assert marked(encoder, dialogue("q", "a"))[0].startswith("2025-01-01")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["a", " é", "\nb", END_OF_TURN]), min_size=1).map("".join), min_size=2))
def test_each_answer_follows_the_prompt_that_generation_uses(encoder, contents):
    messages = dialogue(*contents)
    (example,) = encoder.examples(Conversation(1, messages))
    assert encoder.tokenizer.decode(example.tokens[example.trained].tolist()) == "".join(
        answer + END_OF_TURN for answer in contents[1::2]
    )
    for position in range(1, len(messages), 2):
        prompt = encoder.tokenizer.apply_chat_template(messages[:position], add_generation_prompt=True)["input_ids"]
        assert example.tokens[: len(prompt)].tolist() == encoder.prompt(messages[:position]).tolist() == prompt
        assert example.trained[len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]
