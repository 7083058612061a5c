"""Running a causal language model one token at a time: its prompts eagerly, and then in fixed steps if it can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tinsmith.data.rows.lengths import padded_size
from tinsmith.generation.cache import growing_layers, recurrent_state, save_point
from tinsmith.generation.choosing import Chooser
from tinsmith.generation.context import Context, Rows
from tinsmith.generation.step import Step

_MOST_RESERVED = 256  # tokens of an answer that the cache has room for from the start
# A chat's next prompt repeats this one, but for the last few tokens: templates word a past turn's opening differently.
_UNSETTLED = 16


class Decoder:
    """Serves one batch after another. With `keeps`, a single row reads only what it does not share with the last."""

    def __init__(self, context: Context, chooser: Chooser, step: Step | None, *, keeps: bool) -> None:
        self._context, self._chooser, self._step, self._keeps = context, chooser, step, keeps
        self._architecture = context.architecture
        self._rows: list[list[int]] = []  # the context holds all their tokens, or all but the last
        self._queued: Tensor | None = None  # the chooser's output for the next tokens
        self._saved: tuple[int, Callable[[], None]] | None = None  # a width, and the way back to it

    def start(self, prompts: Rows, longest_answer: int) -> None:
        context, keeps = self._context, self._keeps and len(prompts) == 1
        if keeps and self._return_to_common_start(prompts[0]):
            unread = [list(prompts[0][context.width - context.padding[0] :])]
        else:
            unread, self._saved = context.clear(prompts, reuses=self._step is not None), None
        if self._step is not None:
            context.expect(context.width + len(unread[0]) + min(longest_answer, _MOST_RESERVED))
            self._step.follow_context()
        if keeps and len(unread[0]) > _UNSETTLED and self._needs_save_point(len(prompts[0])):
            context.read([unread[0][:-_UNSETTLED]])
            unread, self._saved = [unread[0][-_UNSETTLED:]], (context.width, save_point(context.cache))
        logits = context.read(unread)
        self._rows = [list(prompt) for prompt in prompts]
        self._chooser.start(context.plain(self._rows), logits)
        self._queued = self._chooser.on_device(logits)

    def next_tokens(self, counters: Sequence[int], *, is_last: bool) -> list[int]:
        """One for each row. Unless these are the last, a GPU gets its next step before the host waits for them."""
        output, self._queued = self._advance() if self._queued is None else self._queued, None
        if not is_last and self._step is not None and self._runs_ahead(self._step):
            with _copying_to_host(output, self._architecture.device) as output:
                self._queued = self._step()
        tokens = self._chooser.on_host(output, counters)
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(max(token, 0))
        return tokens

    def _runs_ahead(self, step: Step) -> bool:
        is_at_switch = len(self._rows[0]) == self._architecture.rope_switch
        return has_queue(self._architecture.device) and not step.needs_host and not is_at_switch

    def _advance(self) -> Tensor:
        output = None
        if self._context.cache is not None and len(self._rows[0]) - 1 != self._architecture.rope_switch:
            if self._step is None:
                return self._chooser.on_device(self._context.read([row[-1:] for row in self._rows]))
            output = self._step()
        if output is None:
            rows, self._rows = self._rows, []
            self.start(rows, _MOST_RESERVED)
            output = self._queued
        assert output is not None
        return output

    def _return_to_common_start(self, prompt: Sequence[int]) -> bool:
        """Takes the context back to tokens that begin this prompt too, and leave at least one of it unread."""
        context, switch = self._context, self._architecture.rope_switch
        if len(self._rows) != 1:
            return False
        (padding,) = context.padding
        held = self._rows[0][: context.width - padding]
        if switch is not None and (len(held) > switch) != (len(prompt) > switch):
            return False
        pairs = enumerate(zip(held, prompt[:-1], strict=False))
        common = next((place for place, (old, new) in pairs if old != new), min(len(held), len(prompt) - 1))
        is_saved = self._saved is not None and self._saved[0] <= padding + common
        # Reading a few tokens again spares MPS a new shape.
        rounded = len(prompt) - padded_size(len(prompt) - common) if self._architecture.few_shapes else common
        if not any(count > 0 and context.rewind(padding + count) for count in (rounded, common)):
            if self._saved is None or not is_saved or self._saved[0] <= padding:
                return False
            context.width, restore = self._saved
            restore()
        if not is_saved:
            self._saved = None
        return True

    def _needs_save_point(self, length: int) -> bool:
        """Whether some layer forgets. The part before the point must not get other angles than the whole."""
        cache, switch = self._context.cache, self._architecture.rope_switch
        forgets = bool(recurrent_state(cache)) or any(layer.is_sliding for layer in growing_layers(cache))
        return forgets and not (switch is not None and length - _UNSETTLED <= switch < length)


def has_queue(device: torch.device) -> bool:
    """On a CPU, a step that is taken early saves nothing, and the last one is wasted."""
    return device.type != "cpu"


@contextmanager
def _copying_to_host(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """The copy is ready after the block, which does not wait for any work that is queued within it."""
    copy = tensor.to("cpu", non_blocking=True)
    event: Any = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    if device.type == "mps":
        (event := torch.mps.Event()).record()
    try:
        yield copy
    finally:
        if event is not None:
            event.synchronize()
