"""Reads a record from its fields: `choose_layout` settles which of them count, and `read_record` reads those."""

import ast
import json
import math
import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from tinsmith.data.errors import RecordError, WrongKindError, show
from tinsmith.data.json_values import STARTS_AS_JSON, TypedNumber, check_value, parse_json
from tinsmith.data.records.dialects import ROLES, messages_of, text_of, tools_of
from tinsmith.data.records.layouts import (
    FIELD_OPTIONS,
    NEVER_SHOWN,
    Layout,
    is_message,
    listed,
    plain_name,
    preference_error,
    single_message_error,
)
from tinsmith.data.records.types import BETWEEN_TEXTS, REASONING, Conversation, Message, Pair, Record, Text, opened_by
from tinsmith.errors import Phrase

Fields = dict[str, Any]

NO_ANSWER = "with no answer from the assistant"
_SPEAKERS = {*ROLES, "customer", "client", "agent"}
THUMBS = dict.fromkeys(("up", "thumbsup", "thumbup", "upvote", "like", "\N{THUMBS UP SIGN}"), True)
THUMBS |= dict.fromkeys(("down", "thumbsdown", "thumbdown", "downvote", "dislike", "\N{THUMBS DOWN SIGN}"), False)
_VERDICTS = {"false": False, "true": True, "bad": False, "good": True} | THUMBS
# A string, or else what tells numpy's way to print a list from Python's: no commas, and array(...) around inner ones.
_NUMPY = re.compile(r"""("(?>(?:[^"\\]+|\\.)*)"|'(?>(?:[^'\\]+|\\.)*)'|})(\s+(?=["'{]))?|\barray(?=\()|,\s*dtype=\w+""")
_LONGEST_MARK = 3  # of a choice


def fields_of(value: Any) -> Fields:
    """A bare string is a text, and a bare list a conversation. A reader's `RecordError` is raised here."""
    if isinstance(value, RecordError):
        raise value
    if not isinstance(value, dict | str | list):
        raise RecordError(f'the record must be an object such as {{"text": "..."}}, not {show(value)}')
    if isinstance(value, str) and STARTS_AS_JSON.match(value):
        remedy = 'encode it only once, or if it is text, write {"text": "..."}'
        raise RecordError("the record is a string that holds JSON", remedy)
    return value if isinstance(value, dict) else {"text" if isinstance(value, str) else "messages": value}


def choose_layout(fields: Fields, layouts: list[Layout]) -> Layout:
    """A table that mixes kinds of record leaves the others' fields empty.

    A prompt that lacks its answer is no other kind: the "text" beside it, as Alpaca has one, is that prompt again.
    """
    layout = layouts[0]
    if len(layouts) > 1:
        own = ((each, (each.answer, *(key for key in each.prompts if key not in each.further))) for each in layouts)
        layout = next((each for each, keys in own if not all(is_blank(fields[key]) for key in keys)), layout)
    if layout.label is not None and not is_blank(fields[layout.label]):
        _check_label(fields[layout.label], layout.label, layout)
    if layout.role is not None and str(fields[layout.role]).strip().lower() in _SPEAKERS:
        raise single_message_error(Phrase(", or to train on each as text, add {}", layout.settings))
    for key in layout.strays:
        _check_stray(fields, key, layout)
    unused = [key for key in layout.further if _repeats(fields, key, layout)]
    # One that is no text describes something else.
    unused += [key for key in (layout.system, layout.reasoning) if key is not None and _optional(fields, key) is None]
    unused += [key for key in layout.choices if are_settings(fields[key])]
    if layout.reply is not None and not _lacks_answer(fields, layout):
        unused.append(layout.reply)
    return layout.without(tuple(unused)) if unused else layout


def read_record(fields: Fields, layout: Layout) -> Record | str:
    """The record, or else why it has nothing to train on."""
    answer = fields[layout.answer]
    if layout.is_bare_pair and type(answer) is str and answer.strip():  # as most records are, so it is kept short
        prompt, context = fields[layout.prompts[0]], fields[layout.prompts[1]] if len(layout.prompts) > 1 else ""
        if type(prompt) is type(context) is str and prompt.strip():
            return Pair(prompt + BETWEEN_TEXTS + context if context.strip() else prompt, answer)
    if is_blank(answer):
        return f"whose {show(layout.answer)} is empty"
    if layout.weight is not None and fields[layout.weight] in (0, "0"):
        return f"whose {show(layout.weight)} is 0"
    if layout.kind == "text":
        return Text(answer if type(answer) is str else as_text(answer, layout.answer))
    if layout.kind == "messages":
        messages = messages_of(parse_list(answer, layout.answer), layout.answer)
        reply = _reply(fields[layout.reply], layout.reply) if layout.reply else []
        return _conversation(fields, layout, messages + reply)
    prompt = fields[layout.prompts[0]]
    if isinstance(prompt, list) and len(layout.prompts) == 1:
        context = [message | {"weight": 0} for message in messages_of(prompt, layout.prompts[0])]
        return _conversation(fields, layout, context + _reply(answer, layout.answer))
    if is_messages(prompt):
        cause = f"{show(layout.prompts[0])} is a list of messages, to which {show(layout.prompts[1])} cannot be added"
        bare = Layout("pair", layout.answer, layout.prompts[:1])
        raise RecordError(cause, _move_or_leave_out("one of the messages", bare))
    if all(is_missing(fields[key]) for key in layout.prompts):
        return f"whose {show(layout.prompts[0])} is null"
    texts = [as_text(fields[key], key) for key in layout.prompts if not is_blank(fields[key])]
    if is_messages(answer):
        messages = _reply(answer, layout.answer)  # which may start with the prompt again
        asked = Pair(BETWEEN_TEXTS.join(texts), "").messages()[: messages[0]["role"] == "assistant"]
        return _conversation(fields, layout, asked + messages)
    completion = as_text(answer, layout.answer)
    pair = Pair(BETWEEN_TEXTS.join(texts + listed_choices(fields, layout, completion)), completion)
    around = (layout.system, layout.tools, layout.history, layout.reasoning)
    if all(key is None or is_blank(fields[key]) or fields[key] in ([], "[]") for key in around):
        return pair
    messages = [*_history(fields, layout.history), *pair.messages()]
    if reasoning := layout.reasoning and _optional(fields, layout.reasoning):
        messages[-1][REASONING] = reasoning
    return _conversation(fields, layout, messages)


def _conversation(fields: Fields, layout: Layout, messages: list[Message]) -> Conversation | str:
    tools = tools_of(parse_list(fields[layout.tools], layout.tools)) if layout.tools else None
    system = layout.system and _optional(fields, layout.system)
    conversation = Conversation(opened_by(system, messages) if system else messages, tools)
    return conversation if conversation.answer_positions() else NO_ANSWER


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and is_message(value[0])


def _lacks_answer(fields: Fields, layout: Layout) -> bool:
    """Whether the messages end without one, and their record has one."""
    if is_blank(fields[layout.answer]) or is_blank(fields[layout.reply or ""]):
        return False
    messages = messages_of(parse_list(fields[layout.answer], layout.answer), layout.answer)
    return not messages or messages[-1]["role"] != "assistant"


def _reply(value: Any, key: str) -> list[Message]:
    is_whole = isinstance(value, dict) and "type" not in value
    message = value if is_whole else {"role": "assistant", "content": value}
    return messages_of(value if isinstance(value, list) else [message], key)


def _optional(fields: Fields, key: str) -> str | None:
    """Its text, which is empty if the field is blank, or else None."""
    if is_blank(value := fields[key]):
        return ""
    if isinstance(value, bool):
        return None
    if not isinstance(value, list | dict):
        return as_text(value, key)
    with suppress(RecordError):
        return text_of(value, key)
    return None


def _repeats(fields: Fields, key: str, layout: Layout) -> bool:
    """Data sets often keep the prompt a second time, or the whole example as some model would be given it."""
    text = fields[key]
    earlier = [fields[other] for other in layout.prompts[: layout.prompts.index(key)] if not is_blank(fields[other])]
    if is_blank(text) or not isinstance(text, str) or not all(isinstance(each, str) for each in earlier):
        return is_blank(text) or isinstance(fields[layout.prompts[0]], list)
    may_be_whole = plain_name(key) in ("text", "prompt") and bool(earlier)
    is_whole = may_be_whole and all(each.strip() in text for each in earlier)
    return is_whole or any(text.strip() in each for each in earlier)


def _check_stray(fields: Fields, key: str, layout: Layout) -> None:
    value = fields[key]
    if is_blank(value) or value in ([], {}, "[]") or isinstance(value, bool):
        return
    held = json.dumps([fields[each] for each in layout.used], default=str)
    if not (isinstance(value, str) and json.dumps(value.strip())[1:-1] in held):
        cause = f"{show(key)} belongs to the example, but the model would see only {listed(layout.used)}"
        if plain_name(key).startswith(NEVER_SHOWN):
            remedy = Phrase("Tinsmith takes no video or sound, so to train without it, add {}", layout.settings)
            raise WrongKindError(cause, remedy)
        place = "one of the messages" if layout.kind == "messages" else "the text that is read"
        raise WrongKindError(cause, _move_or_leave_out(place, layout))


def _move_or_leave_out(place: str, layout: Layout) -> Phrase:
    return Phrase("write it into {}, or to train without it, add {}", place, layout.settings)


def verdict_of(value: Any) -> bool | None:
    """Whether it calls an answer good. None if it does not clearly say."""
    return _VERDICTS.get(plain_name(str(value)))


def _check_label(value: Any, key: str, layout: Layout) -> None:
    verdict = verdict_of(value)
    if verdict is False or (verdict and not layout.is_named):
        raise preference_error(f"{show(key)} marks each answer as good or bad")
    if not layout.is_named:
        remedy = Phrase(
            "if it marks good and bad answers, as in preference data, give {objective:kto}; if it is the answer, name "
            "it with {completion_field}; to leave it out, add {}",
            layout.settings,
        )
        raise WrongKindError(f"{show(key)} would not be trained on", remedy)


def _history(fields: Fields, key: str | None) -> list[Message]:
    """Earlier exchanges, as messages or as Alpaca's pairs. They are context."""
    history = (key and parse_list(fields[key], key)) or []
    if isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history):
        history = [message for each in history for message in Pair(*each).messages()]
    return [message | {"weight": 0} for message in messages_of(history, key or "")]


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if type(value) is str else is_missing(value)


def as_text(value: Any, key: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict) and "0" in value:
        raise RecordError(f"{show(key)} holds a whole column", 'in pandas, save with to_json(orient="records")')
    if isinstance(value, list | dict):
        remedy = Phrase("make it a string, or name other fields with {}", FIELD_OPTIONS)
        raise RecordError(f"{show(key)} holds {show(value)}, which is not text", remedy)
    if isinstance(value, TypedNumber):
        return value.typed
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{show(key)} holds bytes that are not UTF-8 text", "name another field") from None
    return "" if is_missing(text) else json.dumps(text) if isinstance(text, bool) else str(text)


def parse_list(value: Any, key: str) -> Any:
    """A cell holds a list as JSON, or as pandas prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return None if is_blank(value) else value
    where = f'inside "{key}"'
    try:
        if not value.startswith("[{'"):  # as pandas prints messages, which then need not fail as JSON first
            return parse_json(value, where)
    except RecordError:
        pass
    try:
        printed = ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), value.strip()))
        check_value(printed, 0)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return parse_json(value, where)  # which raises, and says more
    return json.loads(json.dumps(printed, default=str, skipkeys=True))


def are_settings(value: Any) -> bool:
    """A request's "options", such as a temperature, are no choices."""
    return isinstance(value, dict) and "text" not in value and any(len(mark) > _LONGEST_MARK for mark in value)


def listed_choices(fields: dict[str, Any], layout: Layout, answer: str) -> list[str]:
    """A multiple-choice question's choices, as one text with a line for each; or nothing."""
    if not layout.choices:
        return []
    key, *others = layout.choices
    choices = [fields[each] for each in layout.choices] if others else parse_list(fields[key], key)
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    if not isinstance(choices, dict):
        return [] if choices is None else [as_text(choices, key)]
    texts = {str(mark): as_text(choice, key) for mark, choice in choices.items() if not is_blank(choice)}
    index = re.fullmatch(r"\s*(\d{1,2})(\.0)?\s*", answer)
    if texts and index and int(index[1]) <= len(texts) and index[1] not in texts:
        cause = f"{show(layout.answer)} is the number {answer}, which may count {show(key)} from 0 or from 1"
        raise RecordError(cause, "write the choice's letter")
    are_marked = all(re.match(rf"\(?{re.escape(mark)}[.):]", text, re.IGNORECASE) for mark, text in texts.items())
    return ["\n".join(text if are_marked else f"{mark}. {text}" for mark, text in texts.items())] if texts else []
