"""torch's non-reentrant activation checkpoint, for the usual case, at a fraction of its cost on the host.

torch's keeps a holder, a handle and a dictionary of metadata for each tensor that is saved. In a 7B model's step that
is a seventh of the host's time, and the host is what a fast GPU waits for. Here a saved tensor is a number.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as torchs

_KNOWN_DEVICES = ("cpu", "cuda", "mps", "meta")


def checkpoint(function: Callable[..., Any], *inputs: Any, random: bool = True) -> Any:
    """`function(*inputs)`, which runs again in the backward pass as far as the last tensor that it saved.

    `random` says whether it may draw from the generators of the CPU and CUDA.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    if torch.compiler.is_compiling():  # the compiler cannot be told to leave the generators alone
        return torchs.checkpoint(function, *inputs, use_reentrant=False)
    devices = {each.device for each in inputs if isinstance(each, Tensor)}
    if has_saving_hooks() or torchs._checkpoint_debug_enabled or any(d.type not in _KNOWN_DEVICES for d in devices):
        # Such hooks, those of an outer checkpoint for one, must be given the inputs to keep.
        return torchs.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=random)
    replay = _Replay(function, inputs, _Surroundings(devices, random))
    with saved_tensors_hooks(replay.pack, replay.unpack):
        return function(*inputs)


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class _Surroundings:
    """The state outside its inputs that a call depends on."""

    def __init__(self, devices: set[torch.device], random: bool) -> None:
        cards = [torch.cuda.default_generators[each.index] for each in devices if each.type == "cuda"]
        self._generators = [torch.default_generator, *cards] if random else []
        self._states = [each.get_state() for each in self._generators]
        self._autocasts = {kind: _autocast(kind) for kind in {"cpu", *(each.type for each in devices)} - {"meta"}}
        self._default_device = torch.get_default_device()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, state in zip(self._generators, self._states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for kind, autocast in self._autocasts.items():
                if autocast != _autocast(kind):
                    stack.enter_context(torch.autocast(kind, *autocast))
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            yield


def _autocast(kind: str) -> tuple[torch.dtype, bool, bool]:
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled()


class _AllRemadeError(Exception):
    """Ends a replay early."""


class _Replay:
    """It lives as long as a node of the graph needs something that the call saved."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], surroundings: _Surroundings) -> None:
        self._function = function
        self._inputs = inputs
        self._versions = _versions(inputs)
        self._surroundings = surroundings
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._remade: dict[int, Tensor] = {}
        self._pass = -1  # the backward pass that they were remade for

    def pack(self, tensor: Tensor) -> int:
        self._forms.append((tensor.shape, tensor.dtype))
        return len(self._forms) - 1

    def unpack(self, number: int) -> Tensor:
        current = torch._C._current_graph_task_id()
        if current != self._pass or current < 0:
            self._remade, self._pass = self._run_again(), current
        if number not in self._remade:  # by now, step_in_backward may have changed the weights
            raise torchs.CheckpointError("under a checkpoint, a backward function may read ctx.saved_tensors only once")
        return self._remade.pop(number)

    def _run_again(self) -> dict[int, Tensor]:
        if _versions(self._inputs) != self._versions:
            raise torchs.CheckpointError("an input of a checkpointed call has been modified by an inplace operation")
        remade: list[Tensor] = []
        count = len(self._forms)

        def keep(tensor: Tensor) -> Tensor:
            remade.append(tensor.detach())
            if len(remade) == count:
                raise _AllRemadeError
            return remade[-1]

        with (
            contextlib.suppress(_AllRemadeError),
            self._surroundings.restored(),
            saved_tensors_hooks(keep, lambda tensor: tensor),
            torch.enable_grad(),
        ):
            self._function(*self._inputs)
        if [(each.shape, each.dtype) for each in remade] != self._forms:
            raise torchs.CheckpointError("a checkpointed call saved other tensors when it ran again than at first")
        found = dict(enumerate(remade))
        remade.clear()  # the second run's graph may outlive it, and holds `keep`
        return found


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    return [each._version for each in inputs if isinstance(each, Tensor) and not each.is_inference()]
