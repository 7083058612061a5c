"""Records that judge answers: a chosen and a rejected one, or one with a label. Each is read as any other answer is."""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from tinsmith.data.errors import RecordError, WrongKindError, show
from tinsmith.data.options import DataOptions
from tinsmith.data.records.dialects import messages_of
from tinsmith.data.records.layouts import PREFERENCE, Layout, layouts_of, plain_name
from tinsmith.data.records.parsing import (
    THUMBS,
    Fields,
    choose_layout,
    is_blank,
    is_messages,
    parse_list,
    read_record,
    verdict_of,
)
from tinsmith.data.records.types import Conversation, Judged, Message, Pair, Text
from tinsmith.errors import Phrase

# The objectives that read them, and whether each takes an answer by itself. The others take only pairs.
TAKES_LABELS = {"auto": True, "kto": True, "dpo": False, "orpo": False}

# Verdicts that may as well be classes or marks on a scale.
_AMBIGUOUS = dict.fromkeys(("1", "1.0", "+1", "yes", "positive"), True)
_AMBIGUOUS |= dict.fromkeys(("0", "0.0", "-1", "-1.0", "no", "negative"), False)
_BAD_ON_ANY_SCALE = ("-1", "-1.0", "negative")
_LABELS = ("label", "ktotag")
# These often hold something else, such as a count or a comment. The likeliest to be a verdict is first.
_RATINGS = ("thumbsup", "thumbs", "thumb", "vote", "feedback", "rating")
_ANSWER = "completion"
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']""")
_TURN = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")  # of hh-rlhf's transcripts
_SAME = "whose two answers are the same"


@dataclass(frozen=True)
class _Marks:
    """The keys that give a record's verdict, and the others."""

    chosen: str | None
    rejected: str | None
    label: str | None
    ratings: tuple[str, ...]  # those of the rest that may stand in for a label
    rest: tuple[str, ...]


def read_judged(fields: Fields, options: DataOptions, objective: str) -> tuple[Judged | str, Layout] | None:
    """The record, or why it has nothing to train on, with its layout. None if it gives no verdict."""
    if objective == "auto" and (options.text_field or options.prompt_field or options.messages_field):
        _refuse_bad(fields, options)
        return None  # the user has named what to train on
    fields = unwrapped(fields)
    marks = _marks_of(tuple(fields), options)
    is_pair = any(key is not None and not is_blank(fields[key]) for key in (marks.chosen, marks.rejected))
    if is_pair or (marks.label is None and marks.chosen and marks.rejected):
        return _read_pair(_with_lists(fields), marks, options)
    if (label := marks.label or _rating(fields, marks.ratings, objective)) is None:
        _refuse_bad(fields, options)
        return None
    return _read_labelled(fields, label, marks.rest, options, objective)


def unwrapped(fields: Fields) -> Fields:
    """OpenAI keeps a pair's messages and tools inside "input"."""
    if isinstance(request := fields.get("input"), dict) and "messages" in request:
        return {key: each for key, each in fields.items() if key != "input"} | request
    return fields


def _rating(fields: Fields, keys: tuple[str, ...], objective: str) -> str | None:
    """Unless the user has asked for KTO, only a thumb shows that a rating is a verdict."""
    for key in keys:
        value = fields[key]
        if plain_name(str(value)) in THUMBS or ("thumb" in plain_name(key) and verdict_of(value) is not None):
            return key
    return keys[0] if keys and objective == "kto" else None


def _refuse_bad(fields: Fields, options: DataOptions) -> None:
    """Of a record that would be imitated. Plain text has no answer to rate."""
    for key in _marks_of(tuple(fields), options).ratings:
        is_bad = verdict_of(fields[key]) is False or str(fields[key]).strip().lower() in _BAD_ON_ANY_SCALE
        if is_bad and choose_layout(fields, layouts_of(tuple(fields), options)).kind != "text":
            remedy = Phrase("give {objective:kto} to learn from the verdicts, or keep only the good answers")
            raise WrongKindError(f"{show(key)} marks this answer as bad, and it would be imitated", remedy)


def may_judge(keys: tuple[str, ...], options: DataOptions) -> bool:
    marks = _marks_of(keys, options)
    return bool(marks.chosen or marks.rejected or marks.label or marks.ratings)


@functools.lru_cache(maxsize=64)
def _marks_of(keys: tuple[str, ...], options: DataOptions) -> _Marks:
    found: dict[str, list[str]] = {"chosen": [], "rejected": [], "label": []}
    for key in sorted(keys, key=len):
        if (name := plain_name(key)) in _LABELS:
            found["label"].append(key)
        elif match := PREFERENCE.fullmatch(name):
            found["chosen" if match[2] in ("chosen", "preferred") else "rejected"].append(key)
    rest = tuple(key for key in keys if not any(key in each for each in found.values()))
    chosen, rejected, label = (next(iter(each), None) for each in found.values())
    if rejected and options.completion_field in keys:
        chosen = options.completion_field
    named = (options.completion_field, *(options.prompt_field or "").split(","))
    ratings = tuple(key for name in _RATINGS for key in rest if plain_name(key) == name and key not in named)
    return _Marks(chosen, rejected, label, ratings, rest)


def _read_labelled(
    fields: Fields, label: str, rest: tuple[str, ...], options: DataOptions, objective: str
) -> tuple[Judged | str, Layout] | None:
    if (verdict := verdict_of(fields[label])) is None:
        if objective == "auto" and plain_name(label) == "label":
            return None
        verdict = _AMBIGUOUS.get(str(fields[label]).strip().lower())
    fields = _with_lists(fields)
    layout = choose_layout(fields, layouts_of(rest, options))
    if layout.kind == "text":
        return None
    if not TAKES_LABELS[objective]:
        cause = Phrase("{objective} {} compares two answers, and {} judges only one", objective, show(label))
        raise WrongKindError(cause, Phrase("give {objective:kto}"))
    described = _described(layout, None, label)
    if is_blank(fields[label]):
        return f"whose {show(label)} is empty", described
    if verdict is None:
        raise RecordError(
            f"{show(label)} is {show(fields[label])}", "write true for a good answer, false for a bad one"
        )
    record = read_record(fields, layout)
    if isinstance(record, Conversation):  # the verdict is on what follows the user's last message
        last = record.answer_positions()[-1]
        asked = (at for at, message in enumerate(record.messages[:last]) if message["role"] == "user")
        record = _answering_from(max(asked, default=0), record)
    if not isinstance(record, Pair | Conversation):
        return str(record), described
    return Judged(record, None) if verdict else Judged(None, record), described


def _read_pair(fields: Fields, marks: _Marks, options: DataOptions) -> tuple[Judged | str, Layout]:
    chosen, rejected = marks.chosen, marks.rejected
    if chosen is None or rejected is None:
        lacking = '"rejected"' if rejected is None else '"chosen"'
        raise RecordError(f"it has {show(chosen or rejected)}, and no {lacking}", "add the other answer")
    layouts = [_layout_of(fields, key, marks.rest, options) for key in (chosen, rejected)]
    described = _described(layouts[0], rejected, None)
    for key in (chosen, rejected):
        if is_blank(fields[key]) or fields[key] == []:
            return f"whose {show(key)} is empty", described
    good, bad = (_read_answer(fields, layout) for layout in layouts)
    if isinstance(good, str) or isinstance(bad, str):
        return good if isinstance(good, str) else str(bad), described
    if good == bad:
        return _SAME, described
    if isinstance(good, Pair) and isinstance(bad, Pair):
        return Judged(good, bad), described
    if isinstance(good, Text) and isinstance(bad, Text):
        return _continuations(good.text, bad.text), described
    if isinstance(good, Text) or isinstance(bad, Text):
        raise RecordError(f"of {show(chosen)} and {show(rejected)}, only one is a conversation", "write both alike")
    return _forked(
        *(Conversation(each.messages()) if isinstance(each, Pair) else each for each in (good, bad))
    ), described


def _layout_of(fields: Fields, key: str, rest: tuple[str, ...], options: DataOptions) -> Layout:
    """An answer follows the record's prompt, unless it brings its own."""
    answer, layouts = fields[key], _answer_layouts(key, rest, options)
    asked = next((fields[each.prompts[0]] for each in layouts if each.prompts), None)
    if is_messages(answer):
        own = messages_of(answer, key)
        start = messages_of(asked, key) if is_messages(asked) else None
        is_whole = own[: len(start)] == start if start else own[0]["role"] != "assistant"
    else:
        is_whole = isinstance(answer, str) and (found := _TURN.match(answer)) is not None and found[1] == "Human"
    if is_whole or not layouts:
        return _whole_layout(key, rest, options, isinstance(answer, str) and not is_whole)
    while (layout := choose_layout(fields, layouts)).kind == "messages" and layout.reply is None:
        if is_blank(answer) or is_blank(fields[layout.answer]):
            break
        if len(layouts := layouts[1:]) == 0:
            raise RecordError(
                f"{show(layout.answer)} ends with an answer, so {show(key)} cannot follow it", "remove it"
            )
    return layout


@functools.lru_cache(maxsize=64)
def _answer_layouts(key: str, rest: tuple[str, ...], options: DataOptions) -> list[Layout]:
    """Those of a record whose completion stands under `key`. There are none if it has no prompt."""
    if options.prompt_field:
        return layouts_of((*rest, key), replace(options, completion_field=key))
    if options.messages_field:
        return [replace(each, reply=key) for each in layouts_of(rest, options)]
    with suppress(RecordError):
        found = layouts_of((_ANSWER, *(each for each in rest if plain_name(each) != _ANSWER)), options)
        place: dict[str, Any] = {"pair": {"answer": key}, "messages": {"reply": key}}
        return [replace(each, **place[each.kind]) for each in found if each.kind in place]
    return []


@functools.lru_cache(maxsize=64)
def _whole_layout(key: str, rest: tuple[str, ...], options: DataOptions, is_text: bool) -> Layout:
    if is_text:
        return Layout("text", key)
    own = replace(options, text_field=None, prompt_field=None, completion_field=None, messages_field=None)
    layout = layouts_of(("messages", *(each for each in rest if plain_name(each) != "messages")), own)[0]
    return replace(layout, answer=key, reply=None)


@functools.lru_cache(maxsize=64)
def _described(layout: Layout, rejected: str | None, verdict: str | None) -> Layout:
    return replace(layout, rejected=rejected, verdict=verdict)


def _read_answer(fields: Fields, layout: Layout) -> Text | Pair | Conversation | str:
    answer = fields[layout.answer]
    if layout.kind == "messages" and isinstance(answer, str) and _TURN.match(answer):
        fields = fields | {layout.answer: _transcript(answer)}
    elif layout.kind == "pair" and isinstance(answer, str) and _awaits_answer(prompt := fields[layout.prompts[0]]):
        fields = fields | {layout.prompts[0]: _transcript(prompt)[:-1], layout.answer: answer.strip()}
    record = read_record(fields, choose_layout(fields, [layout]))
    assert isinstance(record, Text | Pair | Conversation | str)
    return record


def _awaits_answer(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(_TURN.match(prompt)) and prompt.rstrip().endswith("\n\nAssistant:")


def _transcript(text: str) -> list[Message]:
    parts = _TURN.split(text)[1:]
    return [{"role": role, "content": said.strip()} for role, said in zip(parts[::2], parts[1::2], strict=True)]


def _with_lists(fields: Fields) -> Fields:
    """A table's cells hold messages as text."""
    parsed: Fields = {}
    for key, value in fields.items():
        if isinstance(value, str) and _PRINTED_MESSAGES.match(value):
            with suppress(RecordError):
                parsed |= {key: messages} if is_messages(messages := parse_list(value, key)) else {}
    return fields | parsed


def _forked(good: Conversation, bad: Conversation) -> Judged | str:
    """What two conversations begin with alike is their prompt."""
    both = enumerate(zip(good.messages, bad.messages, strict=False))
    fork = next((at for at, (first, second) in both if first != second), None)
    if fork is None or any(each.messages[fork]["role"] != "assistant" for each in (good, bad)):
        return "whose two conversations do not part at an answer"
    good, bad = (_answering_from(fork, each) for each in (good, bad))
    if not all(fork in each.answer_positions() for each in (good, bad)):
        return "with an empty answer, or nothing before it"
    return Judged(good, bad)


def _answering_from(start: int, conversation: Conversation) -> Conversation:
    messages = conversation.messages
    return Conversation([*(each | {"weight": 0} for each in messages[:start]), *messages[start:]], conversation.tools)


def _continuations(good: str, bad: str) -> Judged | str:
    """The prompt is the whole words that two texts begin with alike."""
    shared = commonprefix([good, bad])  # noqa: RUF071 (these are no paths)
    end = len(words[0]) if (words := re.match(r"(?s).*\S(?=\s)", shared)) else len(shared)
    if not shared.strip():
        raise RecordError("there is no prompt, and the two answers do not begin with one", 'add a "prompt"')
    if not (good[end:].strip() and bad[end:].strip()):
        return "with an empty answer, or nothing before it"
    return Judged(Pair(good[:end], good[end:]), Pair(bad[:end], bad[end:]), is_text=True)
