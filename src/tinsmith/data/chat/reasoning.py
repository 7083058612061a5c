"""How a template renders reasoning. A block that a turn opens must hold its reasoning, and close once."""

import re
from dataclasses import dataclass

from tinsmith.data.chat.template import ANOTHER_MODEL, ANSWER, ANSWERED, ASKED, REASONS, Template, probe_calls
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import REASONING, Message
from tinsmith.data.tokens.markers import CLOSING_TAG, OPENING_TAG, THINK_TAGS
from tinsmith.errors import Phrase

_FIELDS = (REASONING, "reasoning", "thinking")


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    opening: str
    text: str
    closing: str


class ReasoningFormat:
    """`field` is where the template looks for reasoning. It is given `inline` if it has none, and keeps that."""

    def __init__(self, template: Template) -> None:
        self.field, found = _find_field(template)
        self._opening, self._closing = found or (f"{OPENING_TAG}\n", f"\n{CLOSING_TAG}\n\n")
        self._opens, self._closes = self._opening.strip(), self._closing.strip()
        self._tags = list(dict.fromkeys([THINK_TAGS, (self._opens, self._closes)]))
        # A model with a switch has tags of its own, and other tags must not be taught in their place.
        self._has_tags = bool(found) or CLOSING_TAG in template.source or not (self.field or template.turned_on)
        inline = ANSWERED | {"content": self._opening + REASONS + self._closing + ANSWER}
        keeps_inline = REASONS in template.probe([ASKED, inline], **template.turned_on)
        self.inline = not self.field and self._has_tags and keeps_inline
        opens, closes = map(re.escape, (self._opens, self._closes))
        self._begun = re.compile(rf"(?:{opens}\s*(?:{closes}\s*)?|{CLOSING_TAG}\s*)\Z")
        self._empty = re.compile(rf"\s*(?:{opens}\s*)?{closes}\s*")

    def split(self, message: Message) -> tuple[ReasoningBlock | None, str]:
        """The reasoning of an assistant's message, from its field or from the start of its text, and the answer."""
        content, own = message["content"], message.get(REASONING, "").strip()
        for opens, closes in self._tags:
            if opens not in content and closes not in content:
                continue
            start, found, answer = content.partition(closes)
            is_opened = start.lstrip().startswith(opens)
            if is_opened and not found:
                raise RecordError(f"an answer opens its reasoning with {opens} and never closes it", f"add {closes}")
            # A prompt may open the block, and then what a model wrote has only its end. Prose only names the tag.
            if is_opened or (found and closes == CLOSING_TAG and opens not in start and start[-1:] not in (*" `'\"",)):
                text = start.replace(opens, "", 1).strip()
                if own and text and own != text:
                    raise RecordError("an answer has reasoning twice, in its text and in a field", "keep one")
                before, _, after = start.partition(text) if text else (start, "", "")
                spaces = answer[: len(answer) - len(answer.lstrip("\n"))]
                return ReasoningBlock(before, text or own, after + closes + spaces), answer[len(spaces) :]
        return ReasoningBlock(self._opening, own, self._closing) if own else None, content

    def begun(self, prompt: str) -> str:
        """The end of a prompt that has opened the reasoning block, or closed it."""
        found = self._begun.search(prompt, max(len(prompt) - 100, 0))
        return found[0] if found else ""

    def after(self, begun: str, body: str) -> str:
        """A turn that the template has rendered from its start, without what the prompt has of it."""
        if self._closes in begun:
            return body[empty.end() :] if (empty := self._empty.match(body)) else body
        if begun and self._opens in body:
            rest = body.partition(self._opens)[2]
            return rest.lstrip("\n") if begun.endswith("\n") else rest
        return body

    def completed(self, begun: str, turn: str, reasoning: str) -> str:
        """A template may leave a turn's block open, or drop its reasoning, since it is written for the past."""
        if not self._has_tags or not (begun or reasoning):
            return turn
        is_open = bool(begun) and self._closes not in begun
        inside, closed, _ = turn.partition(self._closes)
        has_reasoning = closed and inside.replace(self._opens, "").strip()
        if reasoning and not has_reasoning:
            rest = turn[len(inside) :] if closed else self._closing + turn
            turn = ("" if is_open else self._opening) + reasoning + rest
        elif is_open and not closed:
            turn = self._closing + turn
        if begun and not is_open and self._closes in turn and reasoning:
            cause = "the model's chat template closes the reasoning block in the prompt, before this answer's reasoning"
            remedy = Phrase("leave out the {template_option} that turns thinking off, or remove the reasoning")
            raise RecordError(cause, remedy)
        if (begun + turn).count(self._opens) > 1:
            raise RecordError("the model's chat template opens an answer's reasoning twice", ANOTHER_MODEL)
        return turn


def _find_field(template: Template) -> tuple[str | None, tuple[str, str] | None]:
    """The field, and what stands before and after its text. Some templates render it only beside a call."""
    prompt = template.probe([ASKED], ask=True, **template.turned_on)
    for message in (ANSWERED, template.with_calls(probe_calls(1))):
        plain = template.probe([ASKED, message], **template.turned_on)
        for field in _FIELDS:
            text = template.probe([ASKED, message | {field: REASONS}], **template.turned_on)
            before, found, after = text.partition(REASONS)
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
