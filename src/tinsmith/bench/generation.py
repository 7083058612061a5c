"""Greedy answers beside those of transformers' `generate`, with random weights; and sampling one token."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.bench.measuring import dtype_name, median_milliseconds
from tinsmith.bench.models import Workload
from tinsmith.generation import generator
from tinsmith.generation.choosing import choose
from tinsmith.generation.options import Sampling
from tinsmith.generation.weights import prepare_for_decoding

_MODEL = Workload("SmolLM2-135M", 1, 8192)
_CASES = ((torch.float32, 1, 32), (torch.float32, 8, 64), (torch.float32, 1, 1024), (torch.bfloat16, 1, 32))
_NEW_TOKENS = 32
_VOCAB_SIZE = 152_000
_SAMPLINGS = {"all": Sampling(1.0), "top-k 50": Sampling(1.0, top_k=50), "top-p 0.9": Sampling(1.0, top_p=0.9)}


def run(request: Request) -> Iterator[Table]:
    # With the usual range of 0.02, a random model only repeats its last token.
    model = _MODEL.random_model(request.device, torch.float32, eos_token_id=None, initializer_range=0.05).eval()
    tokenizer = word_tokenizer(model)
    for dtype, rows, longest in _CASES:
        if dtype == torch.float32 or request.device.type != "cpu":  # as `generate --dtype auto` chooses
            case = f"{dtype_name(dtype)}, {rows} x {longest:,}"
            title = f"Writing {_NEW_TOKENS} tokens a row with {_MODEL.model}, {case} prompt tokens"
            yield Table(title, _compare(request, model.to(dtype), tokenizer, rows, longest), case)


def word_tokenizer(model: Any) -> Any:
    """With a word for each of the model's tokens."""
    vocab = models.WordLevel({f"w{index}": index for index in range(model.config.vocab_size)}, "w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocab))


def _compare(request: Request, model: Any, tokenizer: Any, rows: int, longest: int) -> list[Row]:
    prompts = [torch.randint(model.config.vocab_size, (longest - row * longest // (2 * rows),)) for row in range(rows)]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(model.device)
    requests = [generator.Request(prompt.tolist(), _NEW_TOKENS) for prompt in prompts]
    answers: list[Any] = []
    prepared = copy.deepcopy(model)
    prepare_for_decoding(prepared)
    writer = generator.Generator(prepared, tokenizer)

    def theirs() -> Any:
        options = {"do_sample": False, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
        return model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), **options)[:, longest:].tolist()

    @torch.inference_mode()
    def ours() -> Any:
        return [answer.tokens for answer in writer.answers(requests, rows)]

    def measure(write: Callable[[], Any]) -> Row:
        answers.append(write())
        same = answers[-1] == answers[0]
        check(same or model.dtype != torch.float32, "it wrote other tokens")
        speed = 1e3 * rows * _NEW_TOKENS / median_milliseconds(write, request.device)
        return Row(figures={"tokens/s": speed}, note="" if same else "other tokens, as 16 bits allow")

    return request.rows(measure, {"transformers": theirs, "tinsmith": ours})


def sample(request: Request) -> Iterator[Table]:
    logits = 3 * torch.randn(1, _VOCAB_SIZE)
    logits[0, -1] = 100

    def measure(sampling: Sampling) -> Row:
        check(
            list(choose(logits, [0], sampling)) == [_VOCAB_SIZE - 1],
            "it missed a token that is all but certain",
        )
        once = functools.partial(choose, logits[:, :-1], [0], sampling)
        return Row(milliseconds=median_milliseconds(once, logits.device))

    yield Table(f"Sampling from {_VOCAB_SIZE:,} logits, on the host", request.rows(measure, _SAMPLINGS))
