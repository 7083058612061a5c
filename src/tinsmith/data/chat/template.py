"""A model's chat template, and what probing shows of its texts, calls, switch for thinking and stop tokens."""

import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from itertools import product
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import PICTURE, Message, Tool, as_parts, picture_mark
from tinsmith.data.tokens.markers import Markers
from tinsmith.errors import Phrase, UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Variables = Mapping[str, Any]

ANOTHER_MODEL = Phrase("choose another {model}")
# Texts that no template holds, to find where it puts each thing.
QUESTION, ANSWER, REASONS, FUNCTION, RESULT = (f"Qz{name}zQ" for name in ("q", "a", "t", "f", "r"))
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_ARGUMENTS = {"Qzk": "Qzv"}
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# The variables by which templates turn thinking on and off.
_SWITCHES = (("enable_thinking", True, False), ("thinking", True, False), ("reasoning_effort", "high", "none"))


class TemplateError(RecordError):
    """The template itself has raised."""


class Template:
    """`variables` are the user's. `switch` turns thinking on and off, if the template can and the user has not.

    `placeholder` is the token that it writes for a picture. In a rendering, that picture's mark takes its place.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", variables: Variables, placeholder: str = "") -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        # transformers' own Jinja, without the copy that it makes of every conversation: these hold only plain data.
        self._compiled: Any = _compile_jinja_template
        self._tokenizer, self.variables, self._placeholder = tokenizer, dict(variables), placeholder
        self.source, self._source_with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        sources = self.source + self._source_with_tools
        self._given = {name: token for name, token in tokenizer.special_tokens_map.items() if name in sources}
        self._given |= self.variables
        for name in variables:
            if not re.search(rf"\b{name}\b", sources):
                raise UsageError(f"the model's chat template has no variable {name}", Phrase("check {template_option}"))
        self._takes_parts = False  # while that is being probed
        self._takes_parts = ANSWER not in self.probe([ASKED, ANSWERED])
        if not all(text in self.probe([ASKED, ANSWERED]) for text in (QUESTION, ANSWER)):
            self._takes_parts = False
            remedy = Phrase("{} or {template_option}", ANOTHER_MODEL) if variables else ANOTHER_MODEL
            raise UsageError(self._why_unusable(), remedy)
        switch = self._find_switch()
        self.turned_on = switch.get(True, {})  # what makes it think, whatever the user has set
        self.switch = {} if self.variables.keys() & {*self.turned_on, "enable_thinking", "thinking"} else switch
        self._spells_arguments, self._blank = self._find_calls()

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        *,
        ask: bool = False,
        thinks: bool | None = None,
        today: bool = False,
        **variables: Any,
    ) -> str:
        """With `ask`, it ends in the generation prompt. `thinks` sets the switch."""
        given = self._given | variables
        if thinks is not None and self.switch:
            given |= self.switch[thinks]
        pictures = PICTURE.findall("".join(each["content"] or "" for each in messages)) if self._placeholder else []
        if self._takes_parts or pictures:
            messages = [each | {"content": self._content(each["content"])} for each in messages]
        source = self._source_with_tools if tools else self.source
        source = source if today else _on_training_day(source)
        try:
            text = self._compiled(source).render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=ask, **given
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the model's chat template refuses this conversation: {error}") from None
        return self._with_marks(str(text), pictures) if pictures else str(text)

    def _content(self, text: str | None) -> Any:
        if text and PICTURE.search(text):
            return as_parts(text, lambda _: {"type": "image"})
        return [{"type": "text", "text": text or ""}] if self._takes_parts else text

    def _with_marks(self, text: str, pictures: list[str]) -> str:
        first, *rest = text.split(self._placeholder)
        if len(rest) != len(pictures):
            remedy = Phrase("move it to the user's turn, or choose a {model} that was tuned on pictures")
            raise RecordError("the model's chat template has no place for a picture there", remedy)
        return first + "".join(picture_mark(digest) + after for digest, after in zip(pictures, rest, strict=True))

    def probe(self, messages: list[Message], **options: Any) -> str:
        """Renders a made-up conversation. The result is empty if the template refuses it."""
        with suppress(TemplateError):
            return self.render(messages, **options)
        return ""

    def with_calls(self, message: Message) -> Message:
        """A message with calls, as this template takes it."""
        calls = [*map(_spelled, message["tool_calls"])] if self._spells_arguments else message["tool_calls"]
        return message | {"content": message["content"] or self._blank, "tool_calls": calls}

    def keep_as_defaults(self, thinks: bool | None) -> dict[str, Any]:
        """Writes the variables into the tokenizer's template, so that any program prompts as the run was trained.

        Returns them. The switch is among them only if the template would set it otherwise.
        """
        defaults = dict(self.variables)
        if thinks is not None and self.probe([ASKED], ask=True, thinks=thinks) != self.probe([ASKED], ask=True):
            defaults |= self.switch.get(thinks, {})
        lines = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}{{{{- '' }}}}"
            for name, value in defaults.items()
        )
        own: Any = self._tokenizer.chat_template
        self._tokenizer.chat_template = (
            {name: lines + each for name, each in own.items()} if isinstance(own, dict) else lines + own
        )
        return defaults

    def _why_unusable(self) -> str:
        try:
            self.render([ASKED, ANSWERED])
        except TemplateError as error:
            return f"{error.cause}. It cannot render one question and answer"
        return "the model's chat template leaves out the text of messages"

    def _find_switch(self) -> dict[bool, Variables]:
        usual = self.probe([ASKED], ask=True)
        for name, on, off in _SWITCHES:
            thinking, not_thinking = (self.probe([ASKED], ask=True, **{name: value}) for value in (on, off))
            # A template may print any effort that it is given, so "none" counts only where that is its own choice.
            knows_off = not isinstance(off, str) or (not_thinking == usual and usual.count(off) > thinking.count(off))
            if thinking and not_thinking and thinking != not_thinking and knows_off:
                return {True: {name: on}, False: {name: off}}
        return {}

    def _find_calls(self) -> tuple[bool, str | None]:
        """Whether arguments must be a string, and what stands for no text: whichever gives the least besides a call."""
        found = []
        for spells, blank in product((False, True), ("", None)):
            self._spells_arguments, self._blank = spells, blank
            text = self.probe([ASKED, self.with_calls(probe_calls(1))])
            is_garbled = repr(_ARGUMENTS) in text or json.dumps(json.dumps(_ARGUMENTS))[1:-1] in text
            if FUNCTION in text and "Qzv" in text and not is_garbled:
                found.append((spells, len(text), blank is None, blank))
        spells, *_, blank = min(found, default=(False, 0, False, ""))
        return spells, blank


def probe_calls(count: int) -> Message:
    function = {"name": FUNCTION, "arguments": _ARGUMENTS}
    calls = [{"id": f"call{number:05}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _spelled(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


@functools.lru_cache(maxsize=4)
def _on_training_day(source: str) -> str:
    """Some templates write today's date, yet a run that is resumed tomorrow must find the same tokens."""
    return _DATE_CALL.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), source)


def _literal(value: Any) -> str:
    return repr(value).lower() if value is None or isinstance(value, bool) else repr(value)


class StopTokens:
    """The tokens that end a turn. `stops` are the model's own, but a base model's template may use any other."""

    def __init__(self, template: Template, markers: Markers, stops: list[str]) -> None:
        self._markers, self._own = markers, stops
        self.of_answer = self._find_of_answer(template)
        self.of_call = self._find_of_call(template)
        self.stops = list(dict.fromkeys([self.of_answer, *stops, self.of_call]))

    def ended(self, turn: str, *, calls: bool) -> str:
        """Up to its first stop, since the model is done there; or else with one added."""
        ends = [turn.find(stop) + len(stop) for stop in self.stops if stop in turn]
        return turn[: min(ends)] if ends else turn + (self.of_call if calls else self.of_answer)

    def _in(self, text: str) -> list[str]:
        return self._markers.pattern.findall(text)

    def _stops_in(self, text: str) -> list[str]:
        return [each for each in self._in(text) if each in self._own]

    def _find_of_answer(self, template: Template) -> str:
        at_end = template.probe([ASKED, ANSWERED]).partition(ANSWER)[2]
        going_on = template.probe([ASKED, ANSWERED, ASKED]).partition(ANSWER)[2].partition(QUESTION)[0]
        # A template may add the generation prompt unasked.
        asking = template.probe([ASKED], ask=True).partition(QUESTION)[2]
        if at_end == asking and self._in(asking):
            at_end = asking[: asking.index(first := self._in(asking)[0]) + len(first)]
        for closing in (commonprefix([at_end, going_on]), at_end):  # noqa: RUF071 (these are no paths)
            if found := self._stops_in(closing) or self._in(closing)[-1:]:
                return found[0]
        # With nothing to close a turn, a model stops at the opening of the next.
        if found := self._stops_in(going_on) or self._own:
            return found[0]
        raise UsageError("the tokenizer has no token that could end an answer", "set its eos_token, or train on text")

    def _find_of_call(self, template: Template) -> str:
        calls = [template.with_calls(probe_calls(count)) for count in (1, 2)]
        one, two = (template.probe([ASKED, each]).partition(FUNCTION)[2] for each in calls)
        if self._stops_in(one) or self.of_answer in one:
            return self.of_answer
        last = self._markers.last_of(one).strip()
        if last and two.count(last) == 1:  # and so it closes the turn, not each call
            return last
        result = {"role": "tool", "content": RESULT, "name": FUNCTION, "tool_call_id": "call00000"}
        going_on = template.probe([ASKED, calls[0], result]).partition(FUNCTION)[2].partition(RESULT)[0]
        return next(iter(self._stops_in(going_on)), self.of_answer)
