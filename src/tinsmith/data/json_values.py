"""JSON values one after another, each parsed by the json module, with the line that it starts on."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import MOST_RECORD_BYTES, InputError, RecordError, RecordTooLargeError, is_too_large
from tinsmith.errors import Phrase

STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')

_MOST_DEPTH = 100
_MOST_VALUES = 1_000_000
_TOO_DEEP = f"the record is nested too deeply, past the limit of {_MOST_DEPTH} levels", "flatten it"
_SURELY_SMALL = MOST_RECORD_BYTES // 4  # characters
_LOOKAHEAD = 16  # characters; more than any token that is no string needs to be told from a mistake
# A comma too many or too few between records is harmless. Files joined with `cat` keep their marks.
_BETWEEN = re.compile(r"[\s,\ufeff\u200b]*")
_COMMENT_OR_FENCE = re.compile(r"(?://|#).*\n|/\*(?s:.*?)\*/|```[a-zA-Z]*\s")
# A string, which may be cut short, or else what editors allow and JSON does not: a comment, or a last comma.
_LENIENCY = re.compile(r'"(?>(?:[^"\\\n]+|\\.)*)"?|(?://|#).*\n|/\*(?s:.*?)\*/|,(?=\s*[]}])')
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
# A cause and a remedy, by what stands at the mistake, or else by how the json module's message begins.
_EXPLANATIONS = {
    r"['\u2018\u2019\u201c\u201d]": ("these quotes are not JSON's", 'put names and text in straight double quotes (")'),
    r"None|True|False": ("None is Python's, as True and False are", "write null, true and false"),
    r"Invalid control|Unterminated": ("a string is not closed on its line", r"close it, and write a line break as \n"),
    r"Invalid \\": ("a backslash starts no known escape", r"write it as \\"),
    r"Expecting ','": (r"a comma or a bracket is missing, or a quote inside a string is not written as \"", ""),
}


class TypedNumber(float):
    """Remembers how it was typed: as an answer, 1.10 is not 1.1."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


class Cursor:
    """A place in a text that comes in chunks, of which it holds no more than one value needs."""

    def __init__(self, chunks: Iterable[str], add_note: AddNote = lambda what, line: None) -> None:
        self.line = 1  # of what `peek` or `value` came to last
        self._chunks = chain(chunks, ["\n"])
        self._add_note = add_note
        self._text = "\n"  # so that the first line starts as the others do
        self._at = 1
        self._counted = 1  # no line break before this is missing from `line`
        self._column = 0  # of the text's start
        self._repeats_name = False
        self._decode = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=self._object).raw_decode

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while True:
            text = self._text
            at = self._at = _BETWEEN.match(text, self._at).end()  # type: ignore[union-attr]
            if at > self._counted:
                self.line += text.count("\n", self._counted, at)
                self._counted = text.find("\n", at) % (len(text) + 1)  # finding is faster than counting
            first = text[at : at + 1]
            if first not in "/#`":
                return first
            if found := _COMMENT_OR_FENCE.match(text, at):
                what = "a code fence" if first == "`" else "a comment"
                self._add_note(f"passed over on # of the lines: {what}", self.line)
                self._at = found.end()
            elif not self._read_more():
                return first

    def sees(self, pattern: re.Pattern[str]) -> bool:
        """Whether what `peek` came to starts so, within a thousand characters."""
        while len(self._text) - self._at < 1000 and self._read_more():
            pass
        return bool(pattern.match(self._text, self._at))

    def take(self, mark: str) -> bool:
        """Passes `mark`, if it comes next."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        """What `peek` came to. After a `RecordError` the cursor stands at the next record."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._try_again(error):
                    raise self._error_at(error) from None
            except RecursionError:
                raise InputError(self.line, *_TOO_DEEP) from None
            except ValueError:
                raise InputError(self.line, "a number has thousands of digits", "put it in quotes") from None
            else:
                # A number at the end of the text may go on in the next chunk.
                if type(value) is dict or end < len(self._text) - _LOOKAHEAD or not self._read_more():
                    break
        if end - self._at > _SURELY_SMALL and is_too_large(self._text[self._at : end]):
            raise RecordTooLargeError(self.line)
        self._at = end
        if self._repeats_name:
            self._repeats_name = False
            self._add_note("passed over on # of the lines: all but the last value of a repeated name", self.line)
        if type(value) is str and self._text.startswith('"', end):
            cause = "not valid JSON: its quotes are doubled, as a spreadsheet saves them"
            raise InputError(self.line, cause, "use the original file, or add a header and name it .csv")
        for each in value.values() if type(value) is dict else (value,):
            if type(each) is not str or not each.isascii():
                check_value(value, self.line)
                break
        return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self._repeats_name = True
        return fields

    def _read_more(self) -> bool:
        """Twice as much, so that a large value is parsed only a few times. Nothing once that is past the limit."""
        held, more = len(self._text) - self._at, []
        wanted = min(held, MOST_RECORD_BYTES + _LOOKAHEAD - held)
        while wanted >= 0 and (chunk := next(self._chunks, "")):
            more.append(chunk)
            wanted -= len(chunk)
        if more:
            start = max(self._at - 80, 0)  # the indent is kept
            self._column = self._column_of(start)
            self._text = "".join([self._text[start:], *more])
            self._at = self._counted = self._at - start
        return bool(more)

    def _column_of(self, position: int) -> int:
        line_break = self._text.rfind("\n", 0, position)
        return position - line_break - 1 if line_break >= 0 else self._column + position

    def _try_again(self, error: json.JSONDecodeError) -> bool:
        found = self._text[error.pos : error.pos + 2]
        is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOKAHEAD
        if is_cut and self._read_more():
            return True
        if found[:1] in "/#,]}" or (found < " " and found[0] != "\n"):
            before, self._text = self._text, self._text[: self._at] + _LENIENCY.sub(_as_json, self._text[self._at :])
            if self._text != before or (found.startswith(("//", "/*", "#")) and self._read_more()):
                return True
        if is_cut and len(self._text) - self._at > MOST_RECORD_BYTES:
            raise RecordTooLargeError(self.line)
        return False

    def _error_at(self, error: json.JSONDecodeError) -> Exception:
        """A `RecordError` if the record's end can be told: it starts its line, and another line starts alike."""
        text, at, position = self._text, self._at, error.pos
        opening = text[max(text.rfind("\n", 0, at), 0) : at]
        next_record = opening + ('"' if text[at] == '"' else "{")
        if text.endswith(next_record, at, position + 1) or position == len(text):
            position = at + len(text[at:position].rstrip())
        line = self.line + text.count("\n", at, position)
        signs = text[position : position + 5], error.msg
        known = (each for sign, each in _EXPLANATIONS.items() if any(re.match(sign, found) for found in signs))
        cause, remedy = next(known, (error.msg.lower(), ""))
        cause = f"not valid JSON (column {self._column_of(position) + 1}): {cause}"
        cause += f" (the record opens on line {self.line})" if line > self.line else ""
        if opening.startswith("\n") and opening.isspace() and self._skip_to(next_record, error):
            return RecordError(cause, remedy, line)
        return InputError(line, cause, remedy)

    def _skip_to(self, next_record: str, error: json.JSONDecodeError) -> bool:
        """Moves past a broken record, if that is safe. `next_record` is a line break, an indent and one character."""
        indent = next_record[:-1]
        while (found := self._text.find(next_record, self._at)) < 0:
            if not self._read_more():
                if indent != "\n" or len(self._text) - self._at > MOST_RECORD_BYTES:
                    return False
                found = len(self._text)
                break
        # After a string that is not closed, or inside a record of many lines, a line that opens so may be a part of it.
        broken, following = self._text[self._at : found], self._text[found + len(indent) :][:200]
        may_be_inside = error.msg.startswith("Invalid control") or "\n" in broken.strip()
        name = re.match(r'\{\s*"[^"\n]*"', broken)
        if may_be_inside and name and len(following) >= len(name[0]) and not following.startswith(name[0]):
            return False
        self._at = found
        return True


def _as_json(found: re.Match[str]) -> str:
    return found[0].translate(_ESCAPES) if found[0][0] == '"' else re.sub(".", " ", found[0])


def check_value(value: Any, line: int) -> None:
    """The json module has no limits, and lets half of a character pass."""
    level: Iterable[Any] = value.values() if type(value) is dict else (value,)
    count = 0
    for _ in range(_MOST_DEPTH):
        below: list[Any] = []
        for each in level:
            kind = type(each)
            if kind is str:
                if not each.isascii():
                    _check_characters(each)
            elif kind is dict:
                below += each.values()
            elif kind is list:
                below += each
        if not below:
            return
        level, count = below, count + len(below)
        if count > _MOST_VALUES:
            raise InputError(line, f"the record holds more than the limit of {_MOST_VALUES} values", "split it")
    raise InputError(line, *_TOO_DEEP)


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):x}"
        raise RecordError(f"{half} is half of a character, as when an emoji is cut in two", "remove it") from None


def parse_json(text: str, where: str) -> Any:
    """One value that stands inside a record, read as the record was. An error's cause starts with `where`."""
    cursor = Cursor([text])
    try:
        value = cursor.value() if cursor.peek() else None
        if cursor.peek():
            raise RecordError("not valid JSON: more follows the value")
    except (InputError, RecordError) as error:  # whose line is not one of the file
        raise RecordError(Phrase("{}: {}", where, error.cause), error.remedy) from None
    return value
