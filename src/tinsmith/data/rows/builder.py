"""Takes a source's records through the encoder in batches, and hands their tokens to the writer."""

import json
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from typing import IO, Any

import numpy as np

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.chat.renderer import Rendered
from tinsmith.data.counts import BadRecords, Count, Origins, Place, notes_on
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import Conversation, Judged, Pair, Passage, Text
from tinsmith.data.rows.lengths import Lengths
from tinsmith.data.rows.store import Writer
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import BATCH_CHARACTERS, Encoder, Spans, Tokens
from tinsmith.data.tokens.markers import FILLER
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import printable

_BATCH_RECORDS = 1024
# Every answer costs a rendering of all before it, so in a conversation longer than this those past the limit get none.
_MANY_MESSAGES = 64
_PROGRESS_SECONDS = 15
_NO_COUNTS = np.empty(0, np.uint8)


@dataclass
class TokenStats:
    """What became of a source's records as they were cut into rows. It is cached with the tokens."""

    truncated: Count = field(default_factory=Count)
    prompt_too_long: Count = field(default_factory=Count)
    too_short: Count = field(default_factory=Count)
    alike: Count = field(default_factory=Count)
    folded: Count = field(default_factory=Count)
    escaped: Count = field(default_factory=Count)
    bad: BadRecords = field(default_factory=BadRecords)
    longest: int = 0  # the inputs that an example needs
    # These are of the examples to train on.
    targets: int = 0
    lost_targets: int = 0
    thinking: list[bool] = field(default_factory=list)  # whether some have reasoning, and whether some have none
    added_tokens: list[int] = field(default_factory=list)  # the tokenizer's that they use

    def notes(self, origins: Origins, limit: str) -> list[str]:
        """`limit` says what an example is cut to."""
        counts = {
            f"skipped # whose prompt alone fills {limit}": self.prompt_too_long,
            f"truncated # to {limit}": self.truncated,
            "skipped # too short to train on, with under two tokens": self.too_short,
            "skipped # whose two answers are the same in the chat template": self.alike,
            "in #, messages are joined to the user's, as the chat template takes no system message or wants roles to "
            "alternate": self.folded,
            "in #, a control token that was typed is read as text": self.escaped,
        }
        return notes_on(counts, origins) + self.bad.notes(origins)

    def to_json(self) -> str:
        """Errors are stored as data, so that whoever loads them spells their settings in its own way."""
        return json.dumps(self, default=_tagged)

    @staticmethod
    def from_json(text: str) -> "TokenStats":
        stats: TokenStats = json.loads(text, object_hook=lambda fields: _TYPES[fields.pop("type")](**fields))
        return stats


_TYPES: dict[str, Any] = {each.__name__: each for each in (TokenStats, Count, BadRecords, UsageError, Setting)}
_TYPES["Phrase"] = lambda parts: Phrase("{}" * len(parts), *parts)


def _tagged(value: Any) -> dict[str, Any]:
    if isinstance(value, UsageError):
        return {"type": "UsageError", "cause": value.cause, "remedy": value.remedy}
    return {"type": type(value).__name__, **vars(value)}


@dataclass(slots=True)
class _Example:
    place: Place
    rows: list[Spans]
    unrendered: tuple[int, int] = (0, 0)  # the inputs and the targets of turns past the limit, at least
    # Of preference data: for each stored row, the spans of its good sample and of its bad one. `rows` has the samples.
    sides: list[tuple[int, int]] = field(default_factory=list)


_Texts = list[tuple[Place, Text | Passage]]


class StoreBuilder:
    """One thread reads and renders records while another has the batch before them tokenized, on every core."""

    def __init__(self, source: Source, encoder: Encoder, lengths: Lengths, file: IO[bytes], scratch: IO[bytes]) -> None:
        self._source, self._encoder, self._limit = source, encoder, lengths.example
        self._writer = Writer(file, scratch, lengths, encoder.bos_id)
        self._stats = TokenStats()  # each of whose fields only one of the two threads changes
        self._has_good = self._is_evaluation = False
        self._used = np.zeros(max(encoder.added_ids.values(), default=0) + 1, np.bool_)
        self._line_breaks = np.empty(0, np.int16)  # in each token, or -1 until it turns up
        self._last_character = ""
        self._closing: int | None = None
        self._open_text: Place | None = None
        self._end_place: Place = 0, 0

    def build(self, closes_text: bool) -> None:
        source, stats = self._source, self._stats
        self._closing = self._encoder.eos_id if closes_text else None
        self._add(source, 0)
        if source.evaluation:
            self._writer.begin_evaluation()
            self._is_evaluation = True
            self._add(source.evaluation, len(source.origins.names))
        if stats.bad.total and not (self._has_good and source.options.skip_bad_records):
            raise stats.bad.error(source.all_origins, has_good=self._has_good)
        stats.added_tokens = sorted(each for each in self._encoder.added_ids.values() if self._used[each])
        self._writer.finish(stats.to_json())

    def _add(self, source: Source, first_file: int) -> None:
        texts: _Texts = []
        examples: list[_Example] = []
        size, reported = 0, time.monotonic()
        with ThreadPoolExecutor(1) as worker:
            busy: Future[None] = worker.submit(lambda: None)
            for (file, line), record in source.entries():
                place, is_text = (first_file + file, line), isinstance(record, Text | Passage)
                is_full = size >= BATCH_CHARACTERS or len(texts or examples) >= _BATCH_RECORDS
                if is_full or (examples if is_text else texts):
                    busy.result()
                    busy, texts, examples, size = worker.submit(self._write, texts, examples), [], [], 0
                    if time.monotonic() > reported + _PROGRESS_SECONDS:
                        reported = time.monotonic()
                        print(printable(f"tokenizing {source.origins.name((file, line))}"), file=sys.stderr)
                if isinstance(record, Text | Passage):
                    texts.append((place, record))
                    size += len(record.text)
                    self._has_good = True
                elif example := self._example(place, record):
                    examples.append(example)
                    size += sum(len(span) for row in example.rows for span in row)
            busy.result()
        self._write(texts, examples)
        self._end_text()

    def _example(self, place: Place, record: Pair | Conversation | Judged) -> _Example | None:
        unrendered, sides = (0, 0), list[tuple[int, int]]()
        try:
            if isinstance(record, Conversation) and len(record.messages) > _MANY_MESSAGES:
                record, unrendered = self._within_limit(record)
            if isinstance(record, Judged):
                rendered, sides = self._render_judged(record)
            else:
                rendered = self._render(record)
        except RecordError as error:
            self._stats.bad.add(place, error)
            return None
        self._has_good = True
        if sides and rendered.rows[1:] == rendered.rows[:1]:
            self._stats.alike.add(place)
            return None
        if rendered.is_folded:
            self._stats.folded.add(place)
        if FILLER in "".join(rendered.rows[-1]):
            self._stats.escaped.add(place)
        if not self._is_evaluation and rendered.thinks not in self._stats.thinking:
            self._stats.thinking.append(rendered.thinks)
        return _Example(place, rendered.rows, unrendered, sides)

    def _render(self, record: Pair | Conversation, *, is_text: bool = False) -> Rendered:
        if isinstance(self._encoder, ChatEncoder) and not is_text:
            return self._encoder.render(record)
        assert isinstance(record, Pair)
        return Rendered([self._encoder.plain_row(record.prompt, record.completion)])

    def _render_judged(self, record: Judged) -> tuple[Rendered, list[tuple[int, int]]]:
        """KTO takes a pair as two answers."""
        answers = [self._render(each, is_text=record.is_text) for each in (record.good, record.bad) if each]
        if any(len(each.rows) > 1 for each in answers):
            cause = "an answer has several turns, and the model's chat template rewrites the earlier ones"
            raise RecordError(cause, "judge one turn in each record")
        rows = [each.rows[0] for each in answers]
        good, bad = len(rows[0]) if record.good else 0, len(rows[-1]) if record.bad else 0
        sides = [(good, 0), (0, bad)] if good and bad and self._source.objective == "kto" else [(good, bad)]
        return Rendered(rows, answers[0].thinks, any(each.is_folded for each in answers)), sides

    def _within_limit(self, conversation: Conversation) -> tuple[Conversation, tuple[int, int]]:
        messages, positions = conversation.messages, conversation.answer_positions()
        counts = [count + 1 for count in self._encoder.continuations([("", each["content"]) for each in messages])[1]]
        starts = [0, *accumulate(counts)]
        late = [position for position in positions[1:] if starts[position] > self._limit]
        if not late:
            return conversation, (0, 0)
        return Conversation(messages[: late[0]], conversation.tools), (starts[-1], sum(counts[each] for each in late))

    def _write(self, texts: _Texts, examples: list[_Example]) -> None:
        if texts:
            self._write_texts(texts)
        if examples:
            self._end_text()
            self._write_examples(examples)

    def _write_examples(self, examples: list[_Example]) -> None:
        stats = self._stats
        tokens, spans = self._encoder.spans(row for each in examples for row in each.rows)
        if self._source.stats.judged:
            rows = [(*sides, at == 0, *each.place) for each in examples for at, sides in enumerate(each.sides)]
            outcomes = iter(self._writer.add_judged(tokens, spans, rows))
        else:
            table = [(len(row), row is each.rows[0], *each.place) for each in examples for row in each.rows]
            trains_all = self._source.options.train_on == "all"
            outcomes = iter(self._writer.add_examples(tokens, spans, table, trains_all=trains_all))
        for each in examples:
            (needed, targets), kept = each.unrendered, 0
            for _ in each.sides or each.rows:
                row_needs, row_targets, row_kept = next(outcomes)
                needed, targets, kept = max(needed, row_needs), targets + row_targets, kept + row_kept
            stats.longest = max(stats.longest, needed)
            if needed > self._limit:
                (stats.truncated if kept else stats.prompt_too_long).add(each.place)
            elif not kept:
                stats.too_short.add(each.place)
            if not self._is_evaluation:
                stats.targets += targets
                stats.lost_targets += targets - kept
        if not self._is_evaluation:
            self._used[tokens[tokens < len(self._used)]] = True

    def _write_texts(self, texts: _Texts) -> None:
        pieces = []
        for _, record in texts:
            pieces.append(("" if _opens_text(record) else self._last_character, record.text))
            self._last_character = record.text[-1]
        all_tokens, counts = self._encoder.continuations(pieces)
        for (place, record), count, end in zip(texts, counts, accumulate(counts), strict=True):
            if _opens_text(record):
                self._end_text()
                self._open_text = place
            # The line breaks inside a record are not those of its file.
            tokens, counts_lines = all_tokens[end - count : end], isinstance(record, Passage)
            self._writer.add_text(tokens, self._line_breaks_in(tokens) if counts_lines else _NO_COUNTS, place)
            if count:
                self._end_place = place[0], place[1] + (record.text.count("\n", 0, -1) if counts_lines else 0)

    def _line_breaks_in(self, tokens: Tokens) -> np.ndarray:
        """Only the tokenizer can count them, and a whole vocabulary takes it longer than a small file does."""
        if (missing := int(tokens.max(initial=0)) + 1 - len(self._line_breaks)) > 0:
            self._line_breaks = np.pad(self._line_breaks, (0, missing), constant_values=-1)
        for token in np.unique(tokens[self._line_breaks[tokens] < 0]).tolist():
            self._line_breaks[token] = self._encoder.tokenizer.decode([token]).count("\n")
        return self._line_breaks[tokens].astype(np.uint8)

    def _end_text(self) -> None:
        if self._open_text and not self._writer.end_text(self._closing, self._end_place):
            self._stats.too_short.add(self._open_text)
        self._open_text = None


def _opens_text(record: Text | Passage) -> bool:
    return isinstance(record, Text) or record.opens_file
