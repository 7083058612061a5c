"""A context's cache as a decoding step sees it: every shape is fixed, and whatever counts is a tensor.

Attention gets whole buffers and a mask of keys. The host steps in only when a buffer is full.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from tinsmith.generation.cache import GrowingLayer, growing_layers, recurrent_state
from tinsmith.generation.context import Context
from tinsmith.models.patching.masks import CacheSlots
from tinsmith.ops.cache_write import cache_write

_NEVER = torch.iinfo(torch.int64).max  # the place of padding, which no query reaches


class FixedCache:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.room = 0  # how many steps can be taken before `prepare`
        self._layers: list[GrowingLayer] = []
        self._windows: list[int | None] = []  # layers with the same window have buffers of one size and offset
        self._places: list[Tensor] = []  # for each window, as in `CacheSlots`
        # The width that has been read, the next slot for each window, and each row's position: one launch adds to all.
        self._counters = torch.empty(0)
        self._mask = torch.empty(0)  # all True; without one, a model may make its own or look for padding, on the host

    def prepare(self) -> None:
        """Makes room for a token, and sets the counters from the context. Tensors stay the same ones if they can."""
        context, device = self._context, self._context.architecture.device
        self._layers = [layer for layer in growing_layers(context.cache) if layer.length]
        for layer in self._layers:
            layer.make_room(1, layer.keys, layer.values)
        kinds = {layer.sliding_window: layer for layer in self._layers}
        slots = [layer.length - layer.offset for layer in kinds.values()]
        self.room = min((layer.capacity - (layer.length - layer.offset) for layer in self._layers), default=_NEVER)
        counters = [context.width, *slots, *(context.width - lag for lag in context.lags)]
        self._counters = _stored(torch.tensor(counters, device="cpu"), self._counters, device)
        padding, before = (
            torch.tensor(context.padding, device="cpu"),
            dict(zip(self._windows, self._places, strict=True)),
        )
        self._windows, self._places = list(kinds), []
        self._mask = _stored(torch.ones_like(padding[:, None], dtype=torch.bool), self._mask, device)
        for window, layer in kinds.items():
            places = torch.arange(layer.capacity, device="cpu")
            places = places.where(places + layer.offset >= padding.view(-1, 1, 1, 1), _NEVER)
            self._places.append(_stored(places, before.get(window), device))

    def let_go(self) -> None:
        """Of the context's layers, until `prepare`."""
        self.room, self._layers = 0, []

    @property
    def buffers(self) -> list[Tensor]:
        """What a step may write twice without harm."""
        return [self._mask, *self._places, *(each for layer in self._layers for each in (layer.keys, layer.values))]

    @property
    def state(self) -> list[Tensor]:
        return [self._counters, *recurrent_state(self._context.cache)]

    def forward(self, tokens: Tensor) -> Tensor:
        """The device's part of a step: [rows, vocab_size] logits for what follows these [rows, 1] tokens."""
        counters, cache = self._counters, copy.copy(self._context.cache)
        slots = {
            window: CacheSlots(places, counters[index : index + 1], window)
            for index, (window, places) in enumerate(zip(self._windows, self._places, strict=True), 1)
        }
        cache.layers = [
            _FixedLayer(each, slots.get(each.sliding_window), counters[0]) if isinstance(each, GrowingLayer) else each
            for each in cache.layers
        ]
        logits, _ = self._context.architecture.forward(tokens, cache, self._mask, counters[1 + len(slots) :, None])
        counters += 1
        return logits

    def count_step(self) -> None:
        """The host's part."""
        self.room -= 1
        self._context.width += 1
        for layer in self._layers:
            layer.length += 1


def _stored(values: Tensor, tensor: Tensor | None, device: torch.device) -> Tensor:
    return tensor.copy_(values) if tensor is not None and tensor.shape == values.shape else values.to(device)


class _FixedLayer(DynamicLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, layer: GrowingLayer, slots: CacheSlots | None, length: Tensor) -> None:
        self.keys, self.values, self.is_initialized = layer.keys, layer.values, layer.is_initialized
        self.is_sliding, self.sliding_window = layer.is_sliding, layer.sliding_window
        self._slots: Any = slots  # None if no layer with this window stores anything
        self._length = length

    def get_seq_length(self) -> Any:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        """The slots take the place of an offset, and so reach the function that makes Tinsmith's masks."""
        return (query_length, 0) if self._slots is None else (self._slots.places.shape[3], self._slots)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cache_write(self.keys, self.values, key_states, value_states, self._slots.query)
        return self.keys, self.values
