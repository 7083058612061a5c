"""Counts a source's records as they are read, so that nothing in it is passed over in silence."""

from collections import defaultdict
from collections.abc import Iterable

from tinsmith.data.counts import BadRecords, Count, Origins, Place, notes_on
from tinsmith.data.errors import show
from tinsmith.data.records.layouts import Layout, plain_name
from tinsmith.data.records.types import REASONING, Conversation, Judged, has_tag

_MOST_NAMES = 20
_MOST_LAYOUTS = 20
_OWN_FIELDS = {"role", "content", "weight", "tool_calls", "tool_call_id", REASONING}


class SourceStats:
    def __init__(self) -> None:
        self.characters = 0  # of text files
        self.conversations = 0
        self.pairs = self.good = self.poor = 0  # of preference data; the last two are answers by themselves
        self.pictures: list[str] = []  # the digest of each that a record shows
        self.has_answers = self.needs_template = False
        self.bad = BadRecords()
        self.skipped: defaultdict[str, Count] = defaultdict(Count)  # records with nothing to train on, by the reason
        self.noted: defaultdict[str, Count] = defaultdict(Count)  # whatever else gets a note, by its sentence
        self._layouts: defaultdict[str, Count] = defaultdict(Count)  # all other records, by how they are read
        self._unused: dict[str, None] = {}
        self._for_template: dict[str, None] = {}
        self._text_key: str | None = None

    @property
    def records(self) -> int:
        """Conversations among them."""
        return sum(count.total for count in self._layouts.values())

    @property
    def judged(self) -> int:
        return self.pairs + self.good + self.poor

    def count_for(self, layout: Layout, keys: Iterable[str]) -> Count:
        """Called for the first of a run of records with these keys. Each of them is to be added to the result."""
        self.add_unused(key for key in keys if key not in layout.used)
        self._text_key = layout.answer if layout.kind == "text" else None
        self.has_answers |= layout.kind != "text" or layout.rejected is not None
        self.needs_template |= layout.kind != "text" and not layout.continues_prompt
        how = f"as {layout.description}"
        is_listed = how in self._layouts or len(self._layouts) < _MOST_LAYOUTS
        return self._layouts[how if is_listed else "under other spellings of those names"]

    def add_conversation(self, place: Place, conversation: Conversation) -> None:
        self.conversations += 1
        self.needs_template = True
        for message in conversation.messages:
            if len(message) > 2 and message["role"] != "tool":
                _remember(self._for_template, (key for key in message if key not in _OWN_FIELDS))
        self._note_tags(place, conversation)
        if conversation.messages[-1]["role"] != "assistant":
            self.noted["left out the end of #, which the assistant does not answer"].add(place)

    def add_judged(self, place: Place, record: Judged) -> None:
        self.pairs += bool(record.good and record.bad)
        self.good += record.bad is None
        self.poor += record.good is None
        if isinstance(answer := record.good or record.bad, Conversation):
            self.needs_template = True
            self._note_tags(place, answer)
        elif answer and not answer.prompt:
            self.noted['kept # whose "prompt" is empty'].add(place)

    def _note_tags(self, place: Place, conversation: Conversation) -> None:
        if any(map(has_tag, conversation.messages)):
            self.noted['kept <image> as text in #, since no field "images" gives it a picture'].add(place)

    def add_unused(self, keys: Iterable[str]) -> None:
        _remember(self._unused, keys)

    def contents(self) -> str:
        counts = {"character": self.characters, "record": self.records - self.conversations - self.judged}
        counts |= {"conversation": self.conversations, "pair": self.pairs}
        counts |= {"good answer": self.good, "bad answer": self.poor, "picture": len(set(self.pictures))}
        counted = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count)
        return ", ".join(f"plain text of {each}" if "character" in each else each for each in counted)

    def notes(self, origins: Origins) -> list[str]:
        # The commonest layout needs no places; the others may be records that lack a field.
        layouts = sorted(self._layouts.items(), key=lambda each: -each[1].total)
        notes = [count.note(f"read # {how}", origins if rank else None) for rank, (how, count) in enumerate(layouts)]
        if unused := list(self._unused):
            notes.append(f"not trained on: {_listed(unused)}")
            if self._text_key and len(unused) == 1 and not self.has_answers:
                fields = Layout("pair", unused[0], (self._text_key,)).settings
                notes[-1] += f". To have the model answer with it, add {fields}"
        if self._for_template:
            notes.append(f"fields of messages that the chat template may use or ignore: {_listed(self._for_template)}")
        if "canary" in map(plain_name, unused):
            notes.append("warning: its canary marks this as a benchmark, which is for evaluation and not for training")
        return notes + self.omissions(origins) + self.bad.notes(origins)

    def omissions(self, origins: Origins) -> list[str]:
        return notes_on(self.noted | {f"skipped # {why}": count for why, count in self.skipped.items()}, origins)


def _remember(names: dict[str, None], more: Iterable[str]) -> None:
    for name in more:
        if len(names) <= _MOST_NAMES:
            names[name] = None


def _listed(names: Iterable[str]) -> str:
    return ", ".join("..." if index == _MOST_NAMES else show(name) for index, name in enumerate(names))
