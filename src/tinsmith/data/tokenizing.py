"""Takes a source's records through the encoder, and hands their tokens to the C++ writer, which cuts them into rows."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import IO

import numpy as np

from tinsmith.data import library
from tinsmith.data.conversations import Conversation, RecordError
from tinsmith.data.encoder import BATCH_CHARACTERS, ChatEncoder, Encoder
from tinsmith.data.examples import Example, Tokens, span
from tinsmith.data.records import Pair, Passage, Text
from tinsmith.data.sources import Source
from tinsmith.data.tally import Place, Tally
from tinsmith.errors import UsageError

_BATCH_TEXTS = 1024
_PROGRESS_SECONDS = 15
_TOO_SHORT = "skipped # too short to train on, with under two tokens"


@dataclass
class Losses:
    """What did not fit the rows. It is kept with the store."""

    tally: Tally = field(default_factory=Tally)
    longest: int = 0

    @classmethod
    def from_json(cls, text: bytes) -> "Losses":
        stored = json.loads(text)
        return cls(Tally(**stored["tally"]), stored["longest"])


class StoreBuilder:
    def __init__(self, source: Source, encoder: Encoder, max_length: int, file: IO[bytes], scratch: IO[bytes]) -> None:
        self._source = source
        self._encoder = encoder
        self._max_length = max_length
        bos_id = library.optional_token(encoder.bos_id)
        self._writer = library.Handle("writer", file.fileno(), scratch.fileno(), max_length, bos_id)
        self._losses = Losses()
        self._waiting: list[tuple[Place, Text | Passage]] = []
        self._waiting_characters = 0
        self._last_character = ""
        self._closing: int | None = None
        self._open_text: Place | None = None
        self._end_place: Place = 0, 0

    def build(self, closes_text: bool) -> None:
        self._closing = self._encoder.eos_id if closes_text else None
        reported = time.monotonic()
        for place, record in self._source.entries():
            if isinstance(record, Text | Passage):
                self._waiting.append((place, record))
                self._waiting_characters += len(record.text)
                if self._waiting_characters >= BATCH_CHARACTERS or len(self._waiting) >= _BATCH_TEXTS:
                    self._add_waiting()
            else:
                self._add_answers(place, record)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                reported = time.monotonic()
                print(f"tokenizing {self._source.origins.name(place)}", file=sys.stderr)
        self._add_waiting()
        self._end_text()
        self._writer.call("finish", json.dumps(asdict(self._losses)).encode())

    def _add_waiting(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self._waiting_characters = self._waiting, [], 0
        texts = []
        for _, record in waiting:
            texts.append(("" if _opens_text(record) else self._last_character, record.text))
            self._last_character = record.text[-1]
        for (place, record), tokens in zip(waiting, self._encoder.continuations(texts), strict=True):
            if _opens_text(record):
                self._end_text()
                self._open_text = place
            self._add_text(tokens, place, record)

    def _add_text(self, tokens: Tokens, place: Place, record: Text | Passage) -> None:
        # The line breaks inside a record are not those of its file.
        if counts_lines := isinstance(record, Passage):
            self._teach_line_breaks(tokens)
        self._writer.call("add_text", *span(tokens), *place, counts_lines)
        if tokens.size:
            self._end_place = place[0], place[1] + (record.text.count("\n", 0, -1) if counts_lines else 0)

    def _teach_line_breaks(self, tokens: Tokens) -> None:
        view = library.View()
        self._writer.call("unknown", *span(tokens), view)
        unknown = np.frombuffer(view.copy(), np.int32)
        counts = [self._encoder.tokenizer.decode([token]).count("\n") for token in unknown.tolist()]
        self._writer.call("learn", *span(unknown), np.array(counts).astype(np.uint8).tobytes())

    def _end_text(self) -> None:
        if self._open_text and not self._writer.call(
            "end_text", library.optional_token(self._closing), *self._end_place
        ):
            self._losses.tally.add(_TOO_SHORT, self._open_text)
        self._open_text = None

    def _add_answers(self, place: Place, record: Pair | Conversation) -> None:
        self._add_waiting()
        self._end_text()
        try:
            examples = self._examples(record, place)
        except RecordError as error:
            raise UsageError(f"{self._source.origins.name(place)}: {error}") from None
        kept, trains_all = 0, self._source.options.train_on == "all"
        for example in examples:
            kept += self._writer.call("add_example", *span(example.marked), *place, kept == 0, trains_all)
        length = max(map(len, examples)) - 1
        self._losses.longest = max(self._losses.longest, length)
        if length > self._max_length:
            self._losses.tally.add(
                "truncated # to {limit}" if kept else "skipped # whose prompt alone fills {limit}", place
            )
        elif not kept:
            self._losses.tally.add(_TOO_SHORT, place)

    def _examples(self, record: Pair | Conversation, place: Place) -> list[Example]:
        if isinstance(self._encoder, ChatEncoder):
            conversation = Conversation(place[1], record.messages()) if isinstance(record, Pair) else record
            return self._encoder.examples(conversation, self._max_length)
        assert isinstance(record, Pair)
        return [self._encoder.plain_example(record.prompt, record.completion)]


def _opens_text(record: Text | Passage) -> bool:
    return isinstance(record, Text) or record.opens_file
