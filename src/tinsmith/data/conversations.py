"""The one form that every conversation is brought to. `dialects` reads the others.

A message has a `role` (system, user, assistant or tool) and a string as its `content`. An assistant's may have
`reasoning_content`, and `tool_calls` in OpenAI's form but with an object as the arguments. Other fields pass through.
"""

from dataclasses import dataclass
from typing import Any

BETWEEN_TEXTS = "\n\n"
REASONING = "reasoning_content"

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] | None = None

    def answer_positions(self) -> list[int]:
        """The messages to train on: the assistant's, but for an opening greeting, blanks and those of weight 0."""
        return [
            position
            for position, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and position > 0
            and message.get("weight") != 0
            and (message["content"].strip() or "tool_calls" in message)
        ]


def opened_by(system: str, messages: list[Message]) -> list[Message]:
    """Many templates refuse or drop a second system message."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    joined = BETWEEN_TEXTS.join(dict.fromkeys([system, messages[0]["content"]]))
    return [messages[0] | {"content": joined}, *messages[1:]]
