"""A source cut into rows, split into training and held-out parts, with notes on whatever was left out."""

import hashlib
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tinsmith import __version__
from tinsmith.data.chat.encoder import PLAIN_TEMPLATE_NOTE, ChatEncoder
from tinsmith.data.options import template_variables
from tinsmith.data.rows.builder import StoreBuilder, TokenStats
from tinsmith.data.rows.cache import cached_store
from tinsmith.data.rows.judged import JudgedRows
from tinsmith.data.rows.lengths import Lengths
from tinsmith.data.rows.store import Rows, Split, Store
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.data.tokens.pictures import PictureTokens
from tinsmith.errors import Phrase, Setting, UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tinsmith.models.opening import ModelFiles

HELD_OUT_TOKENS = 8192
_HELD_OUT_ONE_IN = 10
_JUDGED_TOKENS_FACTOR = 16  # a record of preference data gives one verdict, however many tokens it has
_FEWEST_RECORDS = 30  # with fewer, each is too dear to hold out, and a loss over two says little
_MOST_LOST_SHARE = 0.01
# Raise this whenever the same records would give other tokens, rows or stats, so that no cached store is used.
_ENCODING_VERSION = 3


@dataclass(frozen=True)
class Dataset:
    train: Rows
    held_out: Rows
    largest_token: int
    source_notes: list[str]  # for the user: what was read, and what was cut or skipped
    split_notes: list[str] = field(default_factory=list)  # how many rows are trained on and held out
    fingerprint: str = ""  # of the tokens, the masks and the split; the same on every machine
    examples: list[str] = field(default_factory=list)  # notes that quote the data, and so are never saved
    stats: TokenStats = field(default_factory=TokenStats)

    @property
    def notes(self) -> list[str]:
        return self.source_notes + self.split_notes

    @property
    def longest(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    def excessive_loss(self, reason: str | Setting) -> str | None:
        """What to say, if more of the answers is cut than a run accepts unasked."""
        stats = self.stats
        if stats.lost_targets <= _MOST_LOST_SHARE * stats.targets:
            return None
        share = stats.lost_targets / stats.targets
        return f"{share:.1%} of the answers' tokens lie past {reason}; the longest example needs {stats.longest:,}"


def model_encoder(source: Source, files: "ModelFiles", resolution: int | None = None) -> Encoder:
    """`encoder_for` this model, with its processor if the source has pictures."""
    if resolution is not None and not source.pictures:
        raise UsageError(Phrase("{resolution} is for pictures, and {} has none", source.path), "leave it out")
    pictures = PictureTokens(source.album, source.pictures, files, resolution) if source.pictures else None
    return encoder_for(source, files.tokenizer, files.stop_ids, pictures)


def encoder_for(
    source: Source, tokenizer: "PreTrainedTokenizerBase", stop_ids: list[int], pictures: PictureTokens | None = None
) -> Encoder:
    """A `ChatEncoder` if the source's records go through a chat template, and else a plain one."""
    stats = [each.stats for each in (source, source.evaluation) if each]
    variables = template_variables(source.options.template_option)
    if any(each.needs_template or (each.has_answers and tokenizer.chat_template) for each in stats):
        return ChatEncoder(tokenizer, stop_ids, variables, pictures)
    if variables:
        cause = Phrase("{template_option} does not apply to {}, which needs no chat template", source.path)
        raise UsageError(cause, "leave it out")
    return Encoder(tokenizer, stop_ids)


def load_dataset(
    source: Source,
    encoder: Encoder,
    lengths: Lengths,
    held_out: int | None = None,
    *,
    held_out_tokens: int = HELD_OUT_TOKENS,
    closes_text: bool = True,
    resumed: str | None = None,
) -> Dataset:
    """Text becomes consecutive rows, and a prompt with its answer one row. Each text ends with EOS, if `closes_text`.

    `held_out` counts records, or rows of text. Without it they are a share, or fewer once they reach `held_out_tokens`.
    `resumed` is the fingerprint of a run that goes on.
    """
    contents = [each.digest() for each in (source, source.evaluation) if each]
    contents += ["answers" if source.objective == "kto" else "pairs"] * bool(source.stats.judged)
    key = (_ENCODING_VERSION, __version__, contents, encoder.digest(), lengths[:2], closes_text)
    store = cached_store(
        hashlib.sha256(repr(key).encode()).hexdigest(),
        lambda file, scratch: StoreBuilder(source, encoder, lengths, file, scratch).build(closes_text),
    )
    stats, has_answers = TokenStats.from_json(store.summary), source.stats.has_answers
    noun = "conversation" if source.stats.conversations else "record"
    lost = stats.notes(source.all_origins, f"{lengths.reason}; the longest {noun} needs {stats.longest}")
    if not store.groups:
        is_asked = isinstance(lengths.reason, Setting)
        remedy = Phrase("raise {seq_len}") if is_asked else Phrase("shorten them, or take another {model}")
        cause = f"{source.path}: nothing is left to train on: {', '.join(lost)}"
        raise UsageError(cause, remedy if stats.longest > lengths.example else "give it more text")
    most_tokens = held_out_tokens * (_JUDGED_TOKENS_FACTOR if source.stats.judged else 1)
    split, on_split = _split(store, source, held_out, most_tokens, resumed)
    if source.stats.judged:
        split = split._replace(train=JudgedRows.of(split.train), held_out=JudgedRows.of(split.held_out))

    answers_only = has_answers and source.options.train_on == "answers"
    notes = [*source.notes(f"{store.targets:,} tokens {'in answers' if answers_only else 'to learn'}"), *lost]
    if isinstance(encoder, ChatEncoder) and encoder.added_template:
        notes.append(PLAIN_TEMPLATE_NOTE)
    if encoder.pictures:  # a row has only their numbers
        notes += encoder.pictures.notes()
        contents = [split.fingerprint, *encoder.pictures.digests]
        split = split._replace(fingerprint=hashlib.sha256("".join(contents).encode()).hexdigest())
    on_split.insert(0, f"rows: {len(split.train):,} to train on, {len(split.held_out):,} held out")
    first = [f"the first row, trained on between [[ and ]]:{split.train.shown(0, encoder)}"] * has_answers
    return Dataset(split.train, split.held_out, store.largest_token, notes, on_split, split.fingerprint, first, stats)


def _split(
    store: Store, source: Source, count: int | None, most_tokens: int, resumed: str | None
) -> tuple[Split, list[str]]:
    """The split, and notes on it."""
    origins, given = source.all_origins, source.evaluation
    available = store.evaluation_groups if given else store.groups - 1
    if count is not None and count > available:
        asked, path = Setting("held_out", count), (given or source).path
        raise UsageError(Phrase("{} is more than the {:,} that {} can spare", asked, available, path), "lower it")
    if count is not None or given:
        split = store.split(available if count is None else count, sys.maxsize, origins)
    else:
        split = store.split(max(store.groups // _HELD_OUT_ONE_IN, 1), most_tokens, origins)
        is_small = not source.stats.characters and source.stats.records < _FEWEST_RECORDS
        # A run that has held out some of so few keeps its split.
        if is_small and not (split.held_out and split.fingerprint == resumed):
            note = f"with under {_FEWEST_RECORDS} records all are trained on; for a held-out loss, give"
            return store.split(0, 0, origins), [f"{note} {Setting('eval_data')}"]
    if given and count != 0 and not split.held_out:
        cause = "is trained on too" if split.repeated_groups else "is too short or too long"
        raise UsageError(f"every record of {given.path} {cause}, so none is held out", Phrase("give other {eval_data}"))
    if split.repeated_groups:
        return split, [f"not held out: {split.repeated_groups:,} that the data to train on has too"]
    is_short = count != 0 and not split.held_out
    return split, ["there is too little data to hold any out, so the run has no held-out loss"] * is_short
