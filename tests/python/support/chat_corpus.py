"""The real chat templates that trl ships, and model-written conversations of every shape, in every dialect."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.options import DataOptions
from tinsmith.data.records.layouts import layouts_of
from tinsmith.data.records.parsing import choose_layout, read_record

from support.tiny_model import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_CONTROL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]"
)
# GLM closes no turn: its generation config stops at these, which open the next.
_STOPS = ("<|user|>", "<|observation|>")

SYSTEM, REASONING, SECOND_REASONING = "Answer as a smith.", "It melts at 232 C.", "The scale has spoken."
SCHEMA = {"type": "object", "properties": {"metal": {"type": "string", "description": "Its name"}}}
FUNCTION = {"name": "weigh_ingot", "description": "Weighs one ingot.", "parameters": SCHEMA}
WEIGHTS = {"pewter": "41 grams", "étain": "73 grams"}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name):
    """Bytes, and a special token for each control token that the template spells."""
    tokenizer = tiny_tokenizer(chat_template=source_of(name))
    tokenizer.add_tokens(sorted(set(_CONTROL_TOKEN.findall(source_of(name)))), special_tokens=True)
    return tokenizer


def encoder_for(name, **variables):
    tokenizer = tokenizer_for(name)
    stops = tokenizer.convert_tokens_to_ids(list(_STOPS)) if _STOPS[1] in source_of(name) else []
    return ChatEncoder(tokenizer, stops, variables)


def read(record):
    record = json.loads(json.dumps(record))
    return read_record(record, choose_layout(record, layouts_of(tuple(record), DataOptions())))


def rows_of(encoder, record):
    """Each row as the texts of its tokens: what is only read and what is trained on, by turns."""
    rows = []
    for spans in encoder.render(read(record)).rows:
        tokens, counts = encoder.spans([spans])
        owners = [owner for owner, count in enumerate(counts) for _ in range(count)]
        runs = groupby(zip(owners, tokens.tolist(), strict=True), lambda pair: pair[0])
        rows.append([encoder.tokenizer.decode([token for _, token in run]) for _, run in runs])
    return rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def _openai(metals, spell=lambda arguments: arguments, reasonings=({}, {})):
    calls = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": "weigh_ingot", "arguments": spell({"metal": m})}}
        for n, m in enumerate(metals, 1)
    ]
    results = [
        {"role": "tool", "tool_call_id": f"call{n:05}", "name": "weigh_ingot", "content": WEIGHTS[m]}
        for n, m in enumerate(metals, 1)
    ]
    messages = [user("Weigh it."), assistant("", tool_calls=calls, **reasonings[0]), *results]
    tools = [{"type": "function", "function": FUNCTION}]
    return {"messages": [*messages, assistant("Quite light.", **reasonings[1])], "tools": tools}


def _legacy(metals):
    calls = [{"name": "weigh_ingot", "arguments": json.dumps({"metal": metal})} for metal in metals]
    messages = [user("Weigh it."), *(assistant(None, function_call=call) for call in calls)]
    messages += [{"role": "function", "name": "weigh_ingot", "content": WEIGHTS[metal]} for metal in metals]
    return {"messages": [*messages, assistant("Quite light.")], "functions": [FUNCTION]}


def _anthropic(metals):
    ids = {metal: f"call{number:05}" for number, metal in enumerate(metals, 1)}
    calls = [{"type": "tool_use", "id": ids[m], "name": "weigh_ingot", "input": {"metal": m}} for m in metals]
    results = [{"type": "tool_result", "tool_use_id": ids[metal], "content": WEIGHTS[metal]} for metal in metals]
    messages = [
        user("Weigh it."),
        assistant(calls),
        user(results),
        assistant([{"type": "text", "text": "Quite light."}]),
    ]
    tool = {"name": "weigh_ingot", "description": FUNCTION["description"], "input_schema": SCHEMA}
    return {"messages": messages, "tools": [tool]}


def _sharegpt(metals):
    calls = [{"name": "weigh_ingot", "arguments": {"metal": metal}} for metal in metals]
    turns = [("human", "Weigh it."), ("function_call", json.dumps(calls if len(calls) > 1 else calls[0]))]
    turns += [*(("observation", WEIGHTS[metal]) for metal in metals), ("gpt", "Quite light.")]
    return {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([FUNCTION])}


def _in_each_dialect(metals):
    return [_openai(metals), _openai(metals, json.dumps), _legacy(metals), _anthropic(metals), _sharegpt(metals)]


def _chat(*messages, **fields):
    return {"messages": list(messages), **fields}


_ASKED, _ANSWERED = user("Does tin melt?"), assistant("Yes, in an oven.")
_AGAIN = user("And lead?"), assistant("Not quite.")
_REASONED = _ANSWERED | {"reasoning_content": REASONING}
# The records of one shape mean the same. The first of each is as transformers takes it.
SHAPES = {
    "one turn": [_chat(_ASKED, _ANSWERED), {"instruction": _ASKED["content"], "output": _ANSWERED["content"]}],
    "several turns": [_chat(_ASKED, _ANSWERED, *_AGAIN)],
    "system message": [
        _chat({"role": "system", "content": SYSTEM}, _ASKED, _ANSWERED),
        _chat({"role": "developer", "content": SYSTEM}, _ASKED, _ANSWERED),
        _chat(_ASKED, _ANSWERED, system=[{"type": "text", "text": SYSTEM}]),
    ],
    "reasoning": [
        _chat(_ASKED, _REASONED),
        _chat(_ASKED, _ANSWERED | {"thinking": REASONING}),
        _chat(_ASKED, assistant(f"<think>\n{REASONING}\n</think>\n\n{_ANSWERED['content']}")),
        _chat(_ASKED, assistant([{"type": "thinking", "thinking": REASONING}, _ANSWERED["content"]])),
    ],
    "reasoning in several turns": [
        _chat(_ASKED, _REASONED, _AGAIN[0], _AGAIN[1] | {"reasoning_content": SECOND_REASONING})
    ],
    "one call": _in_each_dialect(["pewter"]),
    "parallel calls": _in_each_dialect(list(WEIGHTS)),
    "reasoned call": [
        _openai(["pewter"], reasonings=({"reasoning_content": REASONING}, {"reasoning_content": SECOND_REASONING}))
    ],
    "call without tools": [{"messages": _openai(["pewter"])["messages"]}],
}
