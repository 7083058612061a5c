"""Checks a row against its record: each message's text, reasoning and calls, and each tool, must stand in it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tinsmith.data.chat.workarounds import EscapedMessage
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import Tool
from tinsmith.errors import Phrase

_WORD = re.compile(r"\w+")


def check_message(escaped: EscapedMessage, row: str) -> None:
    """The reasoning of a turn that is only context may be dropped: that is how the model is used."""
    message = escaped.message
    if not _stands_in(row, message["content"]):
        what = "the tool's result in" if message["role"] == "tool" else "the text of"
        raise _left_out(f"{what} message {escaped.number}{', beside its call' * ('tool_calls' in message)}")
    if escaped.is_trained and not _stands_in(row, escaped.reasoning):
        raise _left_out(f"the reasoning of message {escaped.number}")
    for number, call in enumerate(message.get("tool_calls", ()), 1):
        function = call["function"]
        if not all(_stands_in(row, text) for text in (function["name"], *_texts(function["arguments"]))):
            raise _left_out(f"call {number} of message {escaped.number}")


def check_tools(tools: list[Tool], row: str) -> None:
    for tool in tools:
        function = tool.get("function")
        texts = list(_texts(tool))
        if isinstance(function, dict):
            parameters = function.get("parameters")
            names = parameters.get("properties") if isinstance(parameters, dict) else None
            texts = [*_texts([function.get("name"), function.get("description")]), *(names or ())]
        if not all(_stands_in(row, str(text)) for text in texts):
            raise _left_out("the tools")


def _left_out(what: str) -> RecordError:
    remedy = Phrase("remove that, or choose a {model} that takes it")
    return RecordError(f"the model's chat template leaves out {what}", remedy)


def _stands_in(row: str, text: str) -> bool:
    """A template may trim a text, or write it as JSON or Python would. Its words remain, in their order."""
    if text.strip() in row or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in row:
        return True
    at = 0
    for word in _WORD.findall(text):
        found = (start + len(each) for each in (word, json.dumps(word)[1:-1]) if (start := row.find(each, at)) >= 0)
        if not (at := next(found, 0)):
            return False
    return True


def _texts(value: Any) -> Iterator[str]:
    """The names, strings and numbers in it. Each template has its own words for truth values and null."""
    if isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
