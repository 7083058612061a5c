"""Updates each parameter as soon as its gradient is complete, so that the gradients never exist all at once."""

import functools
import math
import threading
import warnings
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from tinsmith.errors import UsageError
from tinsmith.native.routing import route
from tinsmith.optim import options, shards, training_loop
from tinsmith.optim.base import Optimizer
from tinsmith.optim.gradients import CLIP_EPSILON, host_sum, square_sums
from tinsmith.optim.rounding import choose_seeds
from tinsmith.optim.rules import Rule
from tinsmith.optim.self_test import SQUARE_SUM


def step_in_backward(optimizer: torch.optim.Optimizer) -> "InBackward":
    """Make every `backward()` a step: each parameter is updated once its gradient is complete, which is then freed.

    Without `max_grad_norm` the weights are bit for bit those of `backward()` followed by `step()`. With it, each tensor
    is clipped to that norm by itself, since the global norm is known too late. `step()` and `zero_grad()` may still
    be called.

    Args:
        optimizer: One of Tinsmith's, with or without accelerate's wrapper.

    Returns:
        A handle. Its `remove()` undoes this call, as does the end of a `with` block.

    Raises:
        UsageError: The optimizer is not Tinsmith's, its parameters already step in backward, or DDP or FSDP is in use.
            Gradient accumulation and `GradScaler` are refused at the first `backward()` or `step()` that shows them.
    """
    optimizer = getattr(optimizer, "optimizer", optimizer)  # from under accelerate's wrapper
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"step_in_backward needs one of Tinsmith's optimizers, not {type(optimizer).__name__}")
    if optimizer._in_backward is not None:
        raise UsageError("this optimizer already steps in backward", "call remove() on the earlier handle first")
    return InBackward(optimizer)


@dataclass
class _Step:
    """One backward pass."""

    end: training_loop.BackwardEnd
    rules: list[Rule]  # of each group
    limit: float | None
    waiting: dict[int, tuple[int, int]]  # each parameter's group and index by its id, until it is updated
    square_sums: list[Tensor] = field(default_factory=list)


class InBackward:
    """The handle of `step_in_backward`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._hooks: list[RemovableHandle] = []
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._step: _Step | None = None
        self._passes = 0  # since step() or zero_grad()
        self._loop_calls_step = False
        self._wrappers_checked = False
        training_loop.check_single_process(optimizer, search=True)
        self._watch([parameter for _, parameter in options.numbered(optimizer.param_groups)])
        optimizer._in_backward = self

    def remove(self) -> None:
        """Undoes `step_in_backward`: gradients are kept again, and `step()` updates the weights."""
        while self._hooks:
            self._hooks.pop().remove()
        if optimizer := vars(self).get("_optimizer"):
            optimizer._in_backward = None
            self._end_step()
            del self._optimizer  # a spent handle must not keep the state, or its folder

    def __enter__(self) -> "InBackward":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _watch(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if shards.is_distributed(parameter):
                raise UsageError("step_in_backward cannot be used with FSDP or other DTensors", "leave it out")
            if torch.nn.parameter.is_lazy(parameter):
                raise UsageError("step_in_backward needs initialised parameters", "run the lazy modules once before it")
            owners = (getattr(hook, "__self__", None) for hook in (parameter._backward_hooks or {}).values())
            if any(isinstance(owner, InBackward) for owner in owners):
                cause = f"another optimizer already steps a parameter of shape {list(parameter.shape)} in backward"
                raise UsageError(f"{cause}, and would take its gradients", "call remove() on that one's handle first")
            if parameter.requires_grad:
                options.check_dtypes(parameter.dtype, parameter.dtype)
                options.check_parameter(parameter)
        # The garbage collector cannot see through a hook that runs after accumulation, so a strong reference there
        # would keep model and optimizer for good. It can see through the other kind, which therefore holds this handle.
        on_gradient = functools.partial(InBackward._on_gradient, weakref.proxy(self))
        for parameter in filter(Tensor.is_floating_point, parameters):
            # A frozen parameter may be thawed later. It takes no hook, but it keeps one.
            trainable = parameter.requires_grad
            self._hooks.append(parameter.requires_grad_().register_hook(self._keep_alive))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(on_gradient))
            parameter.requires_grad_(trainable)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def _keep_alive(self, _: Tensor) -> None:
        pass

    def _on_step(self) -> None:
        passes = self._count_passes()
        if hasattr(self._optimizer, "found_inf"):
            # The scaler takes these back only after a step that returns, and later steps would go on unscaling.
            for name in ("found_inf", "grad_scale"):
                vars(self._optimizer).pop(name, None)
            raise training_loop.loss_scaling_error(": the last backward() has stepped with scaled gradients")
        if passes > 1:
            raise training_loop.accumulation_error(f": {passes} were taken before this step()")
        self._loop_calls_step |= passes == 1

    def _on_zero_grad(self) -> None:
        if self._count_passes() and self._loop_calls_step:
            warnings.warn(
                "zero_grad() came too late to discard the last backward(): under step_in_backward it was a step. "
                "Freeze the parameters, or give backward() its `inputs`, for a pass that must not train them.",
                stacklevel=3,
            )

    def _count_passes(self) -> int:
        """Those since the last call."""
        self._end_step()
        passes, self._passes = self._passes, 0
        return passes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, parameter: Tensor) -> None:
        # An int8 weight would otherwise answer each question about itself in Python.
        with self._lock, torch._C.DisableTorchFunctionSubclass(), torch.set_grad_enabled(False):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                return
            step = self._step if self._step is not None and self._step.end.is_pending else self._begin()
            try:
                self._update(parameter, gradient, step)
            except BaseException:
                self._end_step()
                raise

    def _begin(self) -> _Step:
        self._end_step()
        optimizer = self._optimizer
        if self._loop_calls_step and self._passes:
            raise training_loop.accumulation_error()
        options.check_not_capturing()
        training_loop.check_single_process(optimizer, search=not self._wrappers_checked)
        if not self._wrappers_checked:
            training_loop.check_accelerate(optimizer)
            self._wrappers_checked = True
        choose_seeds(optimizer.param_groups)
        rules = list(map(optimizer._algorithm.rule_of, optimizer.param_groups))
        members = options.numbered(optimizer.param_groups)
        waiting = {id(parameter): (number, index) for index, (number, parameter) in enumerate(members)}
        limit = options.max_grad_norm_of(optimizer.param_groups)
        states = [state for _, parameter in reversed(members) if (state := optimizer.state.get(parameter))]
        optimizer._store.begin(states, backward=True)
        self._step = _Step(training_loop.BackwardEnd(self._finish), rules, limit, waiting)
        return self._step

    def _update(self, parameter: Tensor, gradient: Tensor, step: _Step) -> None:
        if id(parameter) not in step.waiting:
            cause = f"a parameter of shape {list(parameter.shape)} got a second gradient in one backward()"
            remedy = "pass use_reentrant=False, since reentrant checkpoints do that to a weight that they share"
            raise UsageError(f"{cause}, after step_in_backward had updated it", remedy)
        number, index = step.waiting.pop(id(parameter))
        optimizer = self._optimizer
        group = optimizer.param_groups[number]
        batch = optimizer._batcher.single(parameter, gradient, group, index, optimizer.state)
        if step.limit is not None and gradient.numel():
            batch.gradients = [_clipped(gradient, step.limit, step.square_sums)]
        optimizer._apply(batch, step.rules[number], optimizer._route(batch, group), group["compile_backend"])

    def _finish(self) -> None:
        if self._step is None:
            return
        step, optimizer = self._step, self._optimizer
        self._end_step()
        self._passes += 1
        if step.limit is not None:
            optimizer._last_grad_norm = functools.partial(_norm_of, step.square_sums)
        optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that no step came before it
        optimizer._after_step()

    def _end_step(self) -> None:
        if self._step is not None:
            self._step = None
            self._optimizer._store.end()


def _clipped(gradient: Tensor, limit: float, sums: list[Tensor]) -> Tensor:
    """Without waiting for the device, and not in place: a branch of the graph may still be reading the same memory."""
    (parts,) = square_sums([gradient], 1.0, route(SQUARE_SUM, gradient.dtype, gradient.device))
    sums.append(parts.sum())
    norm = sums[-1].sqrt()
    # A factor of NaN makes every element count as zero, and brings the warning.
    factor = (limit / (norm + CLIP_EPSILON)).clamp(max=1).masked_fill(norm.isinf(), math.nan)
    return gradient * factor.to(gradient.dtype)


def _norm_of(sums: list[Tensor]) -> float:
    devices = dict.fromkeys(each.device for each in sums)
    return math.sqrt(host_sum([torch.stack([each for each in sums if each.device == device]) for device in devices]))
