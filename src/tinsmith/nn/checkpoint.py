"""torch's non-reentrant activation checkpoint, for the usual case, at a fraction of its cost on the host.

torch's keeps a holder, a handle and a dictionary of metadata for each tensor that is saved. In a 7B model's step that
is a seventh of the host's time, and the host is what a fast GPU waits for. Here a saved tensor is a number.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as torchs

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")
_KNOWN_DEVICES = (*_AUTOCAST_DEVICES, "meta")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def checkpoint(function: Callable[..., Any], *inputs: Any, random: bool = True) -> Any:
    """`function(*inputs)`, which runs again in the backward pass as far as the last tensor that it saved.

    `random` says whether it may draw from the generators of the CPU and CUDA.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    if torch.compiler.is_compiling():  # the compiler cannot be told to leave the generators alone
        return torchs.checkpoint(function, *inputs, use_reentrant=False)
    return _run(function, inputs, random)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(function: Callable[..., Any], inputs: tuple[Any, ...], random: bool) -> Any:
    """Neither run is compiled by a caller's `torch.compile`, or the two might save different tensors."""
    devices = {each.device for each in inputs if isinstance(each, Tensor)}
    is_configured = torchs._checkpoint_debug_enabled or torchs._enable_checkpoint_early_stop is False
    if has_saving_hooks() or is_configured or any(each.type not in _KNOWN_DEVICES for each in devices):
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
        present = torch.cuda.default_generators  # none before CUDA has started, as with fake tensors
        cards = [present[each.index] for each in devices if each.type == "cuda" and present]
        self._generators = [torch.default_generator, *cards] if random else []
        self._states = [each.get_state() for each in self._generators]
        self._autocasts = {kind: _autocast(kind) for kind in _AUTOCAST_DEVICES}
        self._default_device = torch.get_default_device()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, state in zip(self._generators, self._states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for kind, autocast in self._autocasts.items():
                # A device's thread inherits autocast, but only leaving the context frees the weights that it cast.
                if autocast[1] or autocast != _autocast(kind):
                    stack.enter_context(torch.autocast(kind, *autocast))
            # In a backward pass, torch reports the device of `set_default_device` and does not use it.
            if self._default_device.type != "cpu" or torch.get_default_device().type != "cpu":
                stack.enter_context(self._default_device)
            yield


def _autocast(kind: str) -> tuple[torch.dtype, bool, bool]:
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled()


class _AllRemadeError(Exception):
    """Ends a replay early."""


def _hook(method: _Method) -> _Method:
    """The compiler leaves it alone, at no cost per call, and a selective checkpoint does not take it for a user's."""
    skip_code(method.__code__)
    vars(method).update(_checkpoint_internal=True, _user_hooks=None)
    return method


class _Remaking:
    """What the second run saves."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.tensors: list[Tensor] = []

    @_hook
    def pack(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor.detach())
        if len(self.tensors) == self._count:
            raise _AllRemadeError
        return self.tensors[-1]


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

    @_hook
    def pack(self, tensor: Tensor) -> int:
        self._forms.append((tensor.shape, tensor.dtype))
        return len(self._forms) - 1

    @_hook
    def unpack(self, number: int) -> Tensor:
        current = torch._C._current_graph_task_id()
        if current != self._pass or current < 0:
            self._remade, self._pass = self._run_again(), current
        if number not in self._remade:  # by now, step_in_backward may have changed the weights
            raise torchs.CheckpointError("under a checkpoint, a backward function may read ctx.saved_tensors only once")
        return self._remade.pop(number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_again(self) -> dict[int, Tensor]:
        if _versions(self._inputs) != self._versions:
            raise torchs.CheckpointError("an input of a checkpointed call has been modified by an inplace operation")
        remaking = _Remaking(len(self._forms))
        with (
            contextlib.suppress(_AllRemadeError),
            self._surroundings.restored(),
            saved_tensors_hooks(remaking.pack, lambda tensor: tensor),
            torch.enable_grad(),
        ):
            self._function(*self._inputs)
        if [(each.shape, each.dtype) for each in remaking.tensors] != self._forms:
            raise torchs.CheckpointError("a checkpointed call saved other tensors when it ran again than at first")
        found = dict(enumerate(remaking.tensors))
        remaking.tensors.clear()  # the second run's graph may outlive it, and holds the hook
        return found


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    return [each._version for each in inputs if isinstance(each, Tensor) and not each.is_inference()]
