"""A recording that C++ replays (csrc/torch/player.cpp)."""

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.replay import graphs
from tinsmith.replay.calls import Buffer, Call, View
from tinsmith.replay.encoding import Encoding, simplified

_Keys: Any = torch._C.DispatchKey
# What these did is on the tape already.
_RECORDED_KEYS = functools.reduce(
    torch._C.DispatchKeySet.add,
    (_Keys.AutogradOther, _Keys.ADInplaceOrView, _Keys.AutocastCPU, _Keys.AutocastCUDA, _Keys.AutocastMPS),
    torch._C.DispatchKeySet(_Keys.AutogradFunctionality),
)

_numbers = itertools.count()
_tapes: weakref.WeakValueDictionary[int, "Tape"] = weakref.WeakValueDictionary()
_failure = threading.local()


class Tape:
    """It holds no tensor but its constants.

    Attributes:
        inputs: The buffers that it uses and does not make. The first `moving` are those that are not among `fixed`,
            which stay at one address from call to call.
        python_calls: How many of its calls torch's stable interface cannot take.
        arena_bytes: The most that its graph would hold at once.
        replays: How often it has run.
    """

    def __init__(
        self, calls: Sequence[Call], outputs: Sequence[View], fixed: Sequence[Buffer], *, as_graph: bool
    ) -> None:
        self.calls = list(map(simplified, calls))
        made = {buffer for call in self.calls for buffer in call.results}
        views = itertools.chain(*map(Call.views, self.calls), outputs)
        used = dict.fromkeys(each.buffer for each in views if each.buffer.constant is None and each.buffer not in made)
        weights = set(fixed)
        self.inputs = sorted(used, key=weights.__contains__)
        self.moving = len(used.keys() - weights)
        encoding, number, ops = Encoding(self.inputs, self.calls, outputs), next(_numbers), library.ops()
        self.python_calls, self.replays = encoding.python_calls, 0
        self._handle = ops._tape_open(encoding.words, list(encoding.texts), encoding.constants, number)
        weakref.finalize(self, ops._tape_close, self._handle).atexit = False
        _tapes[number] = self
        copied = [*self.inputs[: self.moving], *(each.buffer for each in outputs)]
        self.arena_bytes = ops._tape_peak_bytes(self._handle, self.moving)
        as_graph = as_graph and graphs.suits(self.calls, copied, self.arena_bytes)
        self.graphs = graphs.Graphs(self._handle, self.moving, len(self.calls), copied[0].device) if as_graph else None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """New tensors for the outputs, of which autograd knows nothing."""
        self.replays += 1
        with torch._C._ExcludeDispatchKeyGuard(_RECORDED_KEYS):
            outputs = self.graphs and self.graphs.launch(inputs)
            return outputs or self._play(inputs)

    def _play(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        vars(_failure).clear()
        try:
            outputs: list[Tensor] = library.ops()._tape_play.default(self._handle, inputs)
        except RuntimeError as error:
            raise vars(_failure).pop("error", error) from None
        return outputs


def _call_twin(number: int, place: int, tensors: list[Tensor]) -> list[Tensor] | None:
    """Makes a call for C++. An error would lose its class on the way through there, so it is set aside."""
    try:
        return _tapes[number].calls[place].run(tensors)
    except BaseException as error:
        _failure.error = error
        return None


_library: Any = torch.library.Library("tinsmith", "FRAGMENT")
_library.define("_call_twin(int tape, int place, Tensor[] tensors) -> Tensor[]?")
_library.impl("_call_twin", _call_twin, "CompositeExplicitAutograd")
