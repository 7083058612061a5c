"""How many of a model's frozen blocks stream from disk, and what that saves and costs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from tinsmith import devices
from tinsmith.allocators import OVERHEADS
from tinsmith.data.rows.cache import cache_folder
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.models.streamed_loading import Streaming
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.nn.weight_stream import Buffers, spread, streamable_weights
from tinsmith.sizes import disk_size

# Without a plan, as in `generate`: weights up to this share of the memory are all kept, since streaming is far slower.
_MOST_WEIGHT_SHARE = 0.95
_WEIGHT_SHARE = 0.8  # once some must stream. The rest is for activations and the cache of keys.


class StreamUse(NamedTuple):
    layers: int = 0  # that stream
    of: int = 0  # that could
    saved: int = 0  # bytes of weights that are not on the device, less its buffers
    host: int = 0  # bytes of buffer
    forward: int = 0  # bytes that a pass without gradients reads
    both: int = 0  # that a forward and a backward pass read. At each turn, the blocks in the buffers serve again.

    @property
    def request(self) -> Streaming | None:
        """For the loader."""
        return Streaming(_cache(), lambda _: self.layers) if self.layers else None


def stream_uses(model: nn.Module, device_type: str, *, frozen_only: bool = False) -> list[StreamUse]:
    """For none of the model's blocks, for one, and so on."""
    blocks = [list(each.values()) for each in streamable_weights(model, frozen_only=frozen_only)]
    uses = [StreamUse(0, len(blocks))]
    for count in range(1, len(blocks) + 1):
        chosen = [blocks[index] for index in spread(count, len(blocks))]
        (slots, ring), sizes = Buffers.of(chosen, device_type), list(map(sum, chosen))
        forward, both = sum(sizes) * (count > len(slots)), sum(sizes[len(slots) :]) + sum(sizes[: -len(slots)])
        uses.append(StreamUse(count, len(blocks), sum(sizes) - sum(map(sum, slots)), ring, forward, both))
    return uses


def fewest_within(uses: Sequence[StreamUse], cost: Callable[[StreamUse], float], size: float) -> StreamUse:
    """The first that costs no more than `size`, or else the cheapest."""
    return next((each for each in uses if cost(each) <= size), None) or min(uses, key=cost)


def all_blocks(uses: Sequence[StreamUse]) -> StreamUse:
    if not uses[-1].layers:
        raise UsageError("this model has no repeated layers that could stream", Phrase("leave out {stream_weights}"))
    return uses[-1]


def for_inference(mode: str, device: torch.device, limit: int | None = None) -> Streaming | None:
    """`mode` is a value of the setting `stream_weights`, and `limit` is for all that the process holds."""
    count = functools.partial(_inference_count, mode, device, limit)
    with suppress(UsageError) if mode == "auto" else nullcontext():
        return None if mode == "off" else Streaming(_cache(), count)
    return None


def _cache() -> Path:
    try:
        return cache_folder("weights")
    except RuntimeError:  # the user has no home
        raise UsageError("there is no folder for the cache of streamed weights", "set TINSMITH_CACHE_DIR") from None


def _inference_count(mode: str, device: torch.device, limit: int | None, model: nn.Module) -> int:
    is_a_card = device.type == "cuda" and not limit
    if is_a_card:
        size = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        size = (limit or devices.usable_memory(device)) - OVERHEADS.get(device.type, OVERHEADS["cuda"]).process
    tensors = (each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, DeferredParameter))
    weights = sum(each.nbytes for each in tensors)
    if mode == "auto" and weights <= _MOST_WEIGHT_SHARE * size:
        return 0
    uses = stream_uses(model, device.type)
    use = fewest_within(uses, lambda each: weights - each.saved + each.host * (not is_a_card), _WEIGHT_SHARE * size)
    use = all_blocks(uses) if mode == "on" else use
    if use.layers:
        note(f"{use.layers} of the {use.of} layers stream from disk: each pass reads {disk_size(use.forward)}")
    return use.layers
