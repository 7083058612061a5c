"""How a template words reasoning. Each thought that a turn opens must hold its reasoning, and close once."""

import re
from dataclasses import dataclass

from tinsmith.data.chat.template import ANSWER, ANSWERED, ASKED, THOUGHT, Template, made_up_calls
from tinsmith.data.conversations import REASONING, Message
from tinsmith.data.mistakes import RecordError

TAGS = OPENING_TAG, CLOSING_TAG = "<think>", "</think>"
_FIELDS = (REASONING, "reasoning", "thinking")


@dataclass(frozen=True, slots=True)
class Thought:
    opening: str
    text: str
    closing: str


class Thoughts:
    """`field` is where the template looks for reasoning. It is given `inline` if it has none, and keeps that."""

    def __init__(self, template: Template) -> None:
        self.field, found = _find_field(template)
        self._opening, self._closing = found or (f"{OPENING_TAG}\n", f"\n{CLOSING_TAG}\n\n")
        self._opens, self._closes = self._opening.strip(), self._closing.strip()
        self._tags = list(dict.fromkeys([TAGS, (self._opens, self._closes)]))
        # A model with a switch has tags of its own, and other tags must not be taught in their place.
        self._has_tags = bool(found) or CLOSING_TAG in template.source or not (self.field or template.turned_on)
        inline = ANSWERED | {"content": self._opening + THOUGHT + self._closing + ANSWER}
        self.inline = (
            not self.field and self._has_tags and THOUGHT in template.trial([ASKED, inline], **template.turned_on)
        )
        opens, closes = map(re.escape, (self._opens, self._closes))
        self._begun = re.compile(rf"(?:{opens}\s*(?:{closes}\s*)?|{CLOSING_TAG}\s*)\Z")
        self._empty = re.compile(rf"\s*(?:{opens}\s*)?{closes}\s*")

    def split(self, message: Message) -> tuple[Thought | None, str]:
        """The reasoning of an assistant's message, from its field or from the start of its text, and the answer."""
        content, own = message["content"], message.get(REASONING, "").strip()
        for opens, closes in self._tags:
            if opens not in content and closes not in content:
                continue
            start, found, answer = content.partition(closes)
            is_opened = start.lstrip().startswith(opens)
            if is_opened and not found:
                raise RecordError(f"an answer opens a thought with {opens} and never closes it; add {closes}")
            # A prompt may open the thought, and then what a model wrote has only its end. Prose only names the tag.
            if is_opened or (found and closes == CLOSING_TAG and opens not in start and start[-1:] not in (*" `'\"",)):
                text = start.replace(opens, "", 1).strip()
                if own and text and own != text:
                    raise RecordError("an answer has two thoughts, one in its text and one in a field; keep one")
                before, _, after = start.partition(text) if text else (start, "", "")
                spaces = answer[: len(answer) - len(answer.lstrip("\n"))]
                return Thought(before, text or own, after + closes + spaces), answer[len(spaces) :]
        return Thought(self._opening, own, self._closing) if own else None, content

    def begun(self, prompt: str) -> str:
        """The end of a prompt that has opened the thought, or closed it."""
        found = self._begun.search(prompt, max(len(prompt) - 100, 0))
        return found[0] if found else ""

    def after(self, begun: str, body: str) -> str:
        """A turn that the template has worded from its start, without what the prompt has of it."""
        if self._closes in begun:
            return body[empty.end() :] if (empty := self._empty.match(body)) else body
        if begun and self._opens in body:
            rest = body.partition(self._opens)[2]
            return rest.lstrip("\n") if begun.endswith("\n") else rest
        return body

    def completed(self, begun: str, turn: str, reasoning: str) -> str:
        """A template may leave a turn's thought open, or drop its reasoning, since it is written for the past."""
        if not self._has_tags or not (begun or reasoning):
            return turn
        is_open = bool(begun) and self._closes not in begun
        inside, closed, _ = turn.partition(self._closes)
        has_thought = closed and inside.replace(self._opens, "").strip()
        if reasoning and not has_thought:
            rest = turn[len(inside) :] if closed else self._closing + turn
            turn = ("" if is_open else self._opening) + reasoning + rest
        elif is_open and not closed:
            turn = self._closing + turn
        if begun and not is_open and self._closes in turn and reasoning:
            raise RecordError(
                "the model's chat template closes the thought in the prompt, before this answer's reasoning; "
                "leave out the --template-option that turns thinking off, or remove the reasoning"
            )
        if (begun + turn).count(self._opens) > 1:
            raise RecordError("the model's chat template opens an answer's thought twice; choose another --model")
        return turn


def _find_field(template: Template) -> tuple[str | None, tuple[str, str] | None]:
    """The field, and what stands before and after its text. Some templates word it only beside a call."""
    prompt = template.trial([ASKED], ask=True, **template.turned_on)
    for message in (ANSWERED, template.calling(made_up_calls(1))):
        plain = template.trial([ASKED, message], **template.turned_on)
        for field in _FIELDS:
            before, found, after = template.trial([ASKED, message | {field: THOUGHT}], **template.turned_on).partition(
                THOUGHT
            )
            if not found:
                continue
            opening, closing = re.search(rf"{OPENING_TAG}\s*\Z", before), re.match(rf"\s*{CLOSING_TAG}\s*", after)
            if opening and closing:
                return field, (opening[0], closing[0])
            rest = plain[len(prompt) :]
            is_inserted = plain.startswith(prompt) and before.startswith(prompt) and after.endswith(rest)
            tags = before[len(prompt) :], after.removesuffix(rest)
            return field, tags if is_inserted and all(map(str.strip, tags)) else None
    return None, None
