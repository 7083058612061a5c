"""A KV cache that is written in place and grows in a few steps. transformers' own is copied whole for each token."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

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
            layers[index] = GrowingLayer(getattr(layer, "sliding_window", None), few_shapes)
    return cache


def growing_layers(cache: Any) -> list["GrowingLayer"]:
    return [layer for layer in cache.layers if isinstance(layer, GrowingLayer)]


def recurrent_state(cache: Any) -> list[Tensor]:
    """What the recurrences and convolutions remember. transformers writes to all of it in place."""
    layers = (layer for layer in cache.layers if type(layer) is LinearAttentionLayer)
    return [each for layer in layers for each in tree_leaves(vars(layer)) if isinstance(each, Tensor)]


def foreign_layer(cache: Any) -> str | None:
    """The kind of a layer whose memory is in neither `growing_layers` nor `recurrent_state`."""
    kinds = (type(layer) for layer in cache.layers)
    others = (kind.__name__ for kind in kinds if kind not in (GrowingLayer, LinearAttentionLayer))
    return next((name for name in others if name != "DummyLayer"), None)


def save_point(cache: Any) -> Callable[[], None]:
    """A function that takes the cache back to where it is now. Only what it could not rewind is copied."""
    copies = [(each, each.clone()) for each in recurrent_state(cache)]
    restorers = [layer.save_point() for layer in growing_layers(cache) if layer.length]

    def restore() -> None:
        for tensor, copy in copies:
            tensor.copy_(copy)
        for each in restorers:
            each()

    return restore


class GrowingLayer(DynamicLayer):
    """With `few_shapes`, attention gets the whole buffer, and the caller's mask must hide the empty places."""

    keys: Tensor
    values: Tensor

    def __init__(self, window: int | None, few_shapes: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding = window is not None
        self.sliding_window = window
        self._few_shapes = few_shapes
        self.reset()

    def reset(self) -> None:
        """Its buffers are used again if the next rows need the same size, so a recorded step stays bound to them."""
        self.length = 0  # of all that the layer has seen
        self.offset = 0  # which of those is first in the buffer
        self.capacity = 0
        self.expected = 0  # a length to make room for at once
        self.is_initialized = False

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next `update` returns, and which is the first."""
        if self._few_shapes:
            return self._buffer_for(query_length)
        first = self._first_needed(self.length)
        return self.length + query_length - first, first

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        added = key_states.shape[2]
        count, first = self.get_mask_sizes(added)
        self.make_room(added, key_states, value_states)
        self.keys.narrow(2, self.length - self.offset, added).copy_(key_states)
        self.values.narrow(2, self.length - self.offset, added).copy_(value_states)
        self.length += added
        return self.keys.narrow(2, first - self.offset, count), self.values.narrow(2, first - self.offset, count)

    def make_room(self, added: int, like_keys: Tensor, like_values: Tensor) -> None:
        capacity, offset = self._buffer_for(added)
        if (capacity, offset) != (self.capacity, self.offset):
            self.keys = self._moved(self.keys, like_keys, capacity, offset)
            self.values = self._moved(self.values, like_values, capacity, offset)
            self.capacity, self.offset, self.is_initialized = capacity, offset, True

    def can_rewind(self, length: int) -> bool:
        """Whether it still holds all that the token after so many sees."""
        return self.offset <= self._first_needed(length)

    def save_point(self) -> Callable[[], None]:
        length, first = self.length, self._first_needed(self.length)
        buffers = (self.keys, self.values) if self.is_sliding else ()
        window = [each.narrow(2, first - self.offset, length - first).clone() for each in buffers]

        def restore() -> None:
            if not self.can_rewind(length):
                self.keys, self.values = window  # which are full, and so are only read
                self.offset, self.capacity = first, length - first
            self.length = length

        return restore

    def _first_needed(self, length: int) -> int:
        return 0 if self.sliding_window is None else max(length - self.sliding_window + 1, 0)

    def _buffer_for(self, added: int) -> tuple[int, int]:
        """Its capacity and offset. A full one drops what has left the window, if there is a window."""
        end, first = self.length + added, max(self._first_needed(self.length), self.offset)
        wanted = capacity_for(max(end, self.expected) - first)
        # A long prompt needs a larger buffer than the window ever will again.
        most = None if self.sliding_window is None else capacity_for(self.sliding_window + added)
        if end <= self.offset + self.capacity and (most is None or self.capacity <= most):
            return self.capacity, self.offset
        return min(wanted, most or wanted), first

    def _moved(self, held: Tensor | None, like: Tensor, capacity: int, offset: int) -> Tensor:
        shape, count = (*like.shape[:2], capacity, like.shape[3]), self.length - offset
        kept = held.narrow(2, offset - self.offset, count) if held is not None and count else None
        # Zeros, because a masked NaN would still reach the sum.
        if held is not None and (held.shape, held.dtype, held.device) == (shape, like.dtype, like.device):
            kept = None if kept is None else kept.clone()
            buffer = held.zero_()
        else:
            buffer = like.new_zeros(shape)
        if kept is not None:
            buffer.narrow(2, 0, count).copy_(kept)
        return buffer
