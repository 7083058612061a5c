"""Conversations, as `messages` or in ShareGPT's words, checked and brought to the one form that chat templates take."""

import json
from dataclasses import dataclass
from typing import Any

from tinsmith.data.scanning import TypedNumber

RECORD_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_KEY_ALIASES = {"role": ("from", "speaker"), "content": ("value", "text")}
_SHOWN_CHARACTERS = 60

Message = dict[str, Any]


class RecordError(ValueError):
    """What is wrong with one record. Whoever catches it knows the file and the line."""


@dataclass(frozen=True)
class Conversation:
    line: int
    messages: list[Message]
    tools: list[Any] | None = None

    def answer_positions(self) -> list[int]:
        """The messages to train on: the assistant's, but for an opening greeting, blanks and those of weight 0."""
        return [
            position
            for position, message in enumerate(self.messages)
            if position > 0
            and message["role"] == "assistant"
            and message.get("weight") != 0
            and (message["content"].strip() or message.get("tool_calls"))
        ]


def messages_of(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list):
        raise RecordError(f'"{name}" must be a list, not {show(value)}; write {RECORD_EXAMPLE}')
    return [_message(each, f"message {index}") for index, each in enumerate(value, 1)]


def tools_of(value: Any) -> list[Any] | None:
    if value and not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise RecordError(f'"tools" must be a list of objects, not {show(value)}')
    return value or None


def _message(value: Any, name: str) -> Message:
    if not isinstance(value, dict):
        raise RecordError(f"{name} must be an object, not {show(value)}; write {RECORD_EXAMPLE}")
    # Exports from tables write null for a field that is absent.
    fields = {key.strip().lower(): field for key, field in value.items() if field is not None}
    for key, aliases in _KEY_ALIASES.items():
        for alias in aliases:
            if key not in fields and alias in fields:
                fields[key] = fields.pop(alias)
    role = str(fields.get("role")).strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise RecordError(f'{name} has the "role" {show(fields.get("role"))}; use one of {", ".join(_ROLES)}')
    content = fields.get("content", "" if fields.get("tool_calls") else None)
    if content is None:
        raise RecordError(f'{name} has no "content"; add its text or remove the message')
    if fields.get("weight", 1) not in (0, 1):
        raise RecordError(f'{name} has the "weight" {show(fields["weight"])}; use 1 to train on it or 0 not to')
    return {**fields, "role": role, "content": text_of(content, name)}


def text_of(content: Any, name: str) -> str:
    if isinstance(content, list):
        return "".join(_part_text(part, name) for part in content)
    if isinstance(content, dict):
        return _part_text(content, name)
    if isinstance(content, TypedNumber):
        return content.typed
    return content if isinstance(content, str) else json.dumps(content, default=str)


def _part_text(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise RecordError(f'{name} holds {show(part)}, which is not text; use a string or parts with a "text" field')
    return text


def show(value: Any, characters: int = _SHOWN_CHARACTERS) -> str:
    shown = json.dumps(value, ensure_ascii=False, default=str)
    return shown if len(shown) <= characters else shown[:characters] + "..."
