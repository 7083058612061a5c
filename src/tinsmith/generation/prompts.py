"""Text and conversations as requests, encoded as training encodes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.errors import RecordError
from tinsmith.data.records.types import Message, Tool, picture_mark
from tinsmith.data.tokens.encoder import Encoder, Tokens
from tinsmith.data.tokens.pictures import PictureTokens
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.generation.generator import Request, check_length
from tinsmith.models.opening import ModelFiles
from tinsmith.models.sight import FIRST_PICTURE

# A model that was never taught the plain template would go on to write the user's part.
_PLAIN_TEMPLATE_STOP = "\nUser:"


@dataclass(frozen=True)
class Chat:
    """What the chat template is given beside the turns."""

    system: str | None = None
    tools: list[Tool] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    pictures: PictureTokens | None = None
    shown: Sequence[str] = ()  # the digests of those that open the first question


class Prompter:
    """With a `chat`, a text is a user's turn; without, it is continued as it stands."""

    def __init__(self, files: ModelFiles, max_new_tokens: int, stops: Sequence[str], chat: Chat | None) -> None:
        self._files = files
        self._max_new_tokens = max_new_tokens
        given = (files.tokenizer, files.stop_ids)
        self._encoder = ChatEncoder(*given, chat.variables, chat.pictures) if chat else Encoder(*given)
        self._marks = "".join(map(picture_mark, chat.shown if chat else ()))
        self._tools, system = (chat.tools, chat.system) if chat else (None, None)
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.added_template = isinstance(self._encoder, ChatEncoder) and self._encoder.added_template
        # A shell leaves the backslash in "\n".
        meant = [stop.replace("\\n", "\n").replace("\\t", "\t") for stop in stops]
        self._stops = list(dict.fromkeys([*stops, *meant, *[_PLAIN_TEMPLATE_STOP] * self.added_template]))
        # Special tokens are left out of the text, where a stop string would never find them.
        added = files.tokenizer.added_tokens_decoder.items()
        named = [index for index, token in added if token.special and token.content in stops]
        if isinstance(self._encoder, ChatEncoder):
            self._markers = self._encoder.inner_markers()
        else:  # a text is continued with all its markers
            hidden = {getattr(files.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
            self._markers = {index: token.content for index, token in added if token.special and index not in hidden}
        self._stop_ids = [*self._encoder.stop_ids, *named]

    def request(self, text: str, history: Sequence[Message] = ()) -> Request:
        """Raises `UsageError` if the model cannot take it."""
        tokens = self._encode(text, history).tolist()
        if not tokens and self._files.tokenizer.bos_token_id is not None:
            tokens = [self._files.tokenizer.bos_token_id]
        self._files.check_token(max((each for each in tokens if each < FIRST_PICTURE), default=0))
        runs_on = not isinstance(self._encoder, ChatEncoder)
        request = Request(tokens, self._max_new_tokens, self._stop_ids, self._stops, runs_on, self._markers)
        check_length(request, self._files.context_length)
        return request

    def fits(self, text: str, history: Sequence[Message]) -> bool:
        """Whether the longest answer still fits, or one of half of all positions if that is less."""
        context = self._files.context_length
        return context is None or len(self._encode(text, history)) + min(self._max_new_tokens, context // 2) <= context

    def _encode(self, text: str, history: Sequence[Message]) -> Tokens:
        if not isinstance(self._encoder, ChatEncoder):
            return self._encoder.plain_prompt(text)
        first, *rest = [*history, {"role": "user", "content": text}]
        first = first | {"content": self._marks + first["content"]}
        try:
            return self._encoder.prompt([*self._opening, first, *rest], self._tools)
        except RecordError as error:
            if self._marks:
                raise
            given = [Setting(name) for name, value in (("system", self._opening), ("tools", self._tools)) if value]
            if not given:
                raise UsageError(error.cause, Phrase("try {raw}")) from None
            remedy = Phrase("leave out {} or {}", *given) if len(given) > 1 else Phrase("leave out {}", *given)
            raise UsageError(error.cause, remedy) from None
