"""The forms in which a conversation is given to a template, from the plainest to the most altered."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tinsmith.data.chat.thoughts import Thought
from tinsmith.data.conversations import BETWEEN_TEXTS, Message, Tool

STAND_IN_TEXT = re.compile(r"Qz(\d+)(text|thought)zQ")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(slots=True)
class Said:
    """A message with its control tokens escaped, and its reasoning apart from its `content`."""

    number: int  # in the record
    message: Message
    thought: Thought | None = None
    is_trained: bool = False

    @property
    def reasoning(self) -> str:
        return self.thought.text if self.thought else ""


# Of each message: its role, whether it has text and reasoning, its number of calls, and whether it is trained on.
Shape = tuple[tuple[tuple[str, bool, bool, int, bool], ...], bool]


@dataclass(frozen=True, eq=False)
class Form:
    folds_from: int | None = None  # from this message on, a system message becomes the start of the user's
    fills: bool = False  # calls get ids of one pattern, and tools whatever parts they lack

    def messages(self, said: list[Said]) -> list[Said]:
        said = said if self.folds_from is None else _folded(said, self.folds_from)
        return _linked(said, renames=self.fills) if any("tool_calls" in each.message for each in said) else said

    def tools(self, tools: list[Tool] | None) -> list[Tool] | None:
        return [*map(_filled, tools)] if tools and self.fills else tools


FORMS = [Form(folds_from, fills) for folds_from in (None, 1, 0) for fills in (False, True)]


def shape_of(said: list[Said], tools: list[Tool] | None) -> Shape:
    messages = ((each.message, bool(each.reasoning), each.is_trained) for each in said)
    return tuple(
        (message["role"], bool(message["content"]), reasons, len(message.get("tool_calls", ())), is_trained)
        for message, reasons, is_trained in messages
    ), bool(tools)


def stand_in(shape: Shape, opening: str, closing: str) -> tuple[list[Said], list[Tool] | None]:
    """A conversation of that shape in which no text can be taken for another, or for the template's own."""
    said = []
    for number, (role, has_text, reasons, call_count, is_trained) in enumerate(shape[0], 1):
        message: Message = {"role": role, "content": f"Qz{number}textzQ" * has_text}
        if call_count:
            names = (f"Qz{number}call{call}zQ" for call in range(call_count))
            functions = ({"name": name, "arguments": {f"{name}key": f"{name}value"}} for name in names)
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        thought = Thought(opening, f"Qz{number}thoughtzQ", closing) if reasons else None
        said.append(Said(number, message, thought, is_trained))
    parameters = {"type": "object", "properties": {"Qzparameter": {"type": "string", "description": "text"}}}
    function = {"name": "Qztool", "description": "Qzdescription", "parameters": parameters}
    return said, [{"type": "function", "function": function}] if shape[1] else None


def _folded(said: list[Said], start: int) -> list[Said]:
    """Users' messages that then follow one another are joined, since such templates want the roles to alternate."""
    folded: list[Said] = []
    for place, each in enumerate(said):
        if each.message["role"] == "system" and place >= start:
            each = replace(each, message=each.message | {"role": "user"})
        if folded and folded[-1].message["role"] == each.message["role"] == "user":
            texts = filter(None, (folded.pop().message["content"], each.message["content"]))
            each = replace(each, message=each.message | {"content": BETWEEN_TEXTS.join(texts)})
        folded.append(each)
    return folded


def _linked(said: list[Said], *, renames: bool) -> list[Said]:
    """Each call has an id, and each result its call's id and name: dialects give one of them, or only the order."""
    linked, count = [], 0
    waiting: list[tuple[Any, dict[str, Any]]] = []  # the calls with no result yet, each after its own id
    for each in said:
        message = each.message
        if "tool_calls" in message:
            waiting = []
            for call in message["tool_calls"]:
                count += 1
                own_id = call.get("id")
                waiting.append((own_id, call | {"id": own_id if own_id and not renames else f"call{count:05}"}))
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            ids = [own_id for own_id, _ in waiting]
            names = [call["function"]["name"] for _, call in waiting]
            own_id, name = message.get("tool_call_id"), message.get("name")
            _, call = waiting.pop(
                ids.index(own_id) if own_id and own_id in ids else names.index(name) if name in names else 0
            )
            message = message | {"name": call["function"]["name"], "tool_call_id": call["id"]}
        linked.append(replace(each, message=message))
    # Most templates write no ids, so results must stand in the order of their calls.
    ids = [call["id"] for each in linked for call in each.message.get("tool_calls", ())]
    order = {own_id: place for place, own_id in enumerate(ids)}
    runs = (run for _, run in groupby(linked, lambda each: each.message["role"]))
    return [
        each
        for run in runs
        for each in sorted(run, key=lambda each: order.get(each.message.get("tool_call_id"), len(ids)))
    ]


def _filled(tool: Tool) -> Tool:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    lacking = {"description": "", "parameters": _NO_PARAMETERS}
    return tool | {"function": function | {key: value for key, value in lacking.items() if not function.get(key)}}
