"""The rows of a stand-in, with a gap for each text: they spare most conversations two renderings for every answer."""

import re

from tinsmith.data.chat.forms import STAND_IN_TEXT, Said
from tinsmith.data.markers import Markers

Spans = list[str]  # of one row: what is only read and what is trained on, by turns


class Stencil:
    """It serves a conversation of its shape if the template words that, as a whole, just as it did the stand-in."""

    def __init__(self, whole: str, rows: list[Spans], keywords: Markers) -> None:
        self._keywords = keywords
        self._whole = _with_gaps(whole)
        self._rows = [[*map(_with_gaps, row)] for row in rows]
        # Otherwise the whole does not show how a row would trim a text.
        self._shows_all = len(rows) == 1 and whole.startswith("".join(rows[0]))

    def filled(self, said: list[Said], whole: str) -> list[Spans] | None:
        typed = [text for each in said for text in (each.message["content"], each.reasoning)]
        if self._keywords.are_in("".join(typed)):
            return None
        trimmed = [*map(str.strip, typed)]
        for texts in (typed, trimmed) if self._shows_all else [typed] * (typed == trimmed):
            if self._whole.format(*texts) == whole:
                return [[span.format(*texts) for span in row] for row in self._rows]
        return None


def keywords_of(source: str) -> Markers:
    """The tags and commands, such as /no_think, that a template may look for in a text, and word any prompt by."""
    return Markers(re.findall(r"</?\w+>|/\w+", source))


def _with_gaps(text: str) -> str:
    def gap(found: re.Match[str]) -> str:
        return f"{{{2 * (int(found[1]) - 1) + (found[2] == 'thought')}}}"

    return STAND_IN_TEXT.sub(gap, text.replace("{", "{{").replace("}", "}}"))
