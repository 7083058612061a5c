"""The few forms that every record is brought to, whatever file it came from."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.data.conversations import Conversation, Message, RecordError, messages_of, show, text_of, tools_of
from tinsmith.data.layouts import FIELD_OPTIONS, Layout, layouts_of
from tinsmith.data.library import InputError
from tinsmith.data.options import DataOptions
from tinsmith.data.scanning import STARTS_AS_JSON, TypedNumber, parse_json

_BETWEEN_PROMPTS = "\n\n"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Passage:
    """A piece of a text file."""

    text: str
    opens_file: bool


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    continues_prompt: bool

    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.completion}]


Record = Text | Passage | Pair | Conversation


def fields_of(value: Any) -> dict[str, Any]:
    """A bare string is a text, and a bare list a conversation."""
    if not isinstance(value, dict | str | list):
        raise RecordError(f'the record must be an object such as {{"text": "..."}}, not {show(value)}')
    if isinstance(value, str) and STARTS_AS_JSON.match(value):
        raise RecordError(
            'the record is a string that holds JSON; encode it only once, or if it is text, write {"text": "..."}'
        )
    return value if isinstance(value, dict) else {"text" if isinstance(value, str) else "messages": value}


def choose_layout(fields: dict[str, Any], options: DataOptions) -> Layout:
    """A table that mixes kinds of record leaves the others' fields empty.

    A prompt that lacks its answer is no other kind: the "text" beside it, as Alpaca has one, is that prompt again.
    """
    layouts = layouts_of(tuple(fields), options)
    filled = (each for each in layouts if not all(is_blank(fields[key]) for key in (each.answer, *each.prompts)))
    layout = next(filled, layouts[0])
    # A "system" that is no text describes something else, and is listed as not trained on.
    return replace(layout, system=None) if layout.system and _system(fields, layout.system) is None else layout


def read_record(fields: dict[str, Any], layout: Layout, line: int) -> Record | str:
    """The record, or else why it has nothing to train on."""
    answer = fields[layout.answer]
    if is_blank(answer):
        return f"whose {show(layout.answer)} is empty"
    if layout.kind == "text":
        return Text(_text(fields, layout.answer))

    tools = tools_of(_unpacked(fields[layout.tools], layout.tools)) if layout.tools else None
    system = (layout.system and _system(fields, layout.system)) or ""
    if layout.kind == "messages":
        messages = messages_of(_unpacked(answer, layout.answer), layout.answer)
    elif isinstance(first := fields[layout.prompts[0]], list) and len(layout.prompts) == 1:
        messages = [message | {"weight": 0} for message in messages_of(first, layout.prompts[0])]
        messages += messages_of(answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}], "")
    elif all(_is_missing(fields[key]) for key in layout.prompts):
        return f"whose {show(layout.prompts[0])} is null"
    else:
        prompt = _BETWEEN_PROMPTS.join(_text(fields, key) for key in layout.prompts if not is_blank(fields[key]))
        pair = Pair(prompt, _text(fields, layout.answer), layout.continues_prompt)
        if not system.strip() and not tools:
            return pair
        messages = pair.messages()

    conversation = Conversation(line, _opened_by(system, messages) if system.strip() else messages, tools)
    return conversation if conversation.answer_positions() else "with no answer from the assistant"


def _opened_by(system: str, messages: list[Message]) -> list[Message]:
    """Many templates refuse or drop a second system message."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    joined = _BETWEEN_PROMPTS.join(dict.fromkeys([system, messages[0]["content"]]))
    return [messages[0] | {"content": joined}, *messages[1:]]


def _system(fields: dict[str, Any], key: str) -> str | None:
    if not isinstance(fields[key], list | dict):
        return _text(fields, key)
    with suppress(RecordError):
        return text_of(fields[key], key)
    return None


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return _is_missing(value) or (isinstance(value, str) and (not value or value.isspace()))


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields[key]
    if isinstance(value, dict) and "0" in value:
        raise RecordError(f'{show(key)} holds a whole column; in pandas, save with to_json(orient="records")')
    if isinstance(value, list | dict):
        raise RecordError(
            f"{show(key)} holds {show(value)}, which is not text; make it a string, "
            f"or name other fields with {FIELD_OPTIONS}"
        )
    if isinstance(value, TypedNumber):
        return value.typed
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{show(key)} holds bytes that are not UTF-8 text; name another field") from None
    return "" if _is_missing(text) else json.dumps(text) if isinstance(text, bool) else str(text)


def _unpacked(value: Any, key: str) -> Any:
    """A table's cell can hold a list only as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        return parse_json(value)
    except InputError as error:
        raise RecordError(f"inside {show(key)}: {error}") from None
