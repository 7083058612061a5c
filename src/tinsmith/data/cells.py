"""A field's value as text, or as the list that a table's cell stands for."""

import ast
import json
import math
import re
from typing import Any

from tinsmith.data.json_values import TypedNumber, check_value, parse_json
from tinsmith.data.layouts import FIELD_OPTIONS
from tinsmith.data.mistakes import InputError, RecordError, show

# A string, or else what tells numpy's way to print a list from Python's: no commas, and array(...) around inner ones.
_NUMPY = re.compile(r"""("(?>(?:[^"\\]+|\\.)*)"|'(?>(?:[^'\\]+|\\.)*)'|})(\s+(?=["'{]))?|\barray(?=\()|,\s*dtype=\w+""")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if type(value) is str else is_missing(value)


def as_text(value: Any, key: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict) and "0" in value:
        raise RecordError(f'{show(key)} holds a whole column; in pandas, save with to_json(orient="records")')
    if isinstance(value, list | dict):
        raise RecordError(
            f"{show(key)} holds {show(value)}, which is not text; make it a string, "
            f"or name other fields with {FIELD_OPTIONS}"
        )
    if isinstance(value, TypedNumber):
        return value.typed
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{show(key)} holds bytes that are not UTF-8 text; name another field") from None
    return "" if is_missing(text) else json.dumps(text) if isinstance(text, bool) else str(text)


def unpacked(value: Any, key: str) -> Any:
    """A cell holds a list as JSON, or as pandas prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return None if is_blank(value) else value
    try:
        return parse_json(value)
    except RecordError as error:
        mistake = RecordError(f"inside {show(key)}: {error}")
    try:
        printed = ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), value.strip()))
        check_value(printed, 0)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, InputError):
        raise mistake from None
    return json.loads(json.dumps(printed, default=str, skipkeys=True))
