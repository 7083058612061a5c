"""A source cut into rows, split into training and held-out parts, with an account of whatever was left out."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tinsmith.data.conversations import RecordError
from tinsmith.data.encoder import ChatEncoder, Encoder, Example
from tinsmith.data.rows import MemoryRows, Rows
from tinsmith.data.sources import ChatSource, Source, TextSource
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HELD_OUT_TOKENS = 8192
_HELD_OUT_SHARE = 0.1
# Not the run's seed, so that runs which differ in anything but data and row length are scored on the same rows.
_SPLIT_SEED = 0
_LISTED_LINES = 8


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
) -> tuple[Encoder, Dataset]:
    if isinstance(source, ChatSource):
        chat_encoder = ChatEncoder(tokenizer, stop_ids)
        return chat_encoder, chat_dataset(source, chat_encoder, max_length, held_out_tokens)
    encoder = Encoder(tokenizer, stop_ids)
    return encoder, text_dataset(source, encoder, max_length, held_out_tokens)


def text_dataset(
    source: TextSource, encoder: Encoder, max_length: int, held_out_tokens: int = HELD_OUT_TOKENS
) -> Dataset:
    """Consecutive rows, each opened by BOS or else by the token before it, so that no token is a target twice."""
    tokens = encoder.document(source.text)
    if encoder.bos_id is None:
        rows = [tokens[start : start + max_length + 1] for start in range(0, len(tokens) - 1, max_length)]
    else:
        starts = range(0, len(tokens), max_length)
        rows = [np.insert(tokens[start : start + max_length], 0, encoder.bos_id) for start in starts]
    if not rows:
        raise UsageError(f"{source.path} is too short to train on: it needs at least two tokens")
    groups = [[Example(row, np.broadcast_to(True, row.shape))] for row in rows]
    return _split(groups, max_length, held_out_tokens, [f"{source.path}: plain text, {len(tokens):,} tokens"])


def chat_dataset(
    source: ChatSource, encoder: ChatEncoder, max_length: int, held_out_tokens: int = HELD_OUT_TOKENS
) -> Dataset:
    """A row for each conversation, cut at `max_length`."""
    groups: list[list[Example]] = []
    unanswered: list[int] = []
    overlong: list[int] = []
    shortened: list[int] = []
    longest = 0
    for conversation in source.conversations:
        try:
            examples = encoder.examples(conversation)
        except RecordError as error:
            raise UsageError(f"{source.path}, line {conversation.line}: {error}") from None
        length = max((len(example.tokens) - 1 for example in examples), default=0)
        longest = max(longest, length)
        cut = (Example(each.tokens[: max_length + 1], each.trained[: max_length + 1]) for each in examples)
        kept = [example for example in cut if example.trained[1:].any()]
        if not kept:
            (overlong if examples else unanswered).append(conversation.line)
            continue
        groups.append(kept)
        if length > max_length:
            shortened.append(conversation.line)

    limit = f"--seq-len {max_length}; the longest conversation needs {longest}"
    losses = [
        f"{what} ({_list_lines(lines)})"
        for lines, what in (
            (unanswered, f"skipped {len(unanswered):,} with no answer from the assistant"),
            (overlong, f"skipped {len(overlong):,} whose prompt alone fills {limit}"),
            (shortened, f"truncated {len(shortened):,} to {limit}"),
        )
        if lines
    ]
    if not groups:
        remedy = "Raise --seq-len" if overlong else 'Add messages with the role "assistant"'
        raise UsageError(f"{source.path}: nothing is left to train on: {', '.join(losses)}. {remedy}")
    answer_tokens = sum(int(example.trained[1:].sum()) for group in groups for example in group)
    notes = [
        f"{source.path}: {len(source.conversations):,} conversations, {answer_tokens:,} tokens in answers",
        *losses,
    ]
    if encoder.added_template:
        notes.append("the model has no chat template, so it gets a plain one (User: ... Assistant: ...)")
    notes.append(f"the first row, trained on between [[ and ]]: {encoder.show(groups[0][0])}")
    return _split(groups, max_length, held_out_tokens, notes)


def _split(groups: list[list[Example]], max_length: int, held_out_tokens: int, notes: list[str]) -> Dataset:
    """Hold out whole groups, drawn from the whole file: a tenth of them, or fewer if they reach `held_out_tokens`."""
    order = np.random.default_rng(_SPLIT_SEED).permutation(len(groups))
    most = max(1, int(len(groups) * _HELD_OUT_SHARE)) if len(groups) > 1 and held_out_tokens else 0
    totals = np.cumsum([sum(len(example.tokens) - 1 for example in groups[index]) for index in order[:most]])
    count = min(most, int(np.searchsorted(totals, held_out_tokens)) + 1)
    held_out = [example for index in order[:count] for example in groups[index]]
    train = [example for index in np.sort(order[count:]) for example in groups[index]]
    # Rows of like length share a batch and so need little padding; their order changes no score.
    held_out.sort(key=lambda example: len(example.tokens))
    notes = [*notes, f"rows: {len(train):,} to train on, {len(held_out):,} held out"]
    if held_out_tokens and not held_out:
        notes.append("there is too little data to hold any out, so the run has no held-out loss")
    largest_token = max(int(example.tokens.max()) for example in train + held_out)
    digest = hashlib.sha256(str(len(held_out)).encode())
    for example in train + held_out:
        digest.update(example.tokens.tobytes() + example.trained.tobytes())
    rows = MemoryRows(train, max_length), MemoryRows(held_out, max_length)
    return Dataset(*rows, largest_token, notes, digest.hexdigest())


def _list_lines(lines: list[int]) -> str:
    listed = ", ".join(map(str, lines[:_LISTED_LINES])) + (", ..." if len(lines) > _LISTED_LINES else "")
    return f"line {listed}" if len(lines) == 1 else f"lines {listed}"
