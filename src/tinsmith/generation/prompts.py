"""Text and conversations as requests, encoded as training encodes them."""

from collections.abc import Sequence

from tinsmith.data.conversations import Message, RecordError
from tinsmith.data.encoder import ChatEncoder, Encoder
from tinsmith.data.examples import Tokens
from tinsmith.errors import UsageError
from tinsmith.generation.generator import Request, check_length
from tinsmith.integrations.causal_lm import ModelFiles

# A model that was never taught the plain template would go on to write the user's part.
_PLAIN_TEMPLATE_STOP = "\nUser:"


class Prompter:
    """With `templated`, a text is a user's turn; without, it is continued as it stands."""

    def __init__(
        self, files: ModelFiles, max_new_tokens: int, stops: Sequence[str], *, templated: bool, system: str | None
    ) -> None:
        self._files = files
        self._max_new_tokens = max_new_tokens
        self._encoder = (ChatEncoder if templated else Encoder)(files.tokenizer, files.stop_ids)
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.added_template = isinstance(self._encoder, ChatEncoder) and self._encoder.added_template
        # A shell leaves the backslash in "\n".
        meant = [stop.replace("\\n", "\n").replace("\\t", "\t") for stop in stops]
        self._stops = list(dict.fromkeys([*stops, *meant, *[_PLAIN_TEMPLATE_STOP] * self.added_template]))
        # Special tokens are left out of the text, where a stop string would never find them.
        added = files.tokenizer.added_tokens_decoder.items()
        named = [index for index, token in added if token.special and token.content in stops]
        self._stop_ids = [*self._encoder.stop_ids, *named]

    def request(self, text: str, history: Sequence[Message] = ()) -> Request:
        """Raises `UsageError` if the model cannot take it."""
        tokens = self._encode(text, history).tolist()
        if not tokens and self._files.tokenizer.bos_token_id is not None:
            tokens = [self._files.tokenizer.bos_token_id]
        self._files.check_token(max(tokens, default=0))
        runs_on = not isinstance(self._encoder, ChatEncoder)
        request = Request(tokens, self._max_new_tokens, self._stop_ids, self._stops, runs_on)
        check_length(request, self._files.context_length)
        return request

    def fits(self, text: str, history: Sequence[Message]) -> bool:
        """Whether this leaves room for the longest answer, or for half of all positions if that is less."""
        context = self._files.context_length
        return context is None or len(self._encode(text, history)) + min(self._max_new_tokens, context // 2) <= context

    def _encode(self, text: str, history: Sequence[Message]) -> Tokens:
        if not isinstance(self._encoder, ChatEncoder):
            return self._encoder.plain_prompt(text)
        try:
            return self._encoder.prompt([*self._opening, *history, {"role": "user", "content": text}])
        except RecordError as error:
            raise UsageError(f"{error}; {'leave out --system' if self._opening else 'try --raw'}") from None
