"""Answers to prompts, token by token and a batch at a time. A row's answer does not depend on the others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from tinsmith.errors import Phrase, UsageError
from tinsmith.generation import probes
from tinsmith.generation.architecture import Architecture
from tinsmith.generation.choosing import NO_TOKEN, Chooser, first_counters
from tinsmith.generation.context import Context
from tinsmith.generation.decoder import Decoder
from tinsmith.generation.options import Sampling
from tinsmith.generation.step import Step
from tinsmith.generation.text import TextStream
from tinsmith.models.sight.inputs import Features
from tinsmith.nn.weight_stream import stream_of
from tinsmith.replay.steps import Steps

Ending = Literal["stop_token", "stop_string", "max_new_tokens", "context_length"]
_GREEDY = Sampling()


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
    """Generates text with a causal language model of transformers, which decodes fastest once it is patched.

    Args:
        replay: Replay the decoding step from C++, and with `graphs` as a CUDA graph. Neither changes an answer.
        keeps_cache: A single prompt reads only what it does not share with the last prompt and its answer.
        few_shapes: Pad prompts to a few lengths. It is the default on MPS.
        pictures: The features of those that the prompts hold, by their numbers.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sampling: Sampling = _GREEDY,
        *,
        replay: bool = True,
        graphs: bool = True,
        keeps_cache: bool = False,
        few_shapes: bool | None = None,
        pictures: Sequence[Features] = (),
    ) -> None:
        self._architecture = Architecture(model.eval(), few_shapes)
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._penalty = sampling.repetition_penalty or model.generation_config.repetition_penalty or 1.0
        self._obstacle = probes.obstacle_to_fixed_steps(self._architecture)
        if self._obstacle and self._architecture.can_pad and not probes.ignores_padding(self._architecture):
            self._architecture.can_pad = self._architecture.few_shapes = False
        self._pictures = pictures  # each is read whole, so their prompts are too
        self._keeps_cache = keeps_cache and not pictures and probes.continues(self._architecture)
        # A tape of a whole step could not stop for a layer to be read, and the disk sets the pace anyway.
        self._steps = Steps(graphs=graphs) if replay and stream_of(model) is None else None
        self._idle: Decoder | None = None

    @property
    def why_eager(self) -> str | None:
        """What has kept decoding from being replayed, though that was asked for."""
        return None if self._steps is None else self._obstacle or next(iter(self._steps.refusals), None)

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
        decoder, self._idle = self._idle or self._new_decoder(), None  # one that is interrupted is not used again
        decoder.start([row.prompt for row in rows], max(row.budget for row in rows))
        while going := [row for row in rows if row.answer.ending is None]:
            counters = [row.counter + len(row.answer.tokens) for row in rows]
            is_last = all(len(row.answer.tokens) + 1 == row.budget for row in going)
            for row, token in zip(rows, decoder.next_tokens(counters, is_last=is_last), strict=True):
                if row.answer.ending is None:
                    row.add(token)
                    yield row.index, row.answer
        self._idle = decoder

    def _new_decoder(self) -> Decoder:
        context, chooser = Context(self._architecture, self._pictures), Chooser(self._sampling, self._penalty)
        step = None if self._obstacle else Step(context, chooser, self._steps)
        return Decoder(context, chooser, step, keeps=self._keeps_cache)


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
