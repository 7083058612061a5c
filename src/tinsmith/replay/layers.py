"""Decides, for each call of a model's layer, whether it is replayed, recorded first, or run eagerly.

A tape is shared by all calls with one key: the layer's kind, its arguments but for the values of tensors, and torch's
settings. The first call with a key runs eagerly, which shows whether it leaves anything behind. The second records.
"""

import contextlib
import enum
import pickle
import random
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tinsmith.messages import note
from tinsmith.replay.arguments import described
from tinsmith.replay.calls import NotReplayableError
from tinsmith.replay.conditions import conditions
from tinsmith.replay.gate import Gate
from tinsmith.replay.passes import Invocation, Passes
from tinsmith.replay.shelf import Shelf
from tinsmith.replay.snapshots import Snapshot
from tinsmith.replay.tape import Tape
from tinsmith.sizes import MIB

# A replay gives all of a layer's gradients at once, which stepping in backward would otherwise never hold.
MOST_GRADIENT_BYTES = 128 * MIB
_MOST_SNAPSHOTS = 4  # of one layer, for a program that switches between training and evaluation, or adapters
_MOST_KINDS = 1 << 10
_GLOBAL_HOOKS = [getattr(torch_module, f"_global_{each}_hooks") for each in ("forward", "forward_pre", "backward")]
_USES = (
    "index int float bool hash eq ne lt le gt ge neg str format getattr getitem setitem contains iter len "
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow and rand or ror"
)


class _Entry(enum.Enum):
    SEEN = enum.auto()
    BY_LAYER = enum.auto()  # the layers of this kind read their labels, so each has its own tapes
    REFUSED = enum.auto()


def most_elements(device_type: str) -> int:
    """Of a replayed layer's input. With more, the device takes much longer than the host, and recording never pays."""
    return 1 << (20 if device_type == "cpu" else 23)


class Layers:
    """The tapes of one model's layers. A copy of the model starts with none.

    Attributes:
        is_idle: Tells whether a hook would do nothing if it were called now.
        share: How many times `most_elements` a layer may get.
        gate: Whoever calls one of the layers does so inside it.
    """

    def __init__(self, is_idle: Callable[[Any], bool], graphs: bool = True, share: int = 1) -> None:
        self.is_idle, self.graphs, self.share, self.gate = is_idle, graphs, share, Gate()
        self._shelf = Shelf()
        self._snapshots: weakref.WeakKeyDictionary[nn.Module, list[tuple[Snapshot, object]]] = (
            weakref.WeakKeyDictionary()
        )
        self._kinds: dict[Hashable, object] = {}  # a kind is slow to compare, so an object stands for each

    def __reduce__(self) -> tuple[Any, ...]:
        return Layers, (self.is_idle, self.graphs, self.share)

    @property
    def refusals(self) -> list[str]:
        return self._shelf.refusals

    @property
    def tapes(self) -> list[Tape]:
        recorded = (each for each in self._shelf.entries.values() if isinstance(each, Passes))
        return [tape for each in recorded for tape in (each.forward, each.backward) if tape is not None]

    def run(
        self, layer: nn.Module, function: Callable[..., Any], variant: Hashable, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """`function(*args, **kwargs)`, which depends on nothing else but `layer` and what `variant` stands for."""
        try:
            invocation, key = self._describe(layer, function, variant, args, kwargs)
        except NotReplayableError as error:
            self._refuse(error)
            return function(*args, **kwargs)
        entry = self._shelf.get(key)
        if entry is _Entry.SEEN:
            self._shelf.put(key, entry := self._record(invocation, is_shared=True))
        if entry is _Entry.BY_LAYER:
            key = (key, invocation.snapshot.token)
            if (entry := self._shelf.get(key)) is _Entry.SEEN:
                self._shelf.put(key, entry := self._record(invocation, is_shared=False))
        if entry is None:
            return self._watch(invocation, key)
        return entry(invocation.tensors) if isinstance(entry, Passes) else invocation.run()

    def _describe(
        self, layer: nn.Module, function: Callable[..., Any], variant: Hashable, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Invocation, Hashable]:
        if torch._C._autograd._top_saved_tensors_default_hooks(True) or torch._C._current_graph_task_id() >= 0:
            raise NotReplayableError("it runs under another library's checkpoint, or hooks for saved tensors")
        if any(_GLOBAL_HOOKS):
            raise NotReplayableError("there is a hook on all modules")
        numbered: dict[Tensor, int] = {}
        arguments = described((args, kwargs), numbered)
        first = next(iter(numbered), None)
        if first is None or not first.is_floating_point() or not first.dim():
            raise NotReplayableError("its first tensor is no hidden state")
        if first.numel() > self.share * most_elements(first.device.type):
            raise NotReplayableError("with so many tokens the device is the limit, not the host")
        snapshot, kind = self._snapshot(layer)
        for hook, part in snapshot.hooks:
            if not self.is_idle(hook):
                raise NotReplayableError(f"its {part} has a hook")
        tensors = [*numbered, *snapshot.tensors()]
        trained = torch.is_grad_enabled() and tuple([each.requires_grad for each in tensors])
        key = (kind, type(layer), variant, arguments, trained, torch.is_inference_mode_enabled(), conditions(tensors))
        return Invocation(function, args, kwargs, snapshot, tensors), key

    def _snapshot(self, layer: nn.Module) -> tuple[Snapshot, object]:
        snapshots = self._snapshots.setdefault(layer, [])
        for snapshot, kind in snapshots:
            if snapshot.holds():
                return snapshot, kind
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        snapshot = Snapshot(layer)
        kept = [each for each in snapshots if snapshot.has_parts_of(each[0])]  # the others would keep weights alive
        snapshots[:] = [(snapshot, self._kinds.setdefault(snapshot.kind, object())), *kept][:_MOST_SNAPSHOTS]
        return snapshots[0]

    def _watch(self, invocation: Invocation, key: Hashable) -> Any:
        """A replay runs none of the layer's Python, so that must leave nothing behind."""
        before = _traces(invocation)
        result = invocation.run()
        try:
            if not invocation.snapshot.holds() or _traces(invocation) != before:
                raise NotReplayableError("it changes its attributes or its arguments, or draws numbers in Python")
            weights = invocation.snapshot.tensors() if torch.is_grad_enabled() else []
            if sum(each.nbytes for each in weights if each.requires_grad) > MOST_GRADIENT_BYTES:
                raise NotReplayableError("its gradients are large, so each is handed on as soon as it is complete")
        except NotReplayableError as error:
            self._refuse(error)
            self._shelf.put(key, _Entry.REFUSED)
        else:
            self._shelf.put(key, _Entry.SEEN)
        return result

    def _record(self, invocation: Invocation, *, is_shared: bool) -> Passes | _Entry:
        with self.gate.closed() as is_alone:
            return self._rehearse(invocation, is_shared) if is_alone else _Entry.SEEN

    def _rehearse(self, invocation: Invocation, is_shared: bool) -> Passes | _Entry:
        label = _UnreadLabel()
        try:
            with contextlib.ExitStack() as stack:
                for holder, name in invocation.snapshot.labels if is_shared else ():
                    stack.callback(holder.__setitem__, name, holder[name])
                    holder[name] = label
                passes = Passes(invocation, as_graph=self.graphs)
            if not label.was_used:
                passes.check(invocation)
        except Exception as error:
            if not label.was_used:
                self._refuse(error)
                return _Entry.REFUSED
        return _Entry.BY_LAYER if label.was_used else passes

    def _refuse(self, error: Exception) -> None:
        known = len(self.refusals)
        reason = self._shelf.refuse(error)
        if len(self.refusals) > known:
            note(f"a layer is not replayed: {reason}")


def _traces(invocation: Invocation) -> object:
    numbered: dict[Tensor, int] = {}
    arguments = described((invocation.args, invocation.kwargs), numbered)
    generators = random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
    return arguments, list(map(id, (*numbered, *invocation.snapshot.tensors()))), generators


class _UnreadLabel:
    """Stands for a layer's labels while it is recorded. The layer may pass them on, but anything else shows."""

    was_used = False

    def _use(self, *_: object) -> NoReturn:
        self.was_used = True
        raise NotReplayableError


for _name in _USES.split():
    setattr(_UnreadLabel, f"__{_name}__", _UnreadLabel._use)
