"""Text and conversations to tokens. Training and generation share this, so a prompt means the same to both."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tinsmith.data.conversations import Conversation, Message, RecordError
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.int32]

# A tokenizer holds hundreds of bytes per token while it works, so long text goes through it in pieces.
_PIECE_CHARACTERS = 1 << 20
# Stands in for an answer, to find where a template puts answers. No real text starts with a private-use character.
_PLACEHOLDER = "\ue000"
_SHOWN_EDGE = 40  # characters
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass(frozen=True)
class Example:
    tokens: Tokens
    trained: NDArray[np.bool_]  # for each token, whether predicting it counts towards the loss


class Encoder:
    """Encodes running text. `stop_ids` are the tokens at which the model's own generation config stops."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.eos_id: int | None = tokenizer.eos_token_id
        self.stop_ids = list(dict.fromkeys(each for each in (*stop_ids, self.eos_id) if each is not None))
        # Many tokenizers name a BOS that they never use, so ask for one rather than trust the name.
        adds_bos = tokenizer.encode("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.bos_id: int | None = tokenizer.bos_token_id if adds_bos else None

    def document(self, text: str) -> Tokens:
        """A whole text and its EOS. BOS is left to whoever cuts it into rows, since each row needs one."""
        cuts = [0]
        while (cut := text.find("\n", cuts[-1] + _PIECE_CHARACTERS)) >= 0:
            cuts.append(cut)
        pieces = [self._tokens(text[start:end]) for start, end in pairwise([*cuts, len(text)])]
        return np.concatenate([*pieces, np.array([] if self.eos_id is None else [self.eos_id], np.int32)])

    def plain_prompt(self, text: str) -> Tokens:
        """What a model with no chat template is given in order to continue `text`."""
        tokens = self._tokens(text)
        return (
            tokens if self.bos_id is None or tokens[:1].tolist() == [self.bos_id] else np.insert(tokens, 0, self.bos_id)
        )

    def _tokens(self, text: str) -> Tokens:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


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
        return self._tokens(self._render(messages, None, ask=True))

    def examples(self, conversation: Conversation) -> list[Example]:
        """One example, or several where the template rewrites earlier turns, as those that drop old reasoning do."""
        examples: list[Example] = []
        for position in conversation.answer_positions():
            example = self._turn(conversation.messages[:position], conversation.messages[position], conversation.tools)
            if examples and _shared_length(examples[-1].tokens, example.tokens) == len(examples[-1].tokens):
                earlier = examples.pop()
                example.trained[: len(earlier.trained)] |= earlier.trained
            examples.append(example)
        return examples

    def show(self, example: Example) -> str:
        """An example on one line, with [[ ]] around what is trained on, and the middle of long stretches left out."""
        cuts = np.flatnonzero(np.diff(example.trained)) + 1
        shown = []
        for tokens, trained in zip(np.split(example.tokens, cuts), np.split(example.trained, cuts), strict=True):
            text = str(self.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))
            if len(text) > 3 * _SHOWN_EDGE:
                text = f"{text[:_SHOWN_EDGE]} ... {text[-_SHOWN_EDGE:]}"
            text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
            shown.append(f"[[{text}]]" if trained[0] else text)
        return "".join(shown)

    def _turn(self, history: list[Message], answer: Message, tools: list[Any] | None) -> Example:
        if answer.get("tool_calls") and "tool_calls" not in self.tokenizer.get_chat_template(tools=tools):
            raise RecordError('the model\'s chat template would drop "tool_calls"; write the calls into "content"')
        prompt = self._render(history, tools, ask=True)
        whole = self._render([*history, answer], tools)
        if not whole.startswith(prompt):
            # The template words the past differently once the answer is there. Generation sees the prompt's wording.
            stand_in = self._render([*history, {"role": "assistant", "content": _PLACEHOLDER}], tools)
            whole = prompt + whole[_shared_length(_characters(whole), _characters(stand_in)) :]

        tokens = self._tokens(whole)
        start = _shared_length(self._tokens(prompt), tokens)
        ends = np.flatnonzero(tokens[start:] == self._end_of_turn)
        if ends.size:
            tokens = tokens[: start + ends[-1] + 1]  # what follows belongs to the template: the model has stopped
        elif tokens[-1] not in self.stop_ids:
            tokens = np.append(tokens, np.int32(self._end_of_turn))
        return Example(tokens, np.arange(len(tokens)) >= start)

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

    def _render(self, messages: list[Message], tools: list[Any] | None, *, ask: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=ask, tokenize=False)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RecordError(f"the model's chat template refuses this conversation: {error}") from None
        return cast(str, text)


def _characters(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
