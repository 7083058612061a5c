"""Hands a text model what the whole model would for the pictures of a batch, from features that were made before."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tinsmith.models.sight import FIRST_PICTURE

_TYPE_KEYWORDS = ("mm_token_type_ids", "token_type_ids")  # from which a model makes a picture's tokens see each other


class Features(NamedTuple):
    """Of one picture's stretch of tokens."""

    tokens: Tensor  # [length]
    is_slot: Tensor  # [length]; the others part its rows or tiles
    values: Tensor  # [depth, slots, hidden]: the embeddings, and then what is added after each of the first layers
    positions: Tensor  # [axes, length], from 0. Without M-RoPE there are no axes.


class Seen(NamedTuple):
    """The pictures of a batch."""

    is_slot: Tensor  # [rows, length]
    embeddings: Tensor  # [rows, length, hidden], so that its shape is one of the batch's few
    deeper: Tensor  # [depth - 1, slots, hidden]
    positions: Tensor | None  # [1 + axes, rows, length]: the text's own come first, and tell packed samples apart

    def to(self, device: torch.device) -> "Seen":
        moved: list[Any] = [each if each is None else each.to(device) for each in self]
        return Seen(*moved)


def lay_out(inputs: Tensor, positions: Tensor | None, read: Callable[[int], Features]) -> tuple[Tensor, Seen | None]:
    """On the CPU, for [rows, length] inputs with pictures' numbers. Returns the model's own tokens too.

    `positions` restart at each sample. `read` gives a picture's features by its number.
    """
    waiting = (inputs >= FIRST_PICTURE).nonzero()
    if not len(waiting):
        return inputs, None
    text = torch.arange(inputs.shape[1]).expand_as(inputs) if positions is None else positions
    tokens, samples, is_slot = inputs.clone(), (text == 0).cumsum(1), torch.zeros_like(inputs, dtype=torch.bool)
    found: list[Tensor] = []
    axes = None
    while len(waiting):
        row, start = waiting[0].tolist()
        features = read(int(inputs[row, start]) - FIRST_PICTURE)
        length = len(features.tokens)
        own, rest, waiting = slice(start, start + length), slice(start + length, None), waiting[length:]
        tokens[row, own], is_slot[row, own] = features.tokens, features.is_slot
        found.append(features.values)
        if len(features.positions):
            axes = text.repeat(len(features.positions), 1, 1) if axes is None else axes
            axes[:, row, own] = axes[0, row, start] + features.positions
            axes[:, row, rest] += (features.positions.max() + 1 - length) * (samples[row, rest] == samples[row, start])
    values = torch.cat(found, 1)
    embeddings = values.new_zeros(*inputs.shape, values.shape[2]).index_put_((is_slot,), values[0])
    return tokens, Seen(is_slot, embeddings, values[1:], None if axes is None else torch.cat((text[None], axes)))


@contextmanager
def showing(model: Any, seen: Seen | None) -> Iterator[dict[str, Tensor]]:
    """Within it the text model sees the pictures, if the model is also given the keywords that this yields."""
    if seen is None:
        yield {}
        return

    def show(decoder: Any, arguments: tuple[Any, ...], given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        text = given.get("inputs_embeds")
        text = decoder.get_input_embeddings()(given["input_ids"]) if text is None else text
        given |= {
            "input_ids": None,
            "inputs_embeds": seen.embeddings.to(text.dtype).where(seen.is_slot[..., None], text),
        }
        if len(seen.deeper):
            given |= {"visual_pos_masks": seen.is_slot, "deepstack_visual_embeds": list(seen.deeper)}
        return arguments, given

    taken = inspect.signature(model.base_model.forward).parameters
    keywords = {name: seen.is_slot.long() for name in _TYPE_KEYWORDS if name in taken}
    decoder: nn.Module = model.get_decoder()
    with decoder.register_forward_pre_hook(show, with_kwargs=True):
        yield keywords | ({} if seen.positions is None else {"position_ids": seen.positions})
