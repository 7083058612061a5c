"""An account of a source's records, so that nothing in it is passed over in silence."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tinsmith.data.conversations import Conversation, show
from tinsmith.data.layouts import Layout, plain_name
from tinsmith.data.records import Pair, Passage, Record, is_blank
from tinsmith.data.tally import Origins, Place, Tally

_MOST_NAMES = 20
_MOST_LAYOUTS = 20
_OWN_FIELDS = ("role", "content", "weight", "tool_calls")


@dataclass
class Survey:
    counts: Counter[str] = field(default_factory=Counter)
    has_answers: bool = False
    needs_template: bool = False
    skipped: Tally = field(default_factory=Tally)
    _layouts: Tally = field(default_factory=Tally)
    _unused: dict[str, None] = field(default_factory=dict)
    _for_template: dict[str, None] = field(default_factory=dict)
    _text_key: str | None = None
    _hash: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    @property
    def digest(self) -> str:
        """Of the records and their places, but not of the files' names, encodings or compression."""
        return self._hash.hexdigest()

    def add(self, place: Place, record: Record) -> None:
        self._hash.update(ascii((place, type(record).__name__, *vars(record).values())).encode())
        if isinstance(record, Passage):
            self.counts["character"] += len(record.text)
            return
        self.counts["conversation" if isinstance(record, Conversation) else "record"] += 1
        if isinstance(record, Pair | Conversation):
            self.has_answers = True
            self.needs_template |= isinstance(record, Conversation) or not record.continues_prompt
        if isinstance(record, Conversation):
            _remember(self._for_template, (key for each in record.messages for key in each if key not in _OWN_FIELDS))

    def add_layout(self, place: Place, layout: Layout, fields: dict[str, Any]) -> None:
        what = f"read # as {layout.description}"
        is_listed = what in self._layouts.counts or len(self._layouts.counts) < _MOST_LAYOUTS
        self._layouts.add(what if is_listed else "read # under other spellings of those names", place)
        self.add_unused(key for key in fields if key not in layout.used)
        if layout.prompts and is_blank(fields[layout.prompts[0]]):
            self.skipped.add(f"kept # whose {show(plain_name(layout.prompts[0]))} is empty", place)
        self._text_key = layout.answer if layout.kind == "text" else None

    def add_unused(self, keys: Iterable[str]) -> None:
        _remember(self._unused, keys)

    def contents(self) -> str:
        counted = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in self.counts.items())
        return ", ".join(f"plain text of {each}" if "character" in each else each for each in counted)

    def notes(self, origins: Origins) -> list[str]:
        # The commonest layout needs no places; the others may be records that lack a field.
        layouts = sorted(self._layouts.counts, key=lambda what: -self._layouts.counts[what])
        notes = [self._layouts.note(what, origins if rank else None) for rank, what in enumerate(layouts)]
        if unused := list(self._unused):
            notes.append(f"not trained on: {_listed(unused)}")
            if self._text_key and len(unused) == 1 and not self.has_answers:
                fields = f"--prompt-field {shlex.quote(self._text_key)} --completion-field {shlex.quote(unused[0])}"
                notes[-1] += f". To have the model answer with it, add {fields}"
        if self._for_template:
            notes.append(f"fields of messages that the chat template may use or ignore: {_listed(self._for_template)}")
        if "canary" in map(plain_name, unused):
            notes.append("warning: its canary marks this as a benchmark, which is for evaluation and not for training")
        return notes + self.skipped.notes(origins)


def _remember(names: dict[str, None], more: Iterable[str]) -> None:
    for name in more:
        if len(names) <= _MOST_NAMES:
            names[name] = None


def _listed(names: Iterable[str]) -> str:
    return ", ".join("..." if index == _MOST_NAMES else show(name) for index, name in enumerate(names))
