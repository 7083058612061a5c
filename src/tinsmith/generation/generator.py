"""Answers to prompts, token by token and a batch at a time. A row's answer does not depend on the others."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from tinsmith.errors import Phrase, UsageError
from tinsmith.generation.decoder import Architecture, Decoder
from tinsmith.generation.options import Sampling
from tinsmith.generation.text import TextStream
from tinsmith.native import library

Ending = Literal["stop_token", "stop_string", "max_new_tokens", "context_length"]
_GREEDY = Sampling()

NO_TOKEN = -1  # for a row whose logits are all NaN or minus infinity


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_new_tokens: int
    stop_ids: Any = ()  # a number, or a list, an array or a tensor of any integer dtype
    stops: Sequence[str] = ()
    runs_on: bool = False  # the answer continues the prompt's text, rather than start a text of its own
    markers: Mapping[int, str] | None = None  # special tokens that stand in the text, as those of calls do


@dataclass
class Answer:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    ending: Ending | None = None


class Generator:
    """Generates text with a causal language model of transformers."""

    def __init__(
        self, model: Any, tokenizer: Any, sampling: Sampling = _GREEDY, *, few_shapes: bool | None = None
    ) -> None:
        self._architecture = Architecture(model.eval(), few_shapes)
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._penalty = sampling.repetition_penalty or model.generation_config.repetition_penalty or 1.0

    def answers(self, requests: Sequence[Request], batch_size: int = 1) -> list[Answer]:
        latest = dict(self.stream(requests, batch_size))
        return [latest[index] for index in range(len(requests))]

    @torch.no_grad()
    def stream(self, requests: Sequence[Request], batch_size: int = 1) -> Iterator[tuple[int, Answer]]:
        """After each token, the request's index and its answer so far. The text only ever grows."""
        context = self._architecture.context_length
        for request in requests:
            check_length(request, context)
        counters = first_counters(request.tokens for request in requests)
        rows: list[_Row] = []
        for index, request in enumerate(requests):
            row = _Row(index, request, counters[index], self._tokenizer, context)
            joined = [*rows, row]
            longest = max(len(each.prompt) for each in joined) + max(each.budget for each in joined)
            if rows and (len(joined) > batch_size or not self._architecture.can_batch(longest)):
                yield from self._run(rows)
                joined = [row]
            rows = joined
        if rows:
            yield from self._run(rows)

    def _run(self, rows: list["_Row"]) -> Iterator[tuple[int, Answer]]:
        """A row that has ended stays in the batch, which so keeps its shape."""
        prompts = [row.prompt for row in rows]
        decoder = Decoder(self._architecture, prompts)
        logits = decoder.start()
        penalty = RepetitionPenalty(self._penalty, prompts, logits) if self._penalty != 1 else None
        while True:
            counters = [row.counter + len(row.answer.tokens) for row in rows]
            chosen = choose(penalty(logits) if penalty else logits, counters, self._sampling)
            for row, token in zip(rows, chosen, strict=True):
                if row.answer.ending is None:
                    row.add(token)
                    yield row.index, row.answer
            if all(row.answer.ending for row in rows):
                return
            tokens = [row.answer.tokens[-1] for row in rows]
            if penalty:
                penalty.add(tokens)
            logits = decoder.advance(tokens)


def check_length(request: Request, context_length: int | None) -> None:
    length = len(request.tokens)
    if length == 0:
        raise UsageError("a prompt is empty, and the model has no token to start a text with", "give it some text")
    if context_length is not None and 0 < context_length <= length:
        cause = f"a prompt has {length:,} tokens, which leaves no room for an answer"
        raise UsageError(f"{cause} in the model's {context_length:,} positions", "shorten it")


def overflow_error(symptom: str) -> UsageError:
    """For a model whose output is not finite."""
    cause = f"{symptom}, so its weights are damaged or its numbers overflow"
    return UsageError(cause, Phrase("try {dtype:fp32}, or another {model}"))


class _Row:
    def __init__(self, index: int, request: Request, counter: int, tokenizer: Any, context: int | None) -> None:
        self.index = index
        self.counter = counter
        self.answer = Answer()
        self.prompt = _integers(request.tokens)
        free = context - len(self.prompt) if context and context > 0 else request.max_new_tokens
        self.budget = min(request.max_new_tokens, free)
        self._when_spent: Ending = "context_length" if free < request.max_new_tokens else "max_new_tokens"
        # Tokens are on the host by now, so no device has to compare one integer dtype with another.
        self._stop_ids = frozenset(_integers(request.stop_ids))
        self._text = TextStream(tokenizer, request.stops, self.prompt if request.runs_on else (), request.markers)

    def add(self, token: int) -> None:
        if token == NO_TOKEN:
            raise overflow_error("the model's logits are all NaN")
        answer = self.answer
        answer.tokens.append(token)
        is_stop = token in self._stop_ids
        if not is_stop:
            answer.text += self._text.add(token)
        if is_stop or self._text.stopped or len(answer.tokens) >= self.budget:
            answer.text += self._text.finish()
            answer.ending = "stop_string" if self._text.stopped else "stop_token" if is_stop else self._when_spent


def _integers(values: Any) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [listed] if isinstance(listed, int) else [int(each) for each in listed]


def choose(logits: Tensor, counters: Sequence[int], sampling: Sampling) -> list[int]:
    """A token for each row. Sampling is done in C++, on the host; the likeliest is found where the logits are."""
    if sampling.temperature == 0:
        best, tokens = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf).max(dim=1)
        return tokens.masked_fill(best == -torch.inf, NO_TOKEN).tolist()
    options = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed)
    return list(library.ops().sample(logits.cpu().contiguous(), counters, *options))


def first_counters(prompts: Iterable[Sequence[int]]) -> list[int]:
    """Where each prompt's random numbers start: by its tokens, not its place, yet elsewhere for each repeat of it."""
    repeats: Counter[str] = Counter()
    counters = []
    for text in (str(list(prompt)) for prompt in prompts):
        repeats[text] += 1
        counters.append(int.from_bytes(hashlib.blake2b(f"{text}{repeats[text]}".encode(), digest_size=7).digest()))
    return counters


class RepetitionPenalty:
    """Shrinks the logits of the tokens that a row already holds, by transformers' rule. Padding is not among them."""

    def __init__(self, penalty: float, prompts: Sequence[Sequence[int]], logits: Tensor) -> None:
        self._penalty = penalty
        seen = torch.zeros(logits.shape, dtype=torch.bool, device="cpu")
        for row, prompt in zip(seen, prompts, strict=True):
            row[list(prompt)] = True
        self._seen = seen.to(logits.device)

    def add(self, tokens: Sequence[int]) -> None:
        self._seen.scatter_(1, torch.tensor(tokens, device=self._seen.device).unsqueeze(1), True)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return torch.where(logits < 0, logits * self._penalty, logits / self._penalty).where(self._seen, logits)
