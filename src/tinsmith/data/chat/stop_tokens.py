"""The tokens at which a template ends a turn, and so at which generation must stop."""

from os.path import commonprefix

from tinsmith.data.chat.template import ANSWER, ANSWERED, ASKED, FUNCTION, QUESTION, RESULT, Template, probe_calls
from tinsmith.data.tokens.markers import Markers
from tinsmith.errors import UsageError


class StopTokens:
    """`stops` are the model's own. A turn may end with another: a base model's template may use any."""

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
