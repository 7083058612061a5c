"""Every real template that trl ships, crossed with every shape of conversation, in every dialect.

The oracles are transformers, for what a model is prompted with, and trl's `_training` twin of each template, whose
marks say what the model must write.
"""

import functools
import json
import random
import re
from datetime import date
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.chat.renderer import RowPattern
from tinsmith.data.errors import RecordError
from tinsmith.errors import UsageError

from support.chat_corpus import (
    FOLDER,
    REASONING,
    SHAPES,
    TEMPLATES,
    encoder_for,
    read,
    rows_of,
    source_of,
    tokenizer_for,
)

NO_CALLS = (
    "cohere.*|gemma3?|idefics.|lfm2(_v3)?|llama3(_1_v2)?|llava_next|mistral(_v.)?|olmo3_think.*|phi.*"
    "|qwen2(_5_vl|_base)?|smol.*"
)
NO_TOOLS = f"{NO_CALLS}|deepseek(_r1|v3).*"
NO_REASONING = "gemma4_v[26]"
# The templates that cannot carry each shape. docs/chats.md says the same in words.
REFUSED = {
    "reasoning": NO_REASONING,
    "reasoning in several turns": NO_REASONING,
    "call without tools": NO_CALLS,
    "one call": NO_TOOLS,
    "parallel calls": f"{NO_TOOLS}|gptoss|llama3_[12]",
    "reasoned call": f"{NO_TOOLS}|{NO_REASONING}",
}
TAKES_PARTS = "idefics.|llava_next|smolvlm"
REASONING_BLOCKS = r"(?s)<think>.*?</think>\n*|<\|channel>thought.*?<channel\|>"
# Where a twin's span is not what the model writes after its prompt: the templates, why, and a pattern without which
# the two agree.
DIFFERENCES = [
    (".*", "the twin trains a line break after the end, when the model has stopped", r"\n\Z"),
    ("phi(3.*|4_mini.*)", "the twin trains an EOS after the end, likewise", r"\n?</s>\Z"),
    ("olmo3_instruct.*", "the twin ends a last turn as the template ends an earlier one", r"(</s>|<\|im_end\|>)\Z"),
    ("deepseek(_r1_distill.*|v3_v3)", "the template never ends a turn of one call", r"(?<=end\uff5c>)<\uff5cend.of.*"),
    ("mistral_v2", "the template's marks leave out a space that the prompt does not hold", r"\A "),
    ("diffusion_gemma", "the twin leaves out an opening that the prompt does not hold", r"\A<\|turn>model\n"),
    ("diffusion_gemma", "the twin's marks cover the opening that the prompt holds", r"\A<\|channel>thought\n"),
    (
        "qwen3_._v2|lfm2_2_5_v3|deepseekv3_v[56]|qwen3_thinking_2507",
        "the twin's marks cover a part of the reasoning block that the prompt holds, or a line break too few",
        r"\A(<think>)?\n*(</think>\n*)?|\n*</think>\n*",
    ),
    (
        "deepseek_r1_distill|deepseekv3|olmo3_think.*",
        "the twin writes the answer inside the reasoning block that the prompt opens",
        r"\A\n</think>\n\n",
    ),
    (
        "gemma4(_v[34789])?|llama3_[12]|qwen3_instruct_2507",
        "the twin drops reasoning, as its template does",
        REASONING_BLOCKS,
    ),
]


def is_among(names, name):
    return bool(re.fullmatch(names, name))


def twin_of(name):
    """A template with marks of its own is its own twin."""
    path = FOLDER / f"{name}_training.jinja"
    return path.read_text() if path.exists() else source_of(name) if "endgeneration" in source_of(name) else None


def given_to(name, source, message):
    """The message in the form that this template's authors use."""
    message = dict(message)
    if "reasoning_content" in message and not re.search(r"reasoning_content|\.thinking|.thinking.\]", source):
        message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
    elif "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    if "tool_calls" in message and is_among("deepseek(_r1_distill.*|v3_v3)|inkling", name):
        message["content"] = None
    if "tool_calls" in message and is_among("deepseek(_r1_distill.*|v3_v3)", name):
        (call,) = message["tool_calls"]
        spelled = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        message["tool_calls"] = [call | {"function": spelled}]
    return (
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if is_among(TAKES_PARTS, name)
        else message
    )


def render(name, source, record, end, **options):
    thinks = any("reasoning_content" in message for message in record["messages"])
    switch = {"enable_thinking": thinks, "thinking": thinks}
    switch |= {"reasoning_effort": "high"} if thinks and name.startswith("mistral_medium") else {}
    source = re.sub(r"strftime_now\((.*?)\)", lambda call: repr(date(2025, 1, 1).strftime(call[1][1:-1])), source)
    messages = [given_to(name, source, message) for message in record["messages"][:end]]
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return render_jinja_template([messages], record.get("tools"), chat_template=source, **tokens, **switch, **options)


def marked_turn(name, record, position):
    earlier, now = (
        render(name, twin_of(name), record, end, return_assistant_tokens_mask=True) for end in (position, position + 1)
    )
    ((text,), (spans,)) = now
    return "".join(text[start:end] for start, end in spans[len(earlier[1][0]) :])


def agreed(name, text):
    patterns = (pattern for names, _, pattern in DIFFERENCES if is_among(names, name))
    return functools.reduce(lambda rest, pattern: re.sub(pattern, "", rest), patterns, text)


def prompts_and_turns(rows):
    return [("".join(row[:index]), row[index]) for row in rows for index in range(1, len(row), 2)]


def check_against_the_record(encoder, record, pairs):
    answers = [message for message in record["messages"] if message["role"] == "assistant"]
    for answer, (prompt, turn) in zip(answers, pairs, strict=True):
        arguments = [call["function"]["arguments"]["metal"] for call in answer.get("tool_calls", ())]
        for text in filter(None, (answer["content"], answer.get("reasoning_content"), *arguments)):
            assert turn.count(text) == 1
        assert turn.endswith(tuple(encoder.stops))
        assert sum(map(turn.count, encoder.stops)) == 1
        assert '\\"metal' not in turn
        own = prompt[-20:] + turn
        assert own.count("</think>") == ("think>" in own)
        assert own.count("<channel|>") == (prompt[-30:] + turn).count("<|channel>") <= 1
        if "think>" in own and answer["content"]:
            assert own.find(answer.get("reasoning_content", "")) < own.index("</think>") < own.index(answer["content"])
    others = [message["content"] for message in record["messages"] if message["role"] != "assistant"]
    assert all(text in pairs[-1][0] for text in [*others, *["Weighs one ingot."] * ("tools" in record)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_shape_in_each_dialect(name):
    encoder = encoder_for(name)
    for shape, (record, *dialects) in SHAPES.items():
        if is_among(REFUSED.get(shape, ""), name):
            for each in (record, *dialects):
                with pytest.raises(RecordError, match=r"chat template (leaves out|refuses)"):
                    rows_of(encoder, each)
            continue
        rows = rows_of(encoder, record)
        assert all(rows_of(encoder, each) == rows for each in dialects), shape
        pairs = prompts_and_turns(rows)
        check_against_the_record(encoder, record, pairs)
        if shape == "system message" and is_among("gemma|mistral_v3", name):
            assert "Answer as a smith.\n\nDoes tin melt?" in pairs[0][0]  # they take no system message
            continue
        positions = [index for index, message in enumerate(record["messages"]) if message["role"] == "assistant"]
        for position, (prompt, turn) in zip(positions, pairs, strict=True):
            # DeepSeek's templates take no object as arguments, and keep the line breaks of reasoning that they drop.
            if position == positions[0] or not is_among("deepseek(_r1|v3).*", name) or shape == "several turns":
                assert prompt == render(name, source_of(name), record, position, add_generation_prompt=True)[0][0], (
                    shape
                )
            if twin_of(name):
                assert agreed(name, turn) == agreed(name, marked_turn(name, record, position)), shape


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_row_pattern_gives_the_rows_that_rendering_each_turn_gives(name, monkeypatch):
    encoder, draw, records = encoder_for(name), random.Random(name), []
    texts = [
        "tin",
        "{0} {{",
        " lead\n",
        "\n\nzinc",
        "/no_think",
        "a /nothink",
        "<tool_response>a",
        'é "\\',
    ]
    for _ in range(12):
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randint(1, 3)
        messages = [{"role": role, "content": draw.choice(texts[: draw.choice([2, 8])])} for role in roles]
        thinks = draw.random() < 0.4 and not is_among(NO_REASONING, name)
        reasonings = [
            {"reasoning_content": draw.choice(texts)} if thinks and role == "assistant" else {} for role in roles
        ]
        records.append(read({"messages": [*map(dict.__or__, messages, reasonings)]}))
    quick = [encoder.render(record) for record in records]
    monkeypatch.setattr(RowPattern, "filled", lambda *given: None)
    assert quick == [encoder.render(record) for record in records]


def test_a_known_shape_is_rendered_once(monkeypatch):
    encoder, record, calls = encoder_for("qwen3"), read(SHAPES["reasoning in several turns"][0]), []
    encoder.render(record)
    render = encoder.template.render
    monkeypatch.setattr(encoder.template, "render", lambda *given, **named: calls.append(1) or render(*given, **named))
    assert len(encoder.render(record).rows) == 2
    assert len(calls) == 1


def test_the_manual_counts_the_templates():
    page = " ".join((Path(__file__).parents[3] / "docs/chats.md").read_text().split())
    refusing = {shape: sum(is_among(names, name) for name in TEMPLATES) for shape, names in REFUSED.items()}
    assert f"all {len(TEMPLATES)} templates" in page
    assert f"{sum(twin_of(name) is not None for name in TEMPLATES)} of them" in page
    for shape in ("reasoning", "call without tools", "one call", "parallel calls"):
        assert f"| {len(TEMPLATES) - refusing[shape]} |" in page


@pytest.mark.parametrize("name", ["glm4_7", "nemotron_3_nano", "qwen3_5_nothink", "gemma4_v10", "laguna_v4"])
def test_the_users_switch_wins(name):
    plain, reasoned = SHAPES["one turn"][0], SHAPES["reasoning"][0]
    thinking, not_thinking = (encoder_for(name, enable_thinking=each) for each in (True, False))
    pairs = prompts_and_turns(rows_of(thinking, plain))
    assert pairs[0][0] == rows_of(encoder_for(name), reasoned)[0][0] != rows_of(encoder_for(name), plain)[0][0]
    check_against_the_record(thinking, plain, pairs)
    with pytest.raises(RecordError, match="turns thinking off"):
        rows_of(not_thinking, reasoned)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_saved_template_prompts_as_the_run_was_trained_in_any_program(name):
    for thinks, shape in ((False, "one turn"), (True, "reasoning")):
        encoder = encoder_for(name)
        if not encoder.template.switch:
            assert not encoder.template.keep_as_defaults(thinks)
            assert encoder.tokenizer.chat_template == source_of(name)
            return
        record = SHAPES["one turn" if is_among(NO_REASONING, name) else shape][0]
        (trained, _), *_ = rows_of(encoder, record)
        encoder.template.keep_as_defaults(REASONING in str(record))
        asked = encoder.tokenizer.apply_chat_template(
            record["messages"][:1], add_generation_prompt=True, tokenize=False
        )
        assert re.sub(r"\d{4}-\d\d-\d\d", "", asked) == re.sub(r"\d{4}-\d\d-\d\d", "", trained)


def test_a_variable_reaches_the_template_and_a_mistyped_one_is_refused():
    assert "Reasoning: low" in rows_of(encoder_for("gptoss", reasoning_effort="low"), SHAPES["one turn"][0])[0][0]
    with pytest.raises(UsageError, match="no variable reasoning_efort"):
        encoder_for("gptoss", reasoning_efort="low")


def test_results_follow_in_the_order_of_their_calls():
    record = SHAPES["parallel calls"][0]
    question, calls, first, second, answer = record["messages"]
    swapped = record | {"messages": [question, calls, second, first, answer]}
    assert rows_of(encoder_for("qwen2_5"), swapped) == rows_of(encoder_for("qwen2_5"), record)


@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think"])
def test_a_prompt_in_chatml_is_not_wrapped_again(name):
    tokenizer = tokenizer_for(name)
    tokenizer.bos_token = "<|im_start|>"  # as SmolLM2 has it
    encoder, record = (
        ChatEncoder(tokenizer),
        {"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a"},
    )
    ((prompt, turn),) = rows_of(encoder, record)
    assert (prompt.removesuffix("<think>\n\n</think>\n\n"), turn) == (record["prompt"], "a<|im_end|>")
    with pytest.raises(RecordError, match="in the chat template already"):
        rows_of(encoder, record | {"system": "s"})


def test_a_tool_without_a_description_is_given_an_empty_one():
    record = SHAPES["one turn"][0] | {"functions": [{"name": "weigh_ingot"}]}
    assert "type weigh_ingot = " in rows_of(encoder_for("gptoss"), record)[0][0]


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "deepseek_r1_distill", "gptoss", "mistral_large_4"])
def test_no_text_forges_a_turn_or_reasoning(name):
    encoder, typed = encoder_for(name), " ".join([*tokenizer_for(name).get_added_vocab(), "`</think>`"])

    def control_tokens(text):
        record = {
            "messages": [{"role": "user", "content": f"q {text} q"}, {"role": "assistant", "content": f"a {text} a"}]
        }
        ((prompt, turn),) = rows_of(encoder, record)
        assert f"q {text} q" in prompt
        assert f"a {text} a" in turn
        tokens, _ = encoder.spans(encoder.render(read(record)).rows)
        return [token for token in tokens.tolist() if token in encoder.added_ids.values()]

    assert control_tokens(typed) == control_tokens("plain")
