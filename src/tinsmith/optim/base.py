"""All that the optimizers have in common: everything but their options and their rule."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tinsmith.backends import current_backend
from tinsmith.errors import KernelUnavailableError, UsageError
from tinsmith.native.routing import Route, route
from tinsmith.optim import fused, options, portable, shards
from tinsmith.optim.allocation import StateAllocator
from tinsmith.optim.batching import Batcher
from tinsmith.optim.factors import with_factors
from tinsmith.optim.gradients import CLIP_EPSILON, NonFiniteFlag, global_norm, warn_non_finite
from tinsmith.optim.offload import Offload
from tinsmith.optim.options import Group
from tinsmith.optim.rounding import choose_seeds
from tinsmith.optim.rules import AdafactorRule, Algorithm, Rule
from tinsmith.optim.self_test import ADAFACTOR, SQUARE_SUM, UPDATES
from tinsmith.optim.state import Batch, State, Store
from tinsmith.optim.state_dict import as_primitive, checked_state, read_state_dict

if TYPE_CHECKING:
    from tinsmith.optim.in_backward import InBackward

Betas = tuple[float | Tensor, float | Tensor]
Folder = str | os.PathLike[str]


class Optimizer(torch.optim.Optimizer):
    """A subclass sets `_algorithm`, and passes the options that only it has as `own`."""

    _algorithm: ClassVar[Algorithm]
    _last_grad_norm: float | Callable[[], float] | None = None
    _in_backward: "InBackward | None" = None

    def __init__(
        self,
        params: ParamsT,
        own: Group,
        state_bits: int,
        seed: int | None,
        max_grad_norm: float | None,
        offload_dir: Folder | None,
        compile_backend: str | None,
        maximize: bool,
        hints: Mapping[str, Any],
    ) -> None:
        options.check_keywords(hints, type(self).__name__, own)
        defaults = own | {"state_bits": state_bits, "seed": seed, "max_grad_norm": max_grad_norm}
        defaults |= {
            "compile_backend": compile_backend,
            "maximize": maximize,
            "format_version": self._algorithm.format_version,
        }
        self._algorithm.check_group(defaults)
        self._flags: dict[torch.device, NonFiniteFlag] = {}
        self._use_store(Store() if offload_dir is None else Offload(offload_dir))
        try:
            super().__init__(params, defaults)
        except BaseException:
            if self.offload:
                self.offload.close()  # or the traceback would keep the folder locked
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # torch calls this after a load too
        vars(self).setdefault("_flags", {})
        self._use_store(vars(self).get("_store", Store()))

    def _use_store(self, store: Store) -> None:
        self._store = store
        self._allocator = StateAllocator(self._algorithm, store)
        self._batcher = Batcher(self._allocator)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` then leaves the unscaling to the step, and Lightning refuses to clip. So it is only claimed
        for fp16 gradients, which the scaler will not unscale, and in backward, where the step must notice a scaler.
        """
        dtypes = (each.dtype for group in self.param_groups for each in group["params"] if each.requires_grad)
        return self._in_backward is not None or torch.float16 in dtypes

    @property
    def offload(self) -> Offload | None:
        """With `offload_dir`, the file of the state: its `path`, `bytes_per_step` and `close()`."""
        return self._store if isinstance(self._store, Offload) else None

    @property
    def last_grad_norm(self) -> float | None:
        """With `max_grad_norm`, the global norm of the last step's gradients, before clipping."""
        if callable(self._last_grad_norm):
            self._last_grad_norm = self._last_grad_norm()
        return self._last_grad_norm

    @last_grad_norm.setter
    def last_grad_norm(self, value: float | None) -> None:
        self._last_grad_norm = value

    def add_param_group(self, param_group: Group) -> None:
        """Adds a dict of `params` and options, as in torch. On a `UsageError` the optimizer is as it was."""
        if self.param_groups and isinstance(param_group, dict):  # a checkpoint may have brought it
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
            if self.defaults["seed"] is None:
                param_group.setdefault("seed", self.param_groups[0]["seed"])
        super().add_param_group(param_group)
        added = self.param_groups[-1]
        try:
            self._algorithm.check_group(added)
            options.check_distinct([parameter for _, parameter in options.numbered(self.param_groups)])
            options.max_grad_norm_of(self.param_groups)
            self._allocator.reserve(added)
            if self._in_backward is not None:
                self._in_backward._watch(added["params"])
        except UsageError:
            self.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. Under `step_in_backward` it warns if it comes too late to discard a `backward()`."""
        if self._in_backward is not None:
            self._in_backward._on_zero_grad()
        super().zero_grad(set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. Elements of a gradient that are not finite count as zero.

        Args:
            closure: Called first, if given, to compute the loss and its gradients.

        Returns:
            What `closure` returned, or None.

        Raises:
            UsageError: An option, a parameter or a gradient is unsupported. No weight has then changed.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        options.check_not_capturing()
        if self._in_backward is not None:
            self._in_backward._on_step()
            if all(parameter.grad is None for group in self.param_groups for parameter in group["params"]):
                return
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is not None and found_inf:
            return
        # Everything that can be refused, and every self-test, comes before the first weight changes.
        batches = self._batcher.batches(self.param_groups, self.state)
        if batches:
            choose_seeds(self.param_groups)
        work = [
            (batch, split, self._algorithm.rule_of(group), self._route(batch, group), group["compile_backend"])
            for group, batch, split in batches
        ]
        unscale = 1.0 if loss_scale is None else 1 / float(loss_scale)
        scale = self._gradient_scale([(batch, split) for batch, split, *_ in work], unscale)
        if scale is None:
            return
        self._store.begin([state for batch, *_ in work for state in batch.states], backward=False)
        try:
            for batch, split, rule, path, compile_backend in work:
                scaled = rule._replace(gradient_scale=rule.gradient_scale * scale)
                self._apply(batch, scaled, path, compile_backend, split)
        finally:
            self._store.end()
        self._after_step()

    def _apply(
        self, batch: Batch, rule: Rule, path: Route, compile_backend: str | None, split: shards.Split | None = None
    ) -> None:
        if batch.device not in self._flags:
            self._flags[batch.device] = NonFiniteFlag(batch.device)
        flag = self._flags[batch.device].word

        def update(part: Batch) -> None:
            if path is Route.PORTABLE:
                portable.step(part, rule, flag, compile_backend)
            else:
                fused.step(part, rule, flag, emulate=path is Route.EMULATED)

        for each in with_factors(batch, rule, path) if isinstance(rule, AdafactorRule) else [batch]:
            if split is None:
                self._store.step(each, update)
            else:
                shards.step(each, split, functools.partial(self._store.step, update=update))
        for state in batch.states:
            state["step"] += 1

    def _after_step(self) -> None:
        for flag in self._flags.values():
            flag.after_step()

    def _route(self, batch: Batch, group: Group) -> Route:
        if group["compile_backend"] is None:
            op = ADAFACTOR if self._algorithm.is_factored else UPDATES[batch.variant.moments]
            return route(op, batch.variant, batch.device)
        if current_backend() == "native":
            raise KernelUnavailableError("compile_backend selects the portable path, but the back end is 'native'")
        return Route.PORTABLE

    def _gradient_scale(self, batches: list[tuple[Batch, shards.Split | None]], unscale: float) -> float | None:
        """What the step multiplies gradients by, or None if it must be skipped."""
        limit = options.max_grad_norm_of(self.param_groups)
        if limit is None:
            return unscale
        self._last_grad_norm = measured = global_norm([_local_gradients(*each) for each in batches]) * unscale
        if not math.isfinite(measured):
            warn_non_finite("the whole step was skipped")
            return None
        return unscale * min(1.0, limit / (measured + CLIP_EPSILON))

    def state_dict(self) -> dict[str, Any]:
        """Returns the groups and the live state, not a copy, in the format of docs/formats.md."""
        for flag in self._flags.values():
            flag.read()
        self._store.sync()
        saved = super().state_dict()
        groups = [{name: as_primitive(value) for name, value in group.items()} for group in saved["param_groups"]]
        return saved | {"param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of saved state and options. The optimizer keeps its own `state_bits` and `compile_backend`.

        Args:
            state_dict: Tinsmith's at any width, or that of torch's optimizer of the same name.

        Raises:
            UsageError: It is damaged, too new, or for another optimizer or other shapes. Nothing has then changed.
        """
        # torch would cast the codes to the weights' dtype. So it is shown the groups alone, after the user's own
        # pre-hooks, and the state is put in place before the user's post-hooks.
        states: dict[Tensor, State] = {}

        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = read_state_dict(saved, self.param_groups, self.state, self._allocator)
            states.update(loaded)
            return {"state": {}, "param_groups": groups}

        self._store.sync()
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _allocate_state(self) -> None:
        """Makes now the state that each parameter would get with its first gradient."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if not self.state.get(parameter):
                    options.check_parameter(parameter)
                    self.state[parameter] = self._allocator.zeros(parameter, group)

    def _load_parameter_state(self, parameter: Tensor, saved: Mapping[str, Any]) -> None:
        """Load one entry of a state dict, with whole tensors. A large state then never needs to be whole in memory."""
        listed = enumerate(options.numbered(self.param_groups))
        index, group = next((index, self.param_groups[number]) for index, (number, each) in listed if each is parameter)
        source = checked_state(saved, parameter, self._algorithm, f"the saved state of parameter {index}")
        self._store.sync()
        with torch.inference_mode(False), torch.no_grad():
            self.state[parameter] = self._allocator.copy(source, parameter, group, index)


def _local_gradients(batch: Batch, split: shards.Split | None) -> tuple[list[Tensor], Route, shards.Split]:
    tensors = batch.gradients if split is None else list(map(shards.local_gradient, batch.weights, batch.gradients))
    return tensors, route(SQUARE_SUM, batch.variant.gradients, batch.device), split or shards.WHOLE
