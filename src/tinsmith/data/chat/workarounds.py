"""The changes to a conversation that some templates need. `WORKAROUNDS` runs from none to all of them."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tinsmith.data.chat.reasoning import ReasoningBlock
from tinsmith.data.records.types import BETWEEN_TEXTS, Message, Tool

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(slots=True)
class EscapedMessage:
    """A message with its control tokens escaped, and its reasoning apart from its `content`."""

    number: int  # in the record
    message: Message
    block: ReasoningBlock | None = None
    is_trained: bool = False

    @property
    def reasoning(self) -> str:
        return self.block.text if self.block else ""


@dataclass(frozen=True, eq=False)
class Workaround:
    folds_from: int | None = None  # from this message on, a system message becomes the start of the user's
    fills: bool = False  # calls get ids of one pattern, and tools whatever parts they lack

    def messages(self, chat: list[EscapedMessage]) -> list[EscapedMessage]:
        chat = chat if self.folds_from is None else _folded(chat, self.folds_from)
        return _linked(chat, renames=self.fills) if any("tool_calls" in each.message for each in chat) else chat

    def tools(self, tools: list[Tool] | None) -> list[Tool] | None:
        return [*map(_filled, tools)] if tools and self.fills else tools


WORKAROUNDS = [Workaround(folds_from, fills) for folds_from in (None, 1, 0) for fills in (False, True)]


def _folded(chat: list[EscapedMessage], start: int) -> list[EscapedMessage]:
    """Users' messages that then follow one another are joined, since such templates want the roles to alternate."""
    folded: list[EscapedMessage] = []
    for place, each in enumerate(chat):
        if each.message["role"] == "system" and place >= start:
            each = replace(each, message=each.message | {"role": "user"})
        if folded and folded[-1].message["role"] == each.message["role"] == "user":
            texts = filter(None, (folded.pop().message["content"], each.message["content"]))
            each = replace(each, message=each.message | {"content": BETWEEN_TEXTS.join(texts)})
        folded.append(each)
    return folded


def _linked(chat: list[EscapedMessage], *, renames: bool) -> list[EscapedMessage]:
    """Each call has an id, and each result its call's id and name: dialects give one of them, or only the order."""
    linked, count = [], 0
    waiting: list[tuple[Any, dict[str, Any]]] = []  # the calls with no result yet, each after its own id
    for each in chat:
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
            place = ids.index(own_id) if own_id and own_id in ids else names.index(name) if name in names else 0
            _, call = waiting.pop(place)
            message = message | {"name": call["function"]["name"], "tool_call_id": call["id"]}
        linked.append(replace(each, message=message))
    # Most templates write no ids, so results must stand in the order of their calls.
    ids = [call["id"] for each in linked for call in each.message.get("tool_calls", ())]
    order = {own_id: place for place, own_id in enumerate(ids)}

    def call_of(each: EscapedMessage) -> int:
        return order.get(each.message.get("tool_call_id"), len(ids))

    return [each for _, run in groupby(linked, lambda each: each.message["role"]) for each in sorted(run, key=call_of)]


def _filled(tool: Tool) -> Tool:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    lacking = {"description": "", "parameters": _NO_PARAMETERS}
    return tool | {"function": function | {key: value for key, value in lacking.items() if not function.get(key)}}
