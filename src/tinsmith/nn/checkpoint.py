"""torch's non-reentrant activation checkpoint, for the usual case, at a fraction of its cost on the host.

In the forward pass, saved-tensor hooks give autograd an index in place of each tensor that it would save. When backward
first asks for one, the function runs again, and what it saves this time is handed out by index. That run stops at the
last saved tensor, so a matmul that ends the function is not recomputed.

torch's own keeps a holder, a handle and a dict of metadata for each tensor: a seventh of the host's time in a 7B step.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import CheckpointError

from tinsmith.nn.recomputation import AUTOCAST_DEVICES, TorchState, is_in_backward, with_backend_state

_KNOWN_DEVICES = (*AUTOCAST_DEVICES, "meta")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def checkpoint(function: Callable[..., Any], *inputs: Any) -> Any:
    """`function(*inputs)`, saving only the inputs. The rest is recomputed during backward."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    if torch.compiler.is_compiling():
        return torch_checkpoint.checkpoint(function, *inputs, use_reentrant=False)
    return _run(with_backend_state(function, inputs), inputs)


def recompute_input(function: Callable[..., Tensor], x: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Any:
    """`function(x)`, where `x` is `make(*inputs)`. Neither `x` nor a copy of it is saved: backward calls `make` again.

    It is a checkpoint around both functions, but for its first run, which takes the given `x` so that it can be shared.
    """
    if torch.compiler.is_compiling():
        return checkpoint(lambda *tensors: function(make(*tensors)), *inputs)
    first_input, requires_grad = [x], x.requires_grad

    def run(*tensors: Tensor) -> Tensor:
        if first_input:
            return function(first_input.pop())  # popped, or this closure would keep it alive
        with torch.no_grad():  # the first run did not call `make`, so this one must save nothing in it
            recomputed = make(*tensors)
        return function(recomputed.requires_grad_(requires_grad))

    return checkpoint(run, *inputs)


def is_under_checkpoint() -> bool:
    """A non-reentrant checkpoint shows by its hooks, and a reentrant one by running its function during backward."""
    return not torch.compiler.is_compiling() and (_has_saved_tensor_hooks() or is_in_backward())


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Neither run is compiled by a caller's `torch.compile`, or the two might save different tensors."""
    devices = {each.device for each in inputs if isinstance(each, Tensor)}
    configured = torch_checkpoint._checkpoint_debug_enabled or torch_checkpoint._enable_checkpoint_early_stop is False
    # Outer hooks, such as another checkpoint's, must be given the inputs to save. torch's checkpoint does that.
    if _has_saved_tensor_hooks() or configured or any(each.type not in _KNOWN_DEVICES for each in devices):
        return torch_checkpoint.checkpoint(function, *inputs, use_reentrant=False)
    call = _CheckpointedCall(function, inputs, TorchState(devices))
    with saved_tensors_hooks(call.pack, call.unpack):
        return function(*inputs)


def _hook(method: _Method) -> _Method:
    """The compiler leaves it alone, at no cost per call, and a selective checkpoint does not take it for a user's."""
    skip_code(method.__code__)
    vars(method).update(_checkpoint_internal=True, _user_hooks=None)
    return method


class _StopRecomputationError(Exception):
    """Every tensor that the first run saved has been recomputed."""


class _CheckpointedCall:
    """Autograd's hooks for one call. It lives as long as a node of the graph needs something that the call saved."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], state: TorchState) -> None:
        self._function, self._inputs, self._state = function, inputs, state
        self._versions = _versions(inputs)
        self._metadata: list[tuple[torch.Size, torch.dtype]] = []  # of what the first run saved
        self._recomputed: dict[int, Tensor] = {}
        self._backward_id = -1  # of the backward pass that they were recomputed for

    @_hook
    def pack(self, tensor: Tensor) -> int:
        self._metadata.append((tensor.shape, tensor.dtype))
        return len(self._metadata) - 1

    @_hook
    def unpack(self, index: int) -> Tensor:
        backward_id = torch._C._current_graph_task_id()
        if backward_id != self._backward_id or backward_id < 0:
            self._recomputed, self._backward_id = self._recompute(), backward_id
        if index not in self._recomputed:  # no third run: by now, step_in_backward may have changed the weights
            raise CheckpointError("under a checkpoint, a backward function may read ctx.saved_tensors only once")
        return self._recomputed.pop(index)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _recompute(self) -> dict[int, Tensor]:
        if _versions(self._inputs) != self._versions:
            raise CheckpointError("an input of a checkpointed call has been modified by an inplace operation")
        collector = _Collector(len(self._metadata))
        hooks = saved_tensors_hooks(collector.pack, lambda tensor: tensor)
        with contextlib.suppress(_StopRecomputationError), contextlib.ExitStack() as stack, hooks, torch.enable_grad():
            self._state.restore(stack)
            self._function(*self._inputs)
        if [(each.shape, each.dtype) for each in collector.tensors] != self._metadata:
            raise CheckpointError("a checkpointed call saved other tensors when it ran again than at first")
        recomputed = dict(enumerate(collector.tensors))
        collector.tensors.clear()  # the second run's graph may outlive it, and holds the hook
        return recomputed


class _Collector:
    """Collects what the second run saves, and stops that run once it has `count` tensors."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.tensors: list[Tensor] = []

    @_hook
    def pack(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor.detach())
        if len(self.tensors) == self._count:
            raise _StopRecomputationError
        return self.tensors[-1]


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    return [each._version for each in inputs if isinstance(each, Tensor) and not each.is_inference()]
