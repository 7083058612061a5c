"""The rows of a conversation: each is the generation prompt, and then the turn as the template itself words it."""

import functools
from dataclasses import dataclass, replace

from tinsmith.data.chat.checks import check_message, check_tools
from tinsmith.data.chat.endings import Endings
from tinsmith.data.chat.forms import FORMS, Form, Said, Shape, shape_of, stand_in
from tinsmith.data.chat.stencils import Spans, Stencil, keywords_of
from tinsmith.data.chat.template import ANSWERED, QUESTION, Template, TemplateError, shared_start
from tinsmith.data.chat.thoughts import CLOSING_TAG, OPENING_TAG, TAGS, Thoughts
from tinsmith.data.conversations import REASONING, Conversation, Message, Tool
from tinsmith.data.markers import Markers
from tinsmith.data.mistakes import RecordError

_SHAPES_KEPT = 1024


@dataclass(slots=True)
class Worded:
    rows: list[Spans]
    thinks: bool = False
    is_folded: bool = False


class Wording:
    """A form is tried first on a stand-in of the conversation's shape, where nothing can seem to be there by chance."""

    def __init__(self, template: Template, markers: Markers, stops: list[str]) -> None:
        self.template = template
        self.thoughts = Thoughts(template)
        self.endings = Endings(template, markers, stops)
        self._markers = markers
        self._in_answers = Markers([*markers.tokens, *TAGS])
        self._keywords = keywords_of(template.source)
        self._trial = functools.lru_cache(_SHAPES_KEPT)(self._try_on_stand_in)

    def rows(self, conversation: Conversation) -> Worded:
        """One row, or several where the template rewrites earlier turns, as those that drop old reasoning do."""
        positions = conversation.answer_positions()
        said = self._said(conversation.messages[: positions[-1] + 1], set(positions))
        thinks = any(each.is_trained and each.reasoning for each in said)
        form, rows = self._in_first_form(said, conversation.tools, thinks)
        return Worded(rows, thinks, form.folds_from is not None)

    def prompt(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """What the model is given in order to write the next answer."""
        _, (spans,) = self._in_first_form(self._said([*messages, ANSWERED], {len(messages)}), tools, None)
        return spans[0]

    def _said(self, messages: list[Message], trained: set[int]) -> list[Said]:
        said = []
        for position, message in enumerate(messages):
            markers, thought, content = self._markers, None, message["content"]
            if message["role"] == "assistant":
                markers, (thought, content) = self._in_answers, self.thoughts.split(message)
                thought = thought and replace(thought, text=markers.escaped(thought.text))
            own = {"role": message["role"], "content": markers.escaped(content)}
            if len(message) > len(own):
                own |= {key: markers.escaped(message[key]) for key in message if key not in (*own, REASONING, "weight")}
            said.append(Said(position + 1, own, thought, position in trained))
        return said

    def _in_first_form(
        self, said: list[Said], tools: list[Tool] | None, thinks: bool | None
    ) -> tuple[Form, list[Spans]]:
        shape, tools, errors = shape_of(said, tools), tools and self._markers.escaped(tools), list[RecordError]()
        for form in FORMS:
            if isinstance(trial := self._trial(shape, form, thinks), RecordError):
                errors.append(trial)
                continue
            try:
                rows = trial and trial.filled(said, self._whole(said, thinks))
                return form, rows or self._rows(form.messages(said), form.tools(tools), thinks)
            except RecordError as error:
                errors.append(error)
        # What the last form lost says more than the template's complaint about the first.
        cause = next((each for each in reversed(errors) if not isinstance(each, TemplateError)), errors[0])
        raise RecordError(str(cause))

    def _try_on_stand_in(self, shape: Shape, form: Form, thinks: bool | None) -> RecordError | Stencil | None:
        said, tools = stand_in(shape, f"{OPENING_TAG}\n", f"\n{CLOSING_TAG}\n\n")
        try:
            rows = self._rows(form.messages(said), form.tools(tools), thinks)
        except RecordError as error:
            return error.with_traceback(None)
        has_only_text = not tools and not any("tool_calls" in each.message for each in said)
        return (
            Stencil(self._whole(said, thinks), rows, self._keywords)
            if has_only_text and form is FORMS[0] and thinks is not None
            else None
        )

    def _whole(self, said: list[Said], thinks: bool | None) -> str:
        return self.template.render([*map(self._given, said)], thinks=thinks)

    def _rows(self, said: list[Said], tools: list[Tool] | None, thinks: bool | None) -> list[Spans]:
        """With no say on thinking, this is for generation, and so for today."""
        messages, unchecked, last = [*map(self._given, said)], 0, ""
        rows: list[Spans] = []
        for position, answer in enumerate(said):
            if not answer.is_trained:
                continue
            prompt = self.template.render(messages[:position], tools, ask=True, thinks=thinks, today=thinks is None)
            for each in said[unchecked:position]:
                check_message(each, prompt)
            if tools and not rows:
                check_tools(tools, prompt)
            if thinks is None:
                return [[prompt]]
            turn = self._turn(prompt, messages[: position + 1], tools, answer.reasoning, thinks)
            check_message(answer, turn)
            if rows and prompt.startswith(last):
                rows[-1] += prompt[len(last) :], turn
            else:
                rows.append([prompt, turn])
            unchecked, last = position + 1, prompt + turn
        return rows

    def _given(self, said: Said) -> Message:
        message, thought = said.message, said.thought
        if thought and thought.text and self.thoughts.field:
            message = message | {self.thoughts.field: thought.text}
        elif thought and self.thoughts.inline:
            message = message | {"content": thought.opening + thought.text + thought.closing + message["content"]}
        return self.template.calling(message) if "tool_calls" in message else message

    def _turn(
        self, prompt: str, messages: list[Message], tools: list[Tool] | None, reasoning: str, thinks: bool
    ) -> str:
        whole, begun = self.template.render(messages, tools, thinks=thinks), self.thoughts.begun(prompt)
        if whole.startswith(prompt):
            turn = whole[len(prompt) :]
        elif whole.startswith(opening := prompt.removesuffix(begun)):
            turn = self.thoughts.after(begun, whole[len(opening) :])
        else:
            turn = self.thoughts.after(begun, self._last_turn(messages, tools, begun, thinks))
        turn = self.thoughts.completed(begun, turn, reasoning)
        return self.endings.ended(turn, calls="tool_calls" in messages[-1])

    def _last_turn(self, messages: list[Message], tools: list[Tool] | None, begun: str, thinks: bool) -> str:
        """For a template that words the past differently once the answer is there. A mark shows where the past ends."""
        *past, before, answer = messages
        past.append(before | {"content": (before["content"] or "") + QUESTION})
        asking = self.template.render(past, tools, ask=True, thinks=thinks).removesuffix(begun).rpartition(QUESTION)[2]
        _, found, rest = self.template.render([*past, answer], tools, thinks=thinks).rpartition(QUESTION)
        if not found:
            raise RecordError("the model's chat template drops the message before an answer; choose another --model")
        shared = len(shared_start(asking, rest))
        # The two may part inside a control token.
        starts = (
            each.start() for each in self._in_answers.pattern.finditer(rest) if each.start() < shared < each.end()
        )
        return rest[next(starts, shared) :]
