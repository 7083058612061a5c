"""A tape as CUDA graphs, one for each set of weights. All on a card share one arena, since they run one at a time."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.replay.calls import Buffer, Call
from tinsmith.sizes import GIB, MIB

MOST_ARENA_BYTES = GIB
# Of what a layer saves for backward. Copying more out of the arena and back takes the card longer than a graph gains.
MOST_SAVED_BYTES = 128 * MIB
MOST_CALLS = 1 << 15  # in all of a card's graphs, for each of which the driver holds some memory
_CALLS_PER_COPY = 2  # with fewer, copying inputs and outputs takes the host as long as the tape would
_MOST_SIGHTINGS = 1 << 10
_COPYING = ("aten::copy_", "aten::_to_copy")


def suits(calls: Sequence[Call], copied: Sequence[Buffer], peak_bytes: int) -> bool:
    """Whether all of it is the card's work, and a graph would gain time at a bounded cost in memory."""
    is_on_card = bool(copied) and all(each.device.type == "cuda" for each in copied)
    is_worth_it = peak_bytes <= MOST_ARENA_BYTES and len(calls) >= _CALLS_PER_COPY * len(copied)
    return is_on_card and is_worth_it and all(map(_is_capturable, calls))


def _is_capturable(call: Call) -> bool:
    """A kernel may take a number from the host, but a graph cannot wait for a copy, nor ask for a generator's state."""
    if not isinstance(call.op, torch._ops.OpOverload) or call.op.namespace not in ("aten", "tinsmith"):
        return False
    buffers = [*(each.buffer for each in call.views()), *filter(None, call.results)]
    on_host = [each for each in buffers if each.device.type != "cuda"]
    crosses = call.op._schema.name in _COPYING and 0 < len(on_host) < len(buffers)
    return not crosses and not any(each.sizes for each in on_host)


class _Graph:
    def __init__(self, card: "_Card", tape: int, inputs: Sequence[Tensor], moving: int, calls: int) -> None:
        ops, self.calls = library.ops(), calls
        pool: Any = next((each.graph.pool() for each in card.graphs), None)
        self.graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(card.stream):
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.ports = ops._ports_open(tape, inputs, moving)
            finally:
                self.graph.capture_end()
        weakref.finalize(self, ops._ports_close, self.ports).atexit = False
        card.graphs.add(self)


@dataclass
class _Card:
    lock: threading.Lock = field(default_factory=threading.Lock)
    graphs: weakref.WeakSet[_Graph] = field(default_factory=weakref.WeakSet)
    stream: torch.cuda.Stream | None = None  # to capture on, which the default one cannot


_cards: defaultdict[torch.device, _Card] = defaultdict(_Card)


class Graphs:
    """Those of one tape. A set of weights gets its graph when it comes the second time."""

    def __init__(self, tape: int, moving: int, calls: int, device: torch.device) -> None:
        self._tape, self._moving, self._calls, self._device = tape, moving, calls, device
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}
        self._has_failed = False
        self.launches = 0

    def launch(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The outputs, or None if the tape is to be played this time."""
        # On another stream, two graphs might use the arena at once.
        if torch._C._cuda_getCurrentRawStream(self._device.index) != 0:
            return None
        addresses = tuple(map(Tensor.data_ptr, inputs[self._moving :]))
        ops, card = library.ops(), _cards[self._device]
        with card.lock:
            graph = self._graphs.get(addresses) or self._capture(card, addresses, inputs)
            if graph is None:
                return None
            self.launches += 1
            ops._ports_copy_in.default(graph.ports, inputs[: self._moving])
            graph.graph.replay()
            outputs: list[Tensor] = ops._ports_copy_out.default(graph.ports)
        return outputs

    def _capture(self, card: _Card, addresses: tuple[int, ...], inputs: Sequence[Tensor]) -> _Graph | None:
        if addresses not in self._graphs:
            if len(self._graphs) < _MOST_SIGHTINGS:
                self._graphs[addresses] = None
            return None
        if self._has_failed or sum(each.calls for each in card.graphs) + self._calls > MOST_CALLS:
            return None
        card.stream = card.stream or torch.cuda.Stream(self._device)
        try:
            self._graphs[addresses] = _Graph(card, self._tape, inputs, self._moving, self._calls)
        except RuntimeError:  # for want of memory, or because a call waits for the card; the tape needs neither
            self._has_failed = True
        return self._graphs[addresses]
