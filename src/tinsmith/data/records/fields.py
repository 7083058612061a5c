"""A field's value as text, as the list that a table's cell stands for, or as a question's choices."""

import ast
import json
import math
import re
from string import ascii_uppercase
from typing import Any

from tinsmith.data.errors import RecordError, show
from tinsmith.data.json_values import TypedNumber, check_value, parse_json
from tinsmith.data.records.layouts import FIELD_OPTIONS, Layout
from tinsmith.errors import Phrase

# A string, or else what tells numpy's way to print a list from Python's: no commas, and array(...) around inner ones.
_NUMPY = re.compile(r"""("(?>(?:[^"\\]+|\\.)*)"|'(?>(?:[^'\\]+|\\.)*)'|})(\s+(?=["'{]))?|\barray(?=\()|,\s*dtype=\w+""")
_LONGEST_MARK = 3  # of a choice


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if type(value) is str else is_missing(value)


def as_text(value: Any, key: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict) and "0" in value:
        raise RecordError(f"{show(key)} holds a whole column", 'in pandas, save with to_json(orient="records")')
    if isinstance(value, list | dict):
        remedy = Phrase("make it a string, or name other fields with {}", FIELD_OPTIONS)
        raise RecordError(f"{show(key)} holds {show(value)}, which is not text", remedy)
    if isinstance(value, TypedNumber):
        return value.typed
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{show(key)} holds bytes that are not UTF-8 text", "name another field") from None
    return "" if is_missing(text) else json.dumps(text) if isinstance(text, bool) else str(text)


def parse_list(value: Any, key: str) -> Any:
    """A cell holds a list as JSON, or as pandas prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return None if is_blank(value) else value
    where = f'inside "{key}"'
    try:
        if not value.startswith("[{'"):  # as pandas prints messages, which then need not fail as JSON first
            return parse_json(value, where)
    except RecordError:
        pass
    try:
        printed = ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), value.strip()))
        check_value(printed, 0)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return parse_json(value, where)  # which raises, and says more
    return json.loads(json.dumps(printed, default=str, skipkeys=True))


def are_settings(value: Any) -> bool:
    """A request's "options", such as a temperature, are no choices."""
    return isinstance(value, dict) and "text" not in value and any(len(mark) > _LONGEST_MARK for mark in value)


def listed_choices(fields: dict[str, Any], layout: Layout, answer: str) -> list[str]:
    """A multiple-choice question's choices, as one text with a line for each; or nothing."""
    if not layout.choices:
        return []
    key, *others = layout.choices
    choices = [fields[each] for each in layout.choices] if others else parse_list(fields[key], key)
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    if not isinstance(choices, dict):
        return [] if choices is None else [as_text(choices, key)]
    texts = {str(mark): as_text(choice, key) for mark, choice in choices.items() if not is_blank(choice)}
    index = re.fullmatch(r"\s*(\d{1,2})(\.0)?\s*", answer)
    if texts and index and int(index[1]) <= len(texts) and index[1] not in texts:
        cause = f"{show(layout.answer)} is the number {answer}, which may count {show(key)} from 0 or from 1"
        raise RecordError(cause, "write the choice's letter")
    are_marked = all(re.match(rf"\(?{re.escape(mark)}[.):]", text, re.IGNORECASE) for mark, text in texts.items())
    return ["\n".join(text if are_marked else f"{mark}. {text}" for mark, text in texts.items())] if texts else []
