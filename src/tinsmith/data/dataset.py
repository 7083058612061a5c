"""A source cut into rows, split into training and held-out parts, with an account of whatever was left out."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tinsmith import __version__
from tinsmith.data.cache import cached_store
from tinsmith.data.encoder import PLAIN_TEMPLATE_NOTE, ChatEncoder, Encoder
from tinsmith.data.rows import Rows
from tinsmith.data.sources import Source
from tinsmith.data.tokenizing import Losses, StoreBuilder
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HELD_OUT_TOKENS = 8192
# Raise this whenever the same records would give other tokens or rows, so that no cached store is used.
_ENCODING_VERSION = 1


@dataclass(frozen=True)
class Dataset:
    train: Rows
    held_out: Rows
    largest_token: int
    notes: list[str]  # for the user: what is trained on, and what was cut or skipped
    fingerprint: str = ""  # of the tokens, the masks and the split; the same on every machine


def load_dataset(
    source: Source,
    tokenizer: "PreTrainedTokenizerBase",
    stop_ids: list[int],
    max_length: int,
    held_out_tokens: int = HELD_OUT_TOKENS,
    *,
    closes_text: bool = True,
) -> tuple[Encoder, Dataset]:
    """Text becomes consecutive rows, and a prompt with its answer one row, cut at `max_length` inputs.

    Each text ends with EOS, unless `closes_text` is off.
    """
    survey = source.survey
    is_chat = survey.needs_template or (survey.has_answers and bool(tokenizer.chat_template))
    encoder = (ChatEncoder if is_chat else Encoder)(tokenizer, stop_ids)
    settings = (max_length, closes_text, source.options.train_on)
    key = (_ENCODING_VERSION, __version__, survey.digest, encoder.digest(), settings)
    store = cached_store(
        hashlib.sha256(repr(key).encode()).hexdigest(),
        lambda file, scratch: StoreBuilder(source, encoder, max_length, file, scratch).build(closes_text),
        held_out_tokens,
    )
    train, held_out = (Rows(store, source.origins, held_out=part) for part in (False, True))

    losses = Losses.from_json(store.facts.summary.copy())
    noun = "conversation" if "conversation" in survey.counts else "record"
    limit = f"--seq-len {max_length}; the longest {noun} needs {losses.longest}"
    lost = [note.replace("{limit}", limit, 1) for note in losses.tally.notes(source.origins)]
    if not train:
        remedy = "Raise --seq-len" if losses.longest > max_length else "Give it more text"
        raise UsageError(f"{source.path}: nothing is left to train on: {', '.join(lost)}. {remedy}")

    answers_only = survey.has_answers and source.options.train_on == "answers"
    notes = [*source.notes(f"{store.facts.targets:,} tokens {'in answers' if answers_only else 'to learn'}"), *lost]
    if isinstance(encoder, ChatEncoder) and encoder.added_template:
        notes.append(PLAIN_TEMPLATE_NOTE)
    if survey.has_answers:
        notes.append(f"the first row, trained on between [[ and ]]: {encoder.show(train.example(0))}")
    notes.append(f"rows: {len(train):,} to train on, {len(held_out):,} held out")
    if held_out_tokens and not held_out:
        notes.append("there is too little data to hold any out, so the run has no held-out loss")
    fingerprint = "".join(f"{half:016x}" for half in store.facts.fingerprint)
    return encoder, Dataset(train, held_out, store.facts.largest_token, notes, fingerprint)
