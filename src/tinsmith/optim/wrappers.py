"""Refuses what others have built around an optimizer that steps in backward, before a weight has changed.

DDP and accelerate leave no mark on what they wrap, so their instances are looked for among the live objects.
"""

import gc
import sys
from typing import Any

import torch
import torch.distributed as distributed

from tinsmith.errors import UsageError

ACCUMULATION = (
    "step_in_backward cannot accumulate gradients, since every backward() is a whole step{}. "
    "Call backward() once for each step(), or leave step_in_backward out"
)
LOSS_SCALING = "step_in_backward cannot be used with GradScaler{}. Train in bfloat16, or leave step_in_backward out"


def unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that was given to accelerate's `prepare`, or this one."""
    wrapped: torch.optim.Optimizer = getattr(optimizer, "optimizer", optimizer)
    return wrapped


def refuse_other_processes(optimizer: torch.optim.Optimizer, *, search: bool) -> None:
    """Only a search finds DDP in a group of one process, and that is too slow for every step."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    if distributed.get_world_size() > 1 or (search and _is_replicated(optimizer)):
        raise UsageError(
            "step_in_backward cannot be used with DistributedDataParallel (DDP) or in a group of processes: it "
            "would update the weights before the gradients are averaged. Leave it out"
        )


def refuse_accelerates_plans(optimizer: torch.optim.Optimizer) -> None:
    """During a backward pass accelerate, and so Trainer, knows what a plain loop shows only at its `step()`."""
    module = sys.modules.get("accelerate.optimizer")
    for wrapper in _instances(module.AcceleratedOptimizer) if module else ():
        if unwrapped(wrapper) is not optimizer:
            continue
        if wrapper.scaler is not None and wrapper.scaler.is_enabled():
            raise UsageError(LOSS_SCALING.format(", which fp16 mixed precision brings"))
        if not wrapper.gradient_state.sync_gradients:
            raise UsageError(ACCUMULATION.format(", and gradient_accumulation_steps is above 1"))


def _is_replicated(optimizer: torch.optim.Optimizer) -> bool:
    ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return any(not ours.isdisjoint(each.parameters()) for each in _instances(torch.nn.parallel.DistributedDataParallel))


def _instances(kind: type) -> list[Any]:
    # An instance refers to its class. Asking for that is several times faster than a loop over all objects.
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
