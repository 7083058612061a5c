"""Conversations to tokens, for training and for generation alike."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from tinsmith.data.chat.renderer import Rendered, Renderer
from tinsmith.data.chat.template import ANSWER, ANSWERED, ASKED, QUESTION, REASONS, Template, Variables, probe_calls
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import REASONING, Conversation, Message, Pair, Tool
from tinsmith.data.tokens.encoder import Encoder, Tokens
from tinsmith.data.tokens.markers import THINK_TAGS, Markers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tinsmith.data.tokens.pictures import PictureTokens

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
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Iterable[int] = (),
        variables: Variables | None = None,
        pictures: "PictureTokens | None" = None,
    ) -> None:
        super().__init__(tokenizer, stop_ids)
        self.pictures = pictures
        of_pictures = (pictures.processor.placeholder, pictures.processor.slot) if pictures else ("",)
        if pictures and not tokenizer.chat_template:
            tokenizer.chat_template = pictures.processor.chat_template
        self.added_template = not tokenizer.chat_template
        if self.added_template:
            tokenizer.chat_template = ("" if self.bos_id is None else "{{ bos_token }}") + _PLAIN_TEMPLATE
        self.template = Template(tokenizer, variables or {}, of_pictures[0])
        # Not every tokenizer calls the tokens that open and close its turns special.
        exchange = self.template.probe([ASKED, ANSWERED, ASKED], ask=True) or self.template.probe([ASKED, ANSWERED])
        found = (token for token in self.added_ids if token in exchange)
        own = (token for token in found if token not in THINK_TAGS and not token.isalnum())
        self.markers = Markers([*self.markers.tokens, *own, *of_pictures])
        self._renderer = Renderer(self.template, self.markers, self.stops)
        self.stops = self._renderer.stop_tokens.stops
        self.stop_ids = list(dict.fromkeys([*(self.added_ids[stop] for stop in self.stops), *self.stop_ids]))
        bos = str(tokenizer.bos_token or "")
        self._bos = bos if exchange.count(bos) <= 1 else ""  # some models call BOS what opens every turn
        self._templated = self._pattern_of_prompts()

    def digest(self) -> str:
        return super().digest() + (self.pictures.digest() if self.pictures else "")

    def continuations(self, texts: list[tuple[str, str]]) -> tuple[Tokens, list[int]]:
        return self.pictures.encoded(texts, super().continuations) if self.pictures else super().continuations(texts)

    def prompt(self, messages: list[Message], tools: list[Tool] | None = None) -> Tokens:
        """What the model is given in order to write the next answer."""
        return self.tokens(self._renderer.prompt(messages, tools))

    def inner_markers(self) -> dict[int, str]:
        """The control tokens with which an answer marks its reasoning and its calls."""
        turns = []
        for answer in (ANSWERED, ANSWERED | {REASONING: REASONS}, probe_calls(1)):
            with suppress(RecordError):
                turns.append(self._renderer.rows(Conversation([ASKED, answer])).rows[0][1])
        closing = self.markers.pattern.findall("".join(turns[:1]).partition(ANSWER)[2])
        found = set(self.markers.pattern.findall("".join(turns[1:]))) - set(closing)
        return {self.added_ids[marker]: marker for marker in found}

    def render(self, record: Pair | Conversation) -> Rendered:
        """The text of a record's rows. Raises `RecordError` if the template cannot carry it."""
        if isinstance(record, Pair):
            completion = self.without_stop(record.completion)[0]
            pair = Pair(record.prompt, completion) if completion.strip() else record
            record = Conversation(pair.messages())
        messages = [self._without_stop(each) if each["role"] == "assistant" else each for each in record.messages]
        if self.pictures:
            self.pictures.check("".join(each["content"] for each in messages))
        question = messages[messages[0]["role"] == "system"]
        if len(messages) <= 3 and (found := self._templated.match(question["content"])):
            if len(messages) > 2 or record.tools:
                cause = "the prompt is in the chat template already, so nothing can be put around it"
                raise RecordError(cause, "give its bare text")
            return self._after_own_prompt(found[1], messages[1])
        if self._bos and messages[0]["content"].startswith(self._bos):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(self._bos)}
        return self._renderer.rows(Conversation(messages, record.tools))

    def _without_stop(self, answer: Message) -> Message:
        """A stop token after a space is being spoken of. Any other at the end goes, since the template adds one."""
        text, ending = self.without_stop(answer["content"])
        return answer | {"content": text} if ending and text.strip() and not text.endswith(" ") else answer

    def _pattern_of_prompts(self) -> re.Pattern[str]:
        """Of a prompt that is in the template already: it opens and ends as the template's own do."""
        bos, openings, endings = self._bos, [self.markers.pattern.pattern], []
        for thinks in (None, True, False):
            opening, _, ending = self.template.probe([ASKED], ask=True, thinks=thinks).partition(QUESTION)
            openings += map(re.escape, re.findall(r"^\s*([^\s>\]]+[>\]]?)", opening.removeprefix(bos)))
            bare = ending.removesuffix(self._renderer.reasoning.begun(ending))
            endings += [r"\s*".join(map(re.escape, each.split())) for each in (ending, bare) if each.strip()]
        if not endings:
            return re.compile("(?!)")
        opening = f"(?={'|'.join(openings)})"
        return re.compile(rf"(?s)\s*(?:{re.escape(bos)})?(\s*{opening}.*?)(?:{'|'.join(endings)})\s*\Z")

    def _after_own_prompt(self, opening: str, answer: Message) -> Rendered:
        """Its control tokens stay tokens, and so do those of an answer that opens with one."""
        rendered = self._renderer.rows(Conversation([ASKED, answer]))
        ((prompt, turn),) = rendered.rows
        own_opening, _, own_ending = prompt.partition(QUESTION)
        bos = self._bos if own_opening.startswith(self._bos) else ""
        if self.markers.pattern.match(answer["content"]) and not rendered.thinks:
            turn = self._renderer.stop_tokens.ended(answer["content"], calls=False)
        opening = opening.rstrip() if own_ending[:1].isspace() else opening
        return Rendered([[bos + opening + own_ending, turn]], rendered.thinks)
