"""The rows of a conversation: each is the generation prompt, and then the turn as the template itself renders it."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from tinsmith.data.chat.reasoning import ReasoningBlock, ReasoningFormat
from tinsmith.data.chat.template import ANOTHER_MODEL, ANSWERED, QUESTION, StopTokens, Template, TemplateError
from tinsmith.data.chat.workarounds import WORKAROUNDS, EscapedMessage, Workaround
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import REASONING, Conversation, Message, Tool
from tinsmith.data.tokens.encoder import Spans
from tinsmith.data.tokens.markers import CLOSING_TAG, OPENING_TAG, THINK_TAGS, Markers
from tinsmith.errors import Phrase

_SHAPES_KEPT = 1024
_WORD = re.compile(r"\w+")
# All of a conversation but its texts. What a template does with a shape is found once, on a probe.
# Of each message: its role, whether it has text and reasoning, its number of calls, and whether it is trained on.
Shape = tuple[tuple[tuple[str, bool, bool, int, bool], ...], bool]

_PROBE_TEXT = re.compile(r"Qz(\d+)(text|reasoning)zQ")


@dataclass(slots=True)
class Rendered:
    rows: list[Spans]
    thinks: bool = False
    is_folded: bool = False


class RowPattern:
    """A probe's rows with a gap for each text, which spare most conversations two renderings for every answer.

    It serves a conversation of its shape if the template renders that, as a whole, just as it did the probe.
    """

    def __init__(self, whole: str, rows: list[Spans], keywords: Markers) -> None:
        self._keywords = keywords
        self._whole = _with_gaps(whole)
        self._rows = [[*map(_with_gaps, row)] for row in rows]
        # Otherwise the whole does not show how a row would trim a text.
        self._shows_all = len(rows) == 1 and whole.startswith("".join(rows[0]))

    def filled(self, chat: list[EscapedMessage], whole: str) -> list[Spans] | None:
        typed = [text for each in chat for text in (each.message["content"], each.reasoning)]
        if self._keywords.are_in("".join(typed)):
            return None
        trimmed = [*map(str.strip, typed)]
        for texts in (typed, trimmed) if self._shows_all else [typed] * (typed == trimmed):
            if self._whole.format(*texts) == whole:
                return [[span.format(*texts) for span in row] for row in self._rows]
        return None


class Renderer:
    """Uses the first workaround that passes the checks. Each is tried on a probe, where no text is found by chance."""

    def __init__(self, template: Template, markers: Markers, stops: list[str]) -> None:
        self.template = template
        self.reasoning = ReasoningFormat(template)
        self.stop_tokens = StopTokens(template, markers, stops)
        self._markers = markers
        self._in_answers = Markers([*markers.tokens, *THINK_TAGS])
        # The tags and commands, such as /no_think, that a template may look for in a text, and render any prompt by.
        self._keywords = Markers(re.findall(r"</?\w+>|/\w+", template.source))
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
        shape, tools, errors = _shape_of(chat, tools), tools and self._markers.escaped(tools), list[RecordError]()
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
        chat, tools = _probe_of(shape)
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
                _check_message(each, prompt)
            if tools and not rows:
                _check_tools(tools, prompt)
            if thinks is None:
                return [[prompt]]
            turn = self._turn(render, prompt, messages[: position + 1], answer.reasoning)
            _check_message(answer, turn)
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


def _check_message(escaped: EscapedMessage, row: str) -> None:
    """Its text, calls and reasoning must stand in the row. A turn that is only context may lose its reasoning."""
    message = escaped.message
    if not _stands_in(row, message["content"]):
        what = "the tool's result in" if message["role"] == "tool" else "the text of"
        raise _left_out(f"{what} message {escaped.number}{', beside its call' * ('tool_calls' in message)}")
    if escaped.is_trained and not _stands_in(row, escaped.reasoning):
        raise _left_out(f"the reasoning of message {escaped.number}")
    for number, call in enumerate(message.get("tool_calls", ()), 1):
        function = call["function"]
        if not all(_stands_in(row, text) for text in (function["name"], *_texts(function["arguments"]))):
            raise _left_out(f"call {number} of message {escaped.number}")


def _check_tools(tools: list[Tool], row: str) -> None:
    for tool in tools:
        function = tool.get("function")
        texts = list(_texts(tool))
        if isinstance(function, dict):
            parameters = function.get("parameters")
            names = parameters.get("properties") if isinstance(parameters, dict) else None
            texts = [*_texts([function.get("name"), function.get("description")]), *(names or ())]
        if not all(_stands_in(row, str(text)) for text in texts):
            raise _left_out("the tools")


def _left_out(what: str) -> RecordError:
    remedy = Phrase("remove that, or choose a {model} that takes it")
    return RecordError(f"the model's chat template leaves out {what}", remedy)


def _stands_in(row: str, text: str) -> bool:
    """A template may trim a text, or write it as JSON or Python would. Its words remain, in their order."""
    if text.strip() in row or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in row:
        return True
    at = 0
    for word in _WORD.findall(text):
        found = (start + len(each) for each in (word, json.dumps(word)[1:-1]) if (start := row.find(each, at)) >= 0)
        if not (at := next(found, 0)):
            return False
    return True


def _texts(value: Any) -> Iterator[str]:
    """The names, strings and numbers in it. Each template has its own words for truth values and null."""
    if isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _shape_of(chat: list[EscapedMessage], tools: list[Tool] | None) -> Shape:
    messages = ((each.message, bool(each.reasoning), each.is_trained) for each in chat)
    return tuple(
        (message["role"], bool(message["content"]), reasons, len(message.get("tool_calls", ())), is_trained)
        for message, reasons, is_trained in messages
    ), bool(tools)


def _probe_of(shape: Shape) -> tuple[list[EscapedMessage], list[Tool] | None]:
    """A conversation of that shape in which no text can be taken for another, or for the template's own."""
    chat = []
    for number, (role, has_text, reasons, call_count, is_trained) in enumerate(shape[0], 1):
        message: Message = {"role": role, "content": f"Qz{number}textzQ" * has_text}
        if call_count:
            names = (f"Qz{number}call{call}zQ" for call in range(call_count))
            functions = ({"name": name, "arguments": {f"{name}key": f"{name}value"}} for name in names)
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        block = ReasoningBlock(f"{OPENING_TAG}\n", f"Qz{number}reasoningzQ", f"\n{CLOSING_TAG}\n\n")
        chat.append(EscapedMessage(number, message, block if reasons else None, is_trained))
    parameters = {"type": "object", "properties": {"Qzparameter": {"type": "string", "description": "text"}}}
    function = {"name": "Qztool", "description": "Qzdescription", "parameters": parameters}
    return chat, [{"type": "function", "function": function}] if shape[1] else None


def _with_gaps(text: str) -> str:
    def gap(found: re.Match[str]) -> str:
        return f"{{{2 * (int(found[1]) - 1) + (found[2] == 'reasoning')}}}"

    return _PROBE_TEXT.sub(gap, text.replace("{", "{{").replace("}", "}}"))
