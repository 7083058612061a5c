"""A KV cache that is written in place and grows in a few steps. transformers' own is copied whole for each token."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tinsmith.data.rows.lengths import padded_size

_SIZE_STEP = 256


def capacity_for(length: int) -> int:
    """One of few sizes (256, 512 ... 2,048, 2,560 ...), with at least an eighth to spare."""
    return -(-padded_size(length + length // 8) // _SIZE_STEP) * _SIZE_STEP


def make_cache(config: PreTrainedConfig, *, few_shapes: bool) -> DynamicCache:
    """Layers that hold something else than keys and values stay transformers' own."""
    cache = DynamicCache(config=config)
    layers: list[Any] = cache.layers
    for index, layer in enumerate(layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            layers[index] = _GrowingLayer(getattr(layer, "sliding_window", None), few_shapes)
    return cache


def is_all_growing(cache: DynamicCache) -> bool:
    return all(isinstance(layer, _GrowingLayer) for layer in cache.layers)


class _GrowingLayer(DynamicLayer):
    """With `few_shapes`, attention gets the whole buffer, and the caller's mask must hide the empty places."""

    keys: Tensor
    values: Tensor

    def __init__(self, window: int | None, few_shapes: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding = window is not None
        self.sliding_window = window
        self._few_shapes = few_shapes
        self._length = 0  # of all that the layer has seen
        self._offset = 0  # which of those is first in the buffer
        self._capacity = 0

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next `update` returns, and which is the first."""
        if self._few_shapes:
            return self._buffer_for(query_length)
        first = self._first_needed()
        return self._length + query_length - first, first

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        added = key_states.shape[2]
        count, first = self.get_mask_sizes(added)
        capacity, offset = self._buffer_for(added)
        if (capacity, offset) != (self._capacity, self._offset):
            self.keys = self._moved(self.keys, key_states, capacity, offset)
            self.values = self._moved(self.values, value_states, capacity, offset)
            self._capacity, self._offset, self.is_initialized = capacity, offset, True
        self.keys.narrow(2, self._length - offset, added).copy_(key_states)
        self.values.narrow(2, self._length - offset, added).copy_(value_states)
        self._length += added
        return self.keys.narrow(2, first - offset, count), self.values.narrow(2, first - offset, count)

    def _first_needed(self) -> int:
        return 0 if self.sliding_window is None else max(self._length - self.sliding_window + 1, 0)

    def _buffer_for(self, added: int) -> tuple[int, int]:
        """Its capacity and offset. A full one drops what has left the window, if there is a window."""
        end, first = self._length + added, self._first_needed()
        # A long prompt needs a larger buffer than the window ever will again.
        oversized = self.is_sliding and self._capacity > capacity_for((self.sliding_window or 0) + added)
        if end <= self._offset + self._capacity and not oversized:
            return self._capacity, self._offset
        return capacity_for(end - first), first

    def _moved(self, held: Tensor, like: Tensor, capacity: int, offset: int) -> Tensor:
        # Zeros, because a masked NaN would still reach the sum.
        buffer = like.new_zeros((*like.shape[:2], capacity, like.shape[3]))
        if kept := self._length - offset:
            buffer.narrow(2, 0, kept).copy_(held.narrow(2, offset - self._offset, kept))
        return buffer
