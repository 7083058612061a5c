"""The choices of a multiple-choice question, as lines of its prompt."""

import re
from string import ascii_uppercase
from typing import Any

from tinsmith.data.cells import as_text, is_blank, unpacked
from tinsmith.data.layouts import Layout
from tinsmith.data.mistakes import RecordError, show

_LONGEST_MARK = 3


def are_settings(value: Any) -> bool:
    """A request's "options", such as a temperature, are no choices."""
    return isinstance(value, dict) and "text" not in value and any(len(mark) > _LONGEST_MARK for mark in value)


def listed_choices(fields: dict[str, Any], layout: Layout, answer: str) -> list[str]:
    """One text with a line for each, or nothing."""
    if not layout.choices:
        return []
    key, *others = layout.choices
    choices = [fields[each] for each in layout.choices] if others else unpacked(fields[key], key)
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    if not isinstance(choices, dict):
        return [] if choices is None else [as_text(choices, key)]
    texts = {str(mark): as_text(choice, key) for mark, choice in choices.items() if not is_blank(choice)}
    index = re.fullmatch(r"\s*(\d{1,2})(\.0)?\s*", answer)
    if texts and index and int(index[1]) <= len(texts) and index[1] not in texts:
        raise RecordError(
            f"{show(layout.answer)} is the number {answer}, which may count {show(key)} from 0 or from 1; "
            "write the choice's letter"
        )
    are_marked = all(re.match(rf"\(?{re.escape(mark)}[.):]", text, re.IGNORECASE) for mark, text in texts.items())
    return ["\n".join(text if are_marked else f"{mark}. {text}" for mark, text in texts.items())] if texts else []
