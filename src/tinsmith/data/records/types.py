"""The few forms that every record is brought to, whatever file and dialect it came from.

A message has a `role` (system, user, assistant or tool) and a string as its `content`. An assistant's may have
`reasoning_content`, and `tool_calls` in OpenAI's form but with an object as the arguments. Other fields pass through.
A picture stands in the content as a mark, which holds its digest.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BETWEEN_TEXTS = "\n\n"
REASONING = "reasoning_content"


def picture_mark(name: str) -> str:
    """Between two characters of Unicode's private use, which no template takes for white space or for a word."""
    return f"\U000f0e00{name}\U000f0e01"


PICTURE = re.compile(picture_mark("([0-9a-f]{64})"))
PICTURE_TAG = "<image>"  # where LLaVA and LLaMA-Factory put one

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Passage:
    """A piece of a text file."""

    text: str
    opens_file: bool


@dataclass(slots=True)
class Pair:
    prompt: str
    completion: str

    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.completion}]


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


@dataclass(slots=True)
class Judged:
    """Two answers to one prompt, or one by itself. Each comes with the prompt, which is never trained on."""

    good: Pair | Conversation | None
    bad: Pair | Conversation | None
    is_text: bool = False  # the answers go on from the prompt as it stands, with no chat template


Record = Text | Passage | Pair | Conversation | Judged


def as_parts(content: str, picture: Callable[[str], dict[str, str]]) -> list[dict[str, str]]:
    """A content's texts and pictures. `picture` gives the part for a digest."""
    pieces = enumerate(PICTURE.split(content))
    return [picture(each) if at % 2 else {"type": "text", "text": each} for at, each in pieces if each]


def has_tag(message: Message) -> bool:
    """Whether a user's message shows a picture's place by a typed tag."""
    return message["role"] == "user" and PICTURE_TAG in message["content"]


def opened_by(system: str, messages: list[Message]) -> list[Message]:
    """The messages after a system message, which joins their own: many templates refuse or drop a second."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    joined = BETWEEN_TEXTS.join(dict.fromkeys([system, messages[0]["content"]]))
    return [messages[0] | {"content": joined}, *messages[1:]]
