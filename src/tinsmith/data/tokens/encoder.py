"""Encodes running text and the spans of rows, and shows tokens as text again."""

import functools
import hashlib
import itertools
import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinsmith.data.tokens.markers import FILLER, THINK_TAGS, Markers
from tinsmith.data.tokens.pieces import PIECE_CHARACTERS, in_pieces
from tinsmith.models.sight import FIRST_PICTURE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tinsmith.data.tokens.pictures import PictureTokens

Tokens = NDArray[np.int32]
Spans = list[str]  # of one row: what is only read and what is trained on, by turns

# A tokenizer holds hundreds of bytes per token while it works, so long text goes through it in batches of pieces.
BATCH_CHARACTERS = 1 << 20
_SHOWN_EDGE = 40  # characters


@dataclass(frozen=True)
class Example:
    marked: NDArray[np.int64]  # a token whose prediction carries no loss stands as its complement

    def __len__(self) -> int:
        return len(self.marked)

    @property
    def tokens(self) -> NDArray[np.int64]:
        return np.where(self.trained, self.marked, ~self.marked)

    @property
    def trained(self) -> NDArray[np.bool_]:
        return self.marked >= 0


class Encoder:
    """Encodes running text. `stop_ids` are the tokens at which the model's own generation config stops."""

    pictures: "PictureTokens | None" = None

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.eos_id: int | None = tokenizer.eos_token_id
        self.stop_ids = list(dict.fromkeys(each for each in (*stop_ids, self.eos_id) if each is not None))
        # Many tokenizers name a BOS that they never use, so ask for one rather than trust the name.
        adds_bos = tokenizer.encode("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.bos_id: int | None = tokenizer.bos_token_id if adds_bos else None
        added = tokenizer.added_tokens_decoder
        self.added_ids = {token.content: index for index, token in added.items()}
        self.stops = [added[index].content for index in self.stop_ids if index in added]
        self.markers = Markers([*(token.content for token in added.values() if token.special), *self.stops])
        self._known = functools.lru_cache(1024)(self._encode)

    def digest(self) -> str:
        """A hash of everything that decides which tokens a record becomes."""
        tokenizer, backend = self.tokenizer, self._backend()
        rules = (sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs) if backend is None else backend.to_str()
        special = (tokenizer.special_tokens_map, tokenizer.split_special_tokens, self.bos_id, self.stop_ids)
        parts = (type(self).__name__, type(tokenizer).__name__, rules, special, tokenizer.chat_template)
        return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()

    def continuations(self, texts: list[tuple[str, str]]) -> tuple[Tokens, list[int]]:
        """The tokens of all the texts, and how many each has. Each follows what stands before it, and never merges
        with that: generation is given the one and must write the other. Some tokenizers open every text with a space.
        """
        tokens, counts = array("I"), [0] * len(texts)  # unsigned, which takes a list three times as fast
        for batch in _batches(texts):
            encoded = self._encode_all([before + piece for before, piece, _ in batch])
            for (before, piece, owner), own in zip(batch, encoded, strict=True):
                if not self._drop(before, own) and not (
                    before != "\n" and self._drop("\n", own := self._encode("\n" + piece))
                ):
                    own = self._encode(piece)
                tokens.fromlist(own)
                counts[owner] += len(own)
        return np.frombuffer(tokens, np.int32), counts

    def spans(self, rows: Iterable[Spans]) -> tuple[Tokens, list[int]]:
        """Likewise for the spans of rows."""
        last_of = self.markers.last_of
        pairs = (pair for row in rows for pair in zip(["", *row], row, strict=False))
        return self.continuations([(before and (last_of(before) or before[-1]), span) for before, span in pairs])

    def tokens(self, text: str) -> Tokens:
        return self.continuations([("", text)])[0]

    def plain_prompt(self, text: str) -> Tokens:
        """What a model with no chat template is given in order to continue `text`."""
        tokens = self.tokens(text)
        bos = [] if self.bos_id is None else [self.bos_id]
        return tokens if tokens[: len(bos)].tolist() == bos else np.insert(tokens, 0, bos)

    def plain_row(self, prompt: str, completion: str) -> Spans:
        """A prompt that opens with a control token is in some template already, and keeps its own."""
        bos = "" if self.bos_id is None else str(self.tokenizer.bos_token)
        prompt, (completion, stop) = prompt.removeprefix(bos), self.without_stop(completion)
        if not self.markers.pattern.match(prompt):
            prompt, completion = self.markers.escaped([prompt, completion])
        return [bos, "", prompt, completion + (stop or self.tokenizer.eos_token or "".join(self.stops[:1]))]

    def without_stop(self, answer: str) -> tuple[str, str]:
        """The answer without the stop tokens that were typed after it, and the first of them."""
        stop = ""
        while (bare := answer.rstrip()).endswith(tuple(self.stops)):
            stop = next(filter(bare.endswith, self.stops))
            answer = bare.removesuffix(stop)
        return answer, stop

    def show(self, example: Example, *, whole: bool = False) -> str:
        """On one line, with [[ ]] around what is trained on. Unless `whole`, long stretches lose their middle."""
        cuts = np.flatnonzero(np.diff(example.trained)) + 1
        shown = []
        for tokens, trained in zip(np.split(example.tokens, cuts), np.split(example.trained, cuts), strict=True):
            text = self._decoded(tokens.tolist())
            if len(text) > 3 * _SHOWN_EDGE and not whole:
                text = f"{text[:_SHOWN_EDGE]} ... {text[-_SHOWN_EDGE:]}"
            text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
            shown.append(f"[[{text}]]" if trained[0] else text)
        return "".join(shown)

    def _decoded(self, tokens: list[int]) -> str:
        runs = ((picture, [*run]) for picture, run in itertools.groupby(tokens, lambda each: each >= FIRST_PICTURE))
        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        return "".join(f"(picture: {len(run):,} tokens)" if picture else str(decode(run)) for picture, run in runs)

    def _drop(self, before: str, tokens: list[int]) -> bool:
        """Takes the tokens of `before` off the start, unless they have merged with what follows."""
        known = self._known(before)
        if tokens[: len(known)] != known:
            return False
        del tokens[: len(known)]
        return True

    def _encode_all(self, texts: list[str]) -> Iterator[list[int]]:
        backend = self._backend()
        if backend is None:
            return map(self._encode, texts)
        # On every core, and without the offsets that transformers would have it work out.
        escapes = [FILLER in text for text in texts]
        usual, escaped = ([text for text, flag in zip(texts, escapes, strict=True) if flag == kind] for kind in (0, 1))
        encodings = (
            iter(backend.encode_batch_fast(usual, add_special_tokens=False)),
            iter(self._unescaping.encode_batch_fast(escaped, add_special_tokens=False) if escaped else ()),
        )
        return (next(encodings[flag]).ids for flag in escapes)

    def _encode(self, text: str) -> list[int]:
        if (backend := self._backend()) is not None:
            return list((self._unescaping if FILLER in text else backend).encode(text, add_special_tokens=False).ids)
        parts = (self.tokenizer.encode(part, add_special_tokens=False, verbose=False) for part in text.split(FILLER))
        return [token for part in parts for token in part]

    def _backend(self) -> Any:
        """The tokenizers library's object, if there is one, rid of the truncation and padding of its last call."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        # Two threads tokenize, and one may not change the object while the other uses it.
        if backend is not None and (backend.truncation or backend.padding):
            backend.no_truncation()
            backend.no_padding()
        return backend

    @functools.cached_property
    def _unescaping(self) -> Any:
        """A copy that drops the filler after it has looked for control tokens, and so reads escaped ones as text."""
        rules = json.loads(self._backend().to_str())
        dropping = {"type": "Replace", "pattern": {"String": FILLER}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [dropping, *filter(None, [rules["normalizer"]])]}
        for token in rules["added_tokens"]:
            token["normalized"] &= token["content"] not in (*self.markers.tokens, *THINK_TAGS)
        return type(self._backend()).from_str(json.dumps(rules))


def _batches(texts: list[tuple[str, str]]) -> Iterator[list[tuple[str, str, int]]]:
    """Pieces, each with what stands before it and the index of its text."""
    batch, size = [], 0
    for owner, (before, text) in enumerate(texts):
        for piece in in_pieces([text]) if len(text) > PIECE_CHARACTERS or not text else (text,):
            batch.append((before, piece, owner))
            before, size = piece[-1], size + len(piece)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch
