"""Answers on stdout as they are written, and a conversation on the terminal. Everything else goes to stderr."""

import json
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tinsmith.data.records.types import Message
from tinsmith.errors import Setting, UsageError
from tinsmith.generation.generator import Answer, Generator, Request
from tinsmith.generation.prompts import Prompter
from tinsmith.messages import note

_CUT_SHORT = {"max_new_tokens": Setting("max_new_tokens"), "context_length": "the model's last position"}
# Of a generation config: these change what transformers' greedy search writes, unless they have this value or None.
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
}
_named_as_eager: weakref.WeakSet[Generator] = weakref.WeakSet()


def note_unapplied(config: Any) -> None:
    """Names the settings of a model's generation config that `Generator` ignores."""
    if names := [name for name, idle in _NOT_APPLIED.items() if getattr(config, name, None) not in (None, idle)]:
        note(f"not applied from the model's generation config: {', '.join(names)}")


def print_answers(
    generator: Generator, requests: Sequence[Request], batch_size: int, prompts: Sequence[str] | None = None
) -> list[Answer]:
    """In order: the first unfinished answer streams while the others wait. Given `prompts`, as JSON Lines."""
    started = time.perf_counter()
    answers = [Answer() for _ in requests]
    current = shown = 0
    for index, answer in generator.stream(requests, batch_size):
        answers[index] = answer
        while current < len(answers):
            front = answers[current]
            if prompts is None:
                _write(front.text[shown:])
                shown = len(front.text)
            if front.ending is None:
                break
            if prompts is None:
                _write("\n" if current == len(answers) - 1 else "\n\n")
            else:
                _write(json.dumps({"prompt": prompts[current], **asdict(front)}) + "\n")
            current, shown = current + 1, 0
    count = sum(len(answer.tokens) for answer in answers)
    remarks = [f"{count:,} tokens, {count / (time.perf_counter() - started):,.1f} a second"]
    for ending, limit in _CUT_SHORT.items():
        if cut := sum(answer.ending == ending for answer in answers):
            remarks.append(f"{f'{cut} answers' if cut > 1 else 'an answer'} reached {limit}")
    note(f"[{'; '.join(remarks)}]")
    if (reason := generator.why_eager) and generator not in _named_as_eager:
        _named_as_eager.add(generator)
        note(f"decoding is not replayed, and so is slower: {reason}")
    return answers


def chat(generator: Generator, prompter: Prompter, first_questions: Sequence[str]) -> None:
    """Holds a conversation on the terminal, until the user ends it."""
    note("Ctrl-C drops an answer, /reset forgets the conversation, and /exit or Ctrl-D ends it.")
    waiting = list(first_questions)
    history: list[Message] = []
    while (question := waiting.pop(0) if waiting else _ask()) != "/exit":
        if question == "/reset":
            history.clear()
        elif question:
            try:
                history = _exchange(generator, prompter, question, history)
            except UsageError as error:  # a mistake in one question should not cost the conversation
                note(f"tinsmith: {error}")
            except KeyboardInterrupt:
                _write("\n")


def _exchange(generator: Generator, prompter: Prompter, question: str, history: list[Message]) -> list[Message]:
    kept = history
    while kept and not prompter.fits(question, kept):
        kept = kept[2:]
    request = prompter.request(question, kept)
    if len(kept) < len(history):
        note("[the earliest turns no longer fit the model, and are forgotten]")
    (answer,) = print_answers(generator, [request], 1)
    return [*kept, {"role": "user", "content": question}, {"role": "assistant", "content": answer.text.strip()}]


def _ask() -> str:
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            import readline  # noqa: F401 (gives `input` its history and line editing)

            line = input("> ")
        else:
            print("> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.readline() or "/exit"
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise UsageError(f"the input is not {error.encoding} text", "convert it") from None
    return line.encode(errors="replace").decode().strip()


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="replace").decode(encoding), end="", flush=True)
