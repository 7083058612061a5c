"""Replays a function that takes no gradient and keeps its state in tensors, such as a step of decoding."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tinsmith.replay import generators
from tinsmith.replay.calls import NotReplayableError
from tinsmith.replay.conditions import check_replay, check_unwatched, conditions
from tinsmith.replay.recorder import Recorder
from tinsmith.replay.shelf import Shelf
from tinsmith.replay.tape import Tape

Function = Callable[[], Sequence[Tensor]]


@dataclass
class _Progress:
    """The first call runs eagerly, the second is recorded, and the third is replayed beside the eager one."""

    has_run: bool = False
    tape: Tape | None = None
    places: Sequence[int] = ()  # of the tape's inputs among a step's tensors
    is_checked: bool = False
    is_refused: bool = False


class Steps:
    """The tapes of one model's steps."""

    def __init__(self, *, graphs: bool = True) -> None:
        self._shelf, self._graphs = Shelf(), graphs

    @property
    def refusals(self) -> list[str]:
        return self._shelf.refusals

    @property
    def tapes(self) -> list[Tape]:
        return [each.tape for each in self._shelf.entries.values() if each.is_checked]

    def bind(
        self,
        function: Function,
        key: Hashable,
        *,
        weights: Sequence[Tensor],
        caches: Sequence[Tensor] = (),
        state: Sequence[Tensor] = (),
    ) -> Callable[[], list[Tensor]]:
        """Something that does what `function` does, for as long as these tensors keep their memory.

        Args:
            key: Stands for all that the function depends on, besides the tensors and their shapes.
            weights: All the tensors that it only reads.
            caches: Those that it writes to, where a step that is taken twice does no harm.
            state: The others that it writes to. They are copied while a tape is made and checked.
        """
        tensors = [*weights, *caches, *state]
        try:
            full_key = (key, len(weights), len(caches), conditions(tensors))
        except NotReplayableError as error:
            self._shelf.refuse(error)
            return lambda: list(function())
        progress = self._shelf.get(full_key) or _Progress()
        self._shelf.put(full_key, progress)
        return _Step(function, tensors, len(weights), list(state), progress, self._shelf, self._graphs)


@dataclass
class _Step:
    function: Function
    tensors: list[Tensor]
    read_only: int  # so many come first
    state: list[Tensor]
    progress: _Progress
    shelf: Shelf
    as_graph: bool
    inputs: list[Tensor] | None = None

    def __call__(self) -> list[Tensor]:
        progress = self.progress
        try:
            check_unwatched()
        except NotReplayableError as error:
            self.shelf.refuse(error)
            return self._eager()
        if progress.is_checked:
            return self._replay()
        if progress.is_refused or not progress.has_run:
            progress.has_run = True
            return self._eager()
        with torch.no_grad():
            before = [each.clone() for each in self.state]
            try:
                return self._record() if progress.tape is None else self._check(before)
            except Exception as error:
                self.shelf.refuse(error)
                progress.is_refused = True
            self._restore(before)
        return self._eager()

    def _eager(self) -> list[Tensor]:
        with torch.no_grad():
            return list(self.function())

    def _replay(self) -> list[Tensor]:
        assert self.progress.tape is not None
        self.inputs = self.inputs or [self.tensors[place] for place in self.progress.places]
        return self.progress.tape(self.inputs)

    def _record(self) -> list[Tensor]:
        recorder = Recorder()
        given = [recorder.given(each, is_writable=place >= self.read_only) for place, each in enumerate(self.tensors)]
        with recorder.recording():
            outputs = list(self.function())
        tape = Tape(recorder.calls, list(map(recorder.view, outputs)), given, as_graph=self.as_graph)
        self.progress.tape, self.progress.places = tape, list(map(given.index, tape.inputs))
        return outputs

    def _check(self, before: list[Tensor]) -> list[Tensor]:
        with generators.undrawn(generators.CPU, self.tensors[0].device):
            replayed = [each.clone() for each in (*self._replay(), *self.state)]
        self._restore(before)
        outputs = self._eager()
        check_replay(replayed, [*outputs, *self.state])
        self.progress.is_checked = True
        return outputs

    def _restore(self, before: list[Tensor]) -> None:
        for tensor, saved in zip(self.state, before, strict=True):
            tensor.copy_(saved)
