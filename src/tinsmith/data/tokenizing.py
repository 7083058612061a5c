"""Takes a source's records through the encoder, and hands their tokens to the C++ writer, which cuts them into rows."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tinsmith.data import library
from tinsmith.data.conversations import Conversation, RecordError
from tinsmith.data.encoder import BATCH_CHARACTERS, ChatEncoder, Encoder, Example, Tokens
from tinsmith.data.records import Pair, Passage, Text
from tinsmith.data.sources import Source
from tinsmith.data.tally import Place, Tally
from tinsmith.errors import UsageError

_BATCH_TEXTS = 1024
_PROGRESS_SECONDS = 15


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
        bos_id = -1 if encoder.bos_id is None else encoder.bos_id
        self._writer = library.Handle("writer", file.fileno(), scratch.fileno(), max_length, bos_id)
        self._losses = Losses()
        self._waiting: list[tuple[Place, Text | Passage]] = []
        self._waiting_characters = 0
        self._last_character = ""
        self._closing: int | None = None
        self._open_text: Place | None = None
        self._last_token = -1
        self._end_place: Place = 0, 0
        self._line_breaks = np.empty(0, np.int16)  # in each token, or -1 if not yet known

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
            opens = _opens_text(record)
            if opens:
                self._end_text()
                self._open_text = place
            # Every row gets its BOS from the writer.
            self._add_text(tokens[opens and tokens[:1].tolist() == [self._encoder.bos_id] :], place, record)

    def _add_text(self, tokens: Tokens, place: Place, record: Text | Passage) -> None:
        if not tokens.size:
            return
        breaks = self._breaks_in(tokens).tobytes() if isinstance(record, Passage) else None
        self._writer.call("add_text", tokens.tobytes(), breaks, len(tokens), *place)
        self._last_token = int(tokens[-1])
        self._end_place = place[0], place[1] + (record.text.count("\n", 0, -1) if breaks else 0)

    def _end_text(self) -> None:
        if self._open_text is None:
            return
        if self._closing is not None and self._last_token not in (self._closing, -1):
            self._writer.call("add_text", np.int32(self._closing).tobytes(), None, 1, *self._end_place)
        if not self._writer.call("end_text"):
            self._losses.tally.add("skipped # too short to train on, with under two tokens", self._open_text)
        self._open_text, self._last_token = None, -1

    def _breaks_in(self, tokens: Tokens) -> NDArray[np.uint8]:
        missing = max(int(tokens.max()) + 1 - len(self._line_breaks), 0)
        self._line_breaks = np.pad(self._line_breaks, (0, missing), constant_values=-1)
        for token in np.unique(tokens[self._line_breaks[tokens] < 0]).tolist():
            self._line_breaks[token] = self._encoder.tokenizer.decode([token]).count("\n")
        return self._line_breaks[tokens].astype(np.uint8)

    def _add_answers(self, place: Place, record: Pair | Conversation) -> None:
        self._add_waiting()
        self._end_text()
        try:
            examples = self._examples(record, place)
        except RecordError as error:
            raise UsageError(f"{self._source.origins.name(place)}: {error}") from None
        kept = 0
        for example in examples:
            trained = example.trained | (self._source.options.train_on == "all")
            kept += self._writer.call(
                "add_example", example.tokens.tobytes(), trained.tobytes(), len(trained), *place, kept == 0
            )
        length = max(len(example.tokens) - 1 for example in examples)
        self._losses.longest = max(self._losses.longest, length)
        if length > self._max_length:
            self._losses.tally.add(
                "truncated # to {limit}" if kept else "skipped # whose prompt alone fills {limit}", place
            )
        elif not kept:
            self._losses.tally.add("skipped # too short to train on, with under two tokens", place)

    def _examples(self, record: Pair | Conversation, place: Place) -> list[Example]:
        if isinstance(self._encoder, ChatEncoder):
            conversation = Conversation(place[1], record.messages()) if isinstance(record, Pair) else record
            return self._encoder.examples(conversation, self._max_length)
        assert isinstance(record, Pair)
        return [self._encoder.plain_example(record.prompt, record.completion)]


def _opens_text(record: Text | Passage) -> bool:
    return isinstance(record, Text) or record.opens_file
