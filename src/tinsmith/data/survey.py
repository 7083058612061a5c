"""An account of a source's records, so that nothing in it is passed over in silence."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from tinsmith.data.conversations import REASONING, Conversation
from tinsmith.data.layouts import Layout, plain_name
from tinsmith.data.mistakes import BadRecords, show
from tinsmith.data.tally import Origins, Place, Tally

_MOST_NAMES = 20
_MOST_LAYOUTS = 20
_OWN_FIELDS = {"role", "content", "weight", "tool_calls", "tool_call_id", REASONING}


@dataclass
class Survey:
    characters: int = 0  # of text files
    conversations: int = 0
    has_answers: bool = False
    needs_template: bool = False
    skipped: Tally = field(default_factory=Tally)
    bad: BadRecords = field(default_factory=BadRecords)
    layouts: Tally = field(default_factory=Tally)
    _unused: dict[str, None] = field(default_factory=dict)
    _for_template: dict[str, None] = field(default_factory=dict)
    _text_key: str | None = None

    @property
    def records(self) -> int:
        """Conversations among them."""
        return sum(self.layouts.counts.values())

    def meet(self, layout: Layout, keys: Iterable[str]) -> str:
        """For the first of a run of records with these keys. Returns what to count each of them as."""
        self.add_unused(key for key in keys if key not in layout.used)
        self._text_key = layout.answer if layout.kind == "text" else None
        self.has_answers |= layout.kind != "text"
        self.needs_template |= layout.kind != "text" and not layout.continues_prompt
        what = f"read # as {layout.description}"
        is_listed = what in self.layouts.counts or len(self.layouts.counts) < _MOST_LAYOUTS
        return what if is_listed else "read # under other spellings of those names"

    def add_conversation(self, place: Place, conversation: Conversation) -> None:
        self.conversations += 1
        self.needs_template = True
        for message in conversation.messages:
            if len(message) > 2 and message["role"] != "tool":
                _remember(self._for_template, (key for key in message if key not in _OWN_FIELDS))
        if conversation.messages[-1]["role"] != "assistant":
            self.skipped.add("left out the end of #, which the assistant does not answer", place)

    def add_unused(self, keys: Iterable[str]) -> None:
        _remember(self._unused, keys)

    def contents(self) -> str:
        counts = {"character": self.characters, "record": self.records - self.conversations}
        counts["conversation"] = self.conversations
        counted = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count)
        return ", ".join(f"plain text of {each}" if "character" in each else each for each in counted)

    def notes(self, origins: Origins) -> list[str]:
        # The commonest layout needs no places; the others may be records that lack a field.
        layouts = sorted(self.layouts.counts, key=lambda what: -self.layouts.counts[what])
        notes = [self.layouts.note(what, origins if rank else None) for rank, what in enumerate(layouts)]
        if unused := list(self._unused):
            notes.append(f"not trained on: {_listed(unused)}")
            if self._text_key and len(unused) == 1 and not self.has_answers:
                fields = f"--prompt-field {shlex.quote(self._text_key)} --completion-field {shlex.quote(unused[0])}"
                notes[-1] += f". To have the model answer with it, add {fields}"
        if self._for_template:
            notes.append(f"fields of messages that the chat template may use or ignore: {_listed(self._for_template)}")
        if "canary" in map(plain_name, unused):
            notes.append("warning: its canary marks this as a benchmark, which is for evaluation and not for training")
        return notes + self.skipped.notes(origins) + self.bad.notes(origins)


def _remember(names: dict[str, None], more: Iterable[str]) -> None:
    for name in more:
        if len(names) <= _MOST_NAMES:
            names[name] = None


def _listed(names: Iterable[str]) -> str:
    return ", ".join("..." if index == _MOST_NAMES else show(name) for index, name in enumerate(names))
