"""Text and conversations to tokens. Training and generation share this, so a prompt means the same to both."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from datetime import date
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tinsmith.data.conversations import Conversation, Message, RecordError
from tinsmith.data.examples import Example, Tokens, mark_answer, shared_length
from tinsmith.data.scanning import pieces_of
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A tokenizer holds hundreds of bytes per token while it works, so long text goes through it in batches of pieces.
BATCH_CHARACTERS = 1 << 20
# Some templates write today's date, yet a run that is resumed tomorrow must find the same tokens.
_TRAINING_DAY = date(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Stands in for an answer, to find where a template puts answers. No real text starts with a private-use character.
_PLACEHOLDER = "\ue000"
_SHOWN_EDGE = 40  # characters
PLAIN_TEMPLATE_NOTE = "the model has no chat template, so it gets a plain one (User: ... Assistant: ...)"
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Encoder:
    """Encodes running text. `stop_ids` are the tokens at which the model's own generation config stops."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.eos_id: int | None = tokenizer.eos_token_id
        self.stop_ids = list(dict.fromkeys(each for each in (*stop_ids, self.eos_id) if each is not None))
        # Many tokenizers name a BOS that they never use, so ask for one rather than trust the name.
        adds_bos = tokenizer.encode("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.bos_id: int | None = tokenizer.bos_token_id if adds_bos else None

    def digest(self) -> str:
        """Of everything that decides which tokens a record becomes."""
        tokenizer = self.tokenizer
        backend = self._backend()
        rules = (
            backend.to_str() if backend is not None else (sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs)
        )
        special = (tokenizer.special_tokens_map, tokenizer.split_special_tokens, self.bos_id, self.stop_ids)
        parts = (type(self).__name__, type(tokenizer).__name__, rules, special, tokenizer.chat_template)
        return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()

    def continuations(self, texts: list[tuple[str, str]]) -> list[Tokens]:
        """Each text's tokens, given the character before it: some tokenizers open every text with a space."""
        flat = [(before, piece, owner) for owner, text in enumerate(texts) for before, piece in _in_pieces(*text)]
        found: list[list[Tokens]] = [[np.empty(0, np.int32)] for _ in texts]
        for start, end in _batches([len(piece) for _, piece, _ in flat]):
            joined = [before + piece for before, piece, _ in flat[start:end]]
            for (before, piece, owner), tokens in zip(flat[start:end], self._encode_all(joined), strict=True):
                known = self._encode(before) if before else []
                own = tokens[len(known) :] if tokens[: len(known)] == known else self._encode(piece)
                found[owner].append(np.array(own, np.int32))
        return [np.concatenate(pieces) for pieces in found]

    def plain_prompt(self, text: str) -> Tokens:
        """What a model with no chat template is given in order to continue `text`."""
        tokens = self._tokens(text)
        return (
            tokens if self.bos_id is None or tokens[:1].tolist() == [self.bos_id] else np.insert(tokens, 0, self.bos_id)
        )

    def plain_example(self, prompt: str, completion: str) -> Example:
        """The completion follows the very tokens that generation is given, even where the two would merge."""
        given, tokens = self.plain_prompt(prompt), self.plain_prompt(prompt + completion)
        if shared_length(given, tokens) < len(given):
            tokens = np.concatenate([given, self._tokens(completion)])
        ending = next(iter(self.stop_ids), None) if self.eos_id is None else self.eos_id
        return mark_answer(given, tokens, ending, self.stop_ids, is_turn=False)

    def show(self, example: Example, *, whole: bool = False) -> str:
        """On one line, with [[ ]] around what is trained on. Unless `whole`, long stretches lose their middle."""
        cuts = np.flatnonzero(np.diff(example.trained)) + 1
        shown = []
        for tokens, trained in zip(np.split(example.tokens, cuts), np.split(example.trained, cuts), strict=True):
            text = str(self.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))
            if len(text) > 3 * _SHOWN_EDGE and not whole:
                text = f"{text[:_SHOWN_EDGE]} ... {text[-_SHOWN_EDGE:]}"
            text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
            shown.append(f"[[{text}]]" if trained[0] else text)
        return "".join(shown)

    def _tokens(self, text: str) -> Tokens:
        if len(text) > BATCH_CHARACTERS:
            return self.continuations([("", text)])[0]
        return np.array(self._encode(text), np.int32)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        backend = self._backend()
        if backend is None:
            return [self._encode(text) for text in texts]
        # On every core, and without the offsets that transformers would have it work out.
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _backend(self) -> Any:
        """The tokenizers library's object, if there is one, rid of the truncation and padding of its last call."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None:
            backend.no_truncation()
            backend.no_padding()
        return backend

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


class ChatEncoder(Encoder):
    """Also encodes conversations. A tokenizer with no chat template is given a plain one, which is saved with it.

    Answers are found by rendering each turn as generation would see it, so a template need not mark them.
    As in transformers, the template alone decides about BOS, which is therefore never doubled.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int] = ()) -> None:
        super().__init__(tokenizer, stop_ids)
        self.added_template = not tokenizer.chat_template
        if self.added_template:
            tokenizer.chat_template = ("" if self.bos_id is None else "{{ bos_token }}") + _PLAIN_TEMPLATE
        self._end_of_turn = self._find_end_of_turn()
        self.stop_ids = list(dict.fromkeys([self._end_of_turn, *self.stop_ids]))

    def prompt(self, messages: list[Message]) -> Tokens:
        """What the model is given in order to write the next answer."""
        return self._tokens(self._render(messages, None, ask=True, today=True))

    def examples(self, conversation: Conversation, max_length: int | None = None) -> list[Example]:
        """One example, or several where the template rewrites earlier turns, as those that drop old reasoning do."""
        examples: list[Example] = []
        positions = conversation.answer_positions()
        for position in positions:
            # Past the limit only the whole length is of interest, and every turn costs as much as all before it.
            if max_length and examples and len(examples[-1]) > max_length and position != positions[-1]:
                continue
            example = self._turn(conversation.messages[:position], conversation.messages[position], conversation.tools)
            if examples and example.absorb(examples[-1]):
                examples.pop()
            examples.append(example)
        return examples

    def _turn(self, history: list[Message], answer: Message, tools: list[Any] | None) -> Example:
        if answer.get("tool_calls") and "tool_calls" not in self.tokenizer.get_chat_template(tools=tools):
            raise RecordError('the model\'s chat template would drop "tool_calls"; write the calls into "content"')
        prompt = self._render(history, tools, ask=True)
        whole = self._render([*history, answer], tools)
        if not whole.startswith(prompt):
            # The template words the past differently once the answer is there. Generation sees the prompt's wording.
            stand_in = self._render([*history, {"role": "assistant", "content": _PLACEHOLDER}], tools)
            whole = prompt + whole[shared_length(_characters(whole), _characters(stand_in)) :]
        return mark_answer(self._tokens(prompt), self._tokens(whole), self._end_of_turn, self.stop_ids, is_turn=True)

    def _find_end_of_turn(self) -> int:
        """The token with which the template closes an answer, or EOS if it has none."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            _, found, tail = self._render(exchange, None).rpartition(_PLACEHOLDER)
        except RecordError as error:
            raise UsageError(f"{error}. It cannot render one question and answer: choose another --model") from None
        if not found:
            raise UsageError("the model's chat template leaves out the text of answers; choose another --model")
        closing = self._tokens(tail).tolist()
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        candidates = [each for each in closing if each in self.stop_ids] or [
            each for each in closing if each in special
        ]
        if not candidates and not self.stop_ids:
            raise UsageError("the tokenizer has no token that could end an answer; set its eos_token, or train on text")
        return int((candidates or self.stop_ids)[0])

    def _render(
        self, messages: list[Message], tools: list[Any] | None, *, ask: bool = False, today: bool = False
    ) -> str:
        try:
            template = self.tokenizer.get_chat_template(tools=tools)
            if not today:
                template = _DATE_CALL.sub(lambda call: repr(_TRAINING_DAY.strftime(call[2])), template)
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=ask, tokenize=False
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RecordError(f"the model's chat template refuses this conversation: {error}") from None
        return cast(str, text)


def _in_pieces(before: str, text: str) -> Iterator[tuple[str, str]]:
    for piece in pieces_of(text):
        yield before, piece
        before = piece[-1]


def _batches(sizes: list[int]) -> Iterator[tuple[int, int]]:
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= BATCH_CHARACTERS or end == len(sizes):
            yield start, end
            start, total = end, 0


def _characters(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)
