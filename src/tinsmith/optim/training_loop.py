"""What stepping in backward must learn of the code around it: when `backward()` ends, and what wraps the optimizer.

DDP and accelerate leave no mark on what they wrap, so their instances are looked for among the live objects.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

from tinsmith.errors import UsageError


class BackwardEnd:
    """Calls `action` when the outermost backward pass ends without error. Reentrant checkpoints run inner ones."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._callback: Callable[[], object]  # a weak reference
        self._wait()

    @property
    def is_pending(self) -> bool:
        """False once the pass is over. One that fails drops its callbacks uncalled, which is the only sign of it."""
        return self._callback() is not None

    def _wait(self) -> None:
        def callback() -> None:
            # At the end of an inner pass, the current node is the outer pass's that started it.
            node = torch._C._current_autograd_node()
            if node is None:
                self._action()
                return

            def resume(*_: object) -> None:
                hook.remove()
                self._wait()

            hook = node.register_hook(resume)
            self._callback = weakref.ref(resume)

        self._callback = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulation_error(sign: str = "") -> UsageError:
    cause = f"step_in_backward cannot accumulate gradients, since every backward() is a whole step{sign}"
    return UsageError(cause, "call backward() once for each step(), or leave step_in_backward out")


def loss_scaling_error(sign: str) -> UsageError:
    cause = f"step_in_backward cannot be used with GradScaler{sign}"
    return UsageError(cause, "train in bfloat16, or leave step_in_backward out")


def check_single_process(optimizer: torch.optim.Optimizer, *, search: bool) -> None:
    """Only a search finds DDP in a group of one process, and that is too slow for every step."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    if distributed.get_world_size() > 1 or (search and _is_replicated(optimizer)):
        cause = "step_in_backward cannot be used with DistributedDataParallel (DDP) or in a group of processes"
        raise UsageError(f"{cause}: it would update the weights before the gradients are averaged", "leave it out")


def check_accelerate(optimizer: torch.optim.Optimizer) -> None:
    """During a backward pass accelerate, and so Trainer, knows what a plain loop shows only at its `step()`."""
    module = sys.modules.get("accelerate.optimizer")
    for wrapper in _instances(module.AcceleratedOptimizer) if module else ():
        if wrapper.optimizer is not optimizer:
            continue
        if wrapper.scaler is not None and wrapper.scaler.is_enabled():
            raise loss_scaling_error(", which fp16 mixed precision brings")
        if not wrapper.gradient_state.sync_gradients:
            raise accumulation_error(", and gradient_accumulation_steps is above 1")


def _is_replicated(optimizer: torch.optim.Optimizer) -> bool:
    ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return any(not ours.isdisjoint(each.parameters()) for each in _instances(torch.nn.parallel.DistributedDataParallel))


def _instances(kind: type) -> list[Any]:
    # An instance refers to its class. Asking for that is several times faster than a loop over all objects.
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
