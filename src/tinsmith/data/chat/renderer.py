"""The rows of a conversation: each is the generation prompt, and then the turn as the template itself renders it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from os.path import commonprefix

from tinsmith.data.chat.checks import check_message, check_tools
from tinsmith.data.chat.reasoning import ReasoningFormat
from tinsmith.data.chat.shapes import RowPattern, Shape, keywords_of, probe_of, shape_of
from tinsmith.data.chat.stop_tokens import StopTokens
from tinsmith.data.chat.template import ANOTHER_MODEL, ANSWERED, QUESTION, Template, TemplateError
from tinsmith.data.chat.workarounds import WORKAROUNDS, EscapedMessage, Workaround
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import REASONING, Conversation, Message, Tool
from tinsmith.data.tokens.encoder import Spans
from tinsmith.data.tokens.markers import THINK_TAGS, Markers

_SHAPES_KEPT = 1024


@dataclass(slots=True)
class Rendered:
    rows: list[Spans]
    thinks: bool = False
    is_folded: bool = False


class Renderer:
    """Uses the first workaround that passes the checks. Each is tried on a probe, where no text is found by chance."""

    def __init__(self, template: Template, markers: Markers, stops: list[str]) -> None:
        self.template = template
        self.reasoning = ReasoningFormat(template)
        self.stop_tokens = StopTokens(template, markers, stops)
        self._markers = markers
        self._in_answers = Markers([*markers.tokens, *THINK_TAGS])
        self._keywords = keywords_of(template.source)
        self._probed = functools.lru_cache(_SHAPES_KEPT)(self._probe)

    def rows(self, conversation: Conversation) -> Rendered:
        """One row, or several where the template rewrites earlier turns, as those that drop old reasoning do."""
        positions = conversation.answer_positions()
        chat = self._escaped(conversation.messages[: positions[-1] + 1], set(positions))
        return self._render(chat, conversation.tools, any(each.is_trained and each.reasoning for each in chat))

    def prompt(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """What the model is given in order to write the next answer."""
        return self._render(self._escaped([*messages, ANSWERED], {len(messages)}), tools, None).rows[0][0]

    def _escaped(self, messages: list[Message], trained: set[int]) -> list[EscapedMessage]:
        chat = []
        for position, message in enumerate(messages):
            markers, block, content = self._markers, None, message["content"]
            if message["role"] == "assistant":
                markers, (block, content) = self._in_answers, self.reasoning.split(message)
                block = block and replace(block, text=markers.escaped(block.text))
            own = {"role": message["role"], "content": markers.escaped(content)}
            if len(message) > len(own):
                own |= {key: markers.escaped(message[key]) for key in message if key not in (*own, REASONING, "weight")}
            chat.append(EscapedMessage(position + 1, own, block, position in trained))
        return chat

    def _render(self, chat: list[EscapedMessage], tools: list[Tool] | None, thinks: bool | None) -> Rendered:
        shape, tools, errors = shape_of(chat, tools), tools and self._markers.escaped(tools), list[RecordError]()
        for workaround in WORKAROUNDS:
            if isinstance(pattern := self._probed(shape, workaround, thinks), RecordError):
                errors.append(pattern)
                continue
            try:
                rows = pattern and pattern.filled(chat, self._whole(chat, thinks))
                rows = rows or self._rows(workaround.messages(chat), workaround.tools(tools), thinks)
                return Rendered(rows, bool(thinks), workaround.folds_from is not None)
            except RecordError as error:
                errors.append(error)
        # What the last workaround lost says more than the template's complaint about the first.
        chosen = next((each for each in reversed(errors) if not isinstance(each, TemplateError)), errors[0])
        raise RecordError(chosen.cause, chosen.remedy)  # a copy, since a probe's error is cached

    def _probe(self, shape: Shape, workaround: Workaround, thinks: bool | None) -> RecordError | RowPattern | None:
        chat, tools = probe_of(shape)
        try:
            rows = self._rows(workaround.messages(chat), workaround.tools(tools), thinks)
        except RecordError as error:
            return error.with_traceback(None)
        if tools or any("tool_calls" in each.message for each in chat) or workaround is not WORKAROUNDS[0]:
            return None
        return None if thinks is None else RowPattern(self._whole(chat, thinks), rows, self._keywords)

    def _whole(self, chat: list[EscapedMessage], thinks: bool | None) -> str:
        return self.template.render([*map(self._for_template, chat)], thinks=thinks)

    def _rows(self, chat: list[EscapedMessage], tools: list[Tool] | None, thinks: bool | None) -> list[Spans]:
        """If `thinks` is None, the result is only a prompt for generation, and has today's date."""
        messages, unchecked, last = [*map(self._for_template, chat)], 0, ""
        render = functools.partial(self.template.render, tools=tools, thinks=thinks, today=thinks is None)
        rows: list[Spans] = []
        for position, answer in enumerate(chat):
            if not answer.is_trained:
                continue
            prompt = render(messages[:position], ask=True)
            for each in chat[unchecked:position]:
                check_message(each, prompt)
            if tools and not rows:
                check_tools(tools, prompt)
            if thinks is None:
                return [[prompt]]
            turn = self._turn(render, prompt, messages[: position + 1], answer.reasoning)
            check_message(answer, turn)
            if rows and prompt.startswith(last):
                rows[-1] += prompt[len(last) :], turn
            else:
                rows.append([prompt, turn])
            unchecked, last = position + 1, prompt + turn
        return rows

    def _for_template(self, escaped: EscapedMessage) -> Message:
        message, block = escaped.message, escaped.block
        if block and block.text and self.reasoning.field:
            message = message | {self.reasoning.field: block.text}
        elif block and self.reasoning.inline:
            message = message | {"content": block.opening + block.text + block.closing + message["content"]}
        return self.template.with_calls(message) if "tool_calls" in message else message

    def _turn(self, render: Callable[..., str], prompt: str, messages: list[Message], reasoning: str) -> str:
        whole, begun = render(messages), self.reasoning.begun(prompt)
        if whole.startswith(prompt):
            turn = whole[len(prompt) :]
        elif whole.startswith(opening := prompt.removesuffix(begun)):
            turn = self.reasoning.after(begun, whole[len(opening) :])
        else:
            turn = self.reasoning.after(begun, self._last_turn(render, messages, begun))
        turn = self.reasoning.completed(begun, turn, reasoning)
        return self.stop_tokens.ended(turn, calls="tool_calls" in messages[-1])

    def _last_turn(self, render: Callable[..., str], messages: list[Message], begun: str) -> str:
        """For a template that renders the past differently after the answer. A mark shows where the past ends."""
        *past, before, answer = messages
        past.append(before | {"content": (before["content"] or "") + QUESTION})
        asking = render(past, ask=True).removesuffix(begun).rpartition(QUESTION)[2]
        _, found, rest = render([*past, answer]).rpartition(QUESTION)
        if not found:
            raise RecordError("the model's chat template drops the message before an answer", ANOTHER_MODEL)
        shared = len(commonprefix([asking, rest]))  # noqa: RUF071 (these are no paths)
        # The two may part inside a control token.
        tokens = self._in_answers.pattern.finditer(rest)
        starts = (each.start() for each in tokens if each.start() < shared < each.end())
        return rest[next(starts, shared) :]
