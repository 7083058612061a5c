"""Conversations to tokens, for training and for generation alike."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from tinsmith.data.chat.template import ANSWER, ANSWERED, ASKED, QUESTION, THOUGHT, Template, Variables, made_up_calls
from tinsmith.data.chat.thoughts import TAGS
from tinsmith.data.chat.wording import Worded, Wording
from tinsmith.data.conversations import REASONING, Conversation, Message, Tool
from tinsmith.data.encoder import Encoder
from tinsmith.data.markers import Markers
from tinsmith.data.mistakes import RecordError
from tinsmith.data.records import Pair
from tinsmith.data.store import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE_NOTE = "the model has no chat template, so it gets a plain one (User: ... Assistant: ...)"
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatEncoder(Encoder):
    """A tokenizer with no chat template is given a plain one, which is saved with it.

    As in transformers, the template alone decides about BOS, which is therefore never doubled.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int] = (), variables: Variables | None = None
    ) -> None:
        super().__init__(tokenizer, stop_ids)
        self.added_template = not tokenizer.chat_template
        if self.added_template:
            tokenizer.chat_template = ("" if self.bos_id is None else "{{ bos_token }}") + _PLAIN_TEMPLATE
        self.template = Template(tokenizer, variables or {})
        # Not every tokenizer calls the tokens that open and close its turns special.
        exchange = self.template.trial([ASKED, ANSWERED, ASKED], ask=True) or self.template.trial([ASKED, ANSWERED])
        own = (token for token in self.added_ids if token in exchange and token not in TAGS and not token.isalnum())
        self.markers = Markers([*self.markers.tokens, *own])
        self.wording = Wording(self.template, self.markers, self.stops)
        self.stops = self.wording.endings.stops
        self.stop_ids = list(dict.fromkeys([*(self.added_ids[stop] for stop in self.stops), *self.stop_ids]))
        bos = str(tokenizer.bos_token or "")
        self._bos = bos if exchange.count(bos) <= 1 else ""  # some models call BOS what opens every turn
        self._templated = self._pattern_of_prompts()

    def prompt(self, messages: list[Message], tools: list[Tool] | None = None) -> Tokens:
        """What the model is given in order to write the next answer."""
        return self.tokens(self.wording.prompt(messages, tools))

    def inner_markers(self) -> dict[int, str]:
        """The control tokens with which an answer marks its reasoning and its calls."""
        turns = []
        for answer in (ANSWERED, ANSWERED | {REASONING: THOUGHT}, made_up_calls(1)):
            with suppress(RecordError):
                turns.append(self.wording.rows(Conversation([ASKED, answer])).rows[0][1])
        closing = self.markers.pattern.findall("".join(turns[:1]).partition(ANSWER)[2])
        found = set(self.markers.pattern.findall("".join(turns[1:]))) - set(closing)
        return {self.added_ids[marker]: marker for marker in found}

    def worded(self, record: Pair | Conversation) -> Worded:
        if isinstance(record, Pair):
            completion = self.without_ending(record.completion)[0]
            record = Conversation(
                Pair(record.prompt, completion if completion.strip() else record.completion).messages()
            )
        messages = [self._unended(each) if each["role"] == "assistant" else each for each in record.messages]
        question = messages[messages[0]["role"] == "system"]
        if len(messages) <= 3 and (found := self._templated.match(question["content"])):
            if len(messages) > 2 or record.tools:
                raise RecordError(
                    "the prompt is in the chat template already, so nothing can be put around it; give its bare text"
                )
            return self._after_own_prompt(found[1], messages[1])
        if self._bos and messages[0]["content"].startswith(self._bos):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(self._bos)}
        return self.wording.rows(Conversation(messages, record.tools))

    def _unended(self, answer: Message) -> Message:
        """A stop token after a space is being spoken of. Any other at the end is its ending, as the template adds."""
        text, ending = self.without_ending(answer["content"])
        return answer | {"content": text} if ending and text.strip() and not text.endswith(" ") else answer

    def _pattern_of_prompts(self) -> re.Pattern[str]:
        """Of a prompt that is in the template already: it opens and ends as the template's own do."""
        bos, openings, endings = self._bos, [self.markers.pattern.pattern], []
        for thinks in (None, True, False):
            opening, _, ending = self.template.trial([ASKED], ask=True, thinks=thinks).partition(QUESTION)
            openings += map(re.escape, re.findall(r"^\s*([^\s>\]]+[>\]]?)", opening.removeprefix(bos)))
            bare = ending.removesuffix(self.wording.thoughts.begun(ending))
            endings += [r"\s*".join(map(re.escape, each.split())) for each in (ending, bare) if each.strip()]
        if not endings:
            return re.compile("(?!)")
        opening = f"(?={'|'.join(openings)})"
        return re.compile(rf"(?s)\s*(?:{re.escape(bos)})?(\s*{opening}.*?)(?:{'|'.join(endings)})\s*\Z")

    def _after_own_prompt(self, opening: str, answer: Message) -> Worded:
        """Its control tokens stay tokens, and so do those of an answer that opens with one."""
        worded = self.wording.rows(Conversation([ASKED, answer]))
        ((prompt, turn),) = worded.rows
        own_opening, _, own_ending = prompt.partition(QUESTION)
        bos = self._bos if own_opening.startswith(self._bos) else ""
        if self.markers.pattern.match(answer["content"]) and not worded.thinks:
            turn = self.wording.endings.ended(answer["content"], calls=False)
        opening = opening.rstrip() if own_ending[:1].isspace() else opening
        return Worded([[bos + opening + own_ending, turn]], worded.thinks)
