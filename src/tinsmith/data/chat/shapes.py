"""A conversation's shape is all but its texts. What a template does with a shape is found once, on a probe."""

import re

from tinsmith.data.chat.reasoning import ReasoningBlock
from tinsmith.data.chat.workarounds import EscapedMessage
from tinsmith.data.records.types import Message, Tool
from tinsmith.data.tokens.encoder import Spans
from tinsmith.data.tokens.markers import CLOSING_TAG, OPENING_TAG, Markers

# Of each message: its role, whether it has text and reasoning, its number of calls, and whether it is trained on.
Shape = tuple[tuple[tuple[str, bool, bool, int, bool], ...], bool]

_PROBE_TEXT = re.compile(r"Qz(\d+)(text|reasoning)zQ")


def shape_of(chat: list[EscapedMessage], tools: list[Tool] | None) -> Shape:
    messages = ((each.message, bool(each.reasoning), each.is_trained) for each in chat)
    return tuple(
        (message["role"], bool(message["content"]), reasons, len(message.get("tool_calls", ())), is_trained)
        for message, reasons, is_trained in messages
    ), bool(tools)


def probe_of(shape: Shape) -> tuple[list[EscapedMessage], list[Tool] | None]:
    """A conversation of that shape in which no text can be taken for another, or for the template's own."""
    chat = []
    for number, (role, has_text, reasons, call_count, is_trained) in enumerate(shape[0], 1):
        message: Message = {"role": role, "content": f"Qz{number}textzQ" * has_text}
        if call_count:
            names = (f"Qz{number}call{call}zQ" for call in range(call_count))
            functions = ({"name": name, "arguments": {f"{name}key": f"{name}value"}} for name in names)
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        block = ReasoningBlock(f"{OPENING_TAG}\n", f"Qz{number}reasoningzQ", f"\n{CLOSING_TAG}\n\n")
        chat.append(EscapedMessage(number, message, block if reasons else None, is_trained))
    parameters = {"type": "object", "properties": {"Qzparameter": {"type": "string", "description": "text"}}}
    function = {"name": "Qztool", "description": "Qzdescription", "parameters": parameters}
    return chat, [{"type": "function", "function": function}] if shape[1] else None


class RowPattern:
    """A probe's rows with a gap for each text, which spare most conversations two renderings for every answer.

    It serves a conversation of its shape if the template renders that, as a whole, just as it did the probe.
    """

    def __init__(self, whole: str, rows: list[Spans], keywords: Markers) -> None:
        self._keywords = keywords
        self._whole = _with_gaps(whole)
        self._rows = [[*map(_with_gaps, row)] for row in rows]
        # Otherwise the whole does not show how a row would trim a text.
        self._shows_all = len(rows) == 1 and whole.startswith("".join(rows[0]))

    def filled(self, chat: list[EscapedMessage], whole: str) -> list[Spans] | None:
        typed = [text for each in chat for text in (each.message["content"], each.reasoning)]
        if self._keywords.are_in("".join(typed)):
            return None
        trimmed = [*map(str.strip, typed)]
        for texts in (typed, trimmed) if self._shows_all else [typed] * (typed == trimmed):
            if self._whole.format(*texts) == whole:
                return [[span.format(*texts) for span in row] for row in self._rows]
        return None


def keywords_of(source: str) -> Markers:
    """The tags and commands, such as /no_think, that a template may look for in a text, and render any prompt by."""
    return Markers(re.findall(r"</?\w+>|/\w+", source))


def _with_gaps(text: str) -> str:
    def gap(found: re.Match[str]) -> str:
        return f"{{{2 * (int(found[1]) - 1) + (found[2] == 'reasoning')}}}"

    return _PROBE_TEXT.sub(gap, text.replace("{", "{{").replace("}", "}}"))
