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
from tinsmith.optim import checkpoint, fused, non_finite, norm, options, portable, shards
from tinsmith.optim.algorithms import Algorithm
from tinsmith.optim.batch import Batch
from tinsmith.optim.keeper import Keeper
from tinsmith.optim.offload import Offload
from tinsmith.optim.options import Group
from tinsmith.optim.rules import Rule
from tinsmith.optim.seeding import settle_seeds
from tinsmith.optim.self_test import SQUARE_SUM, UPDATES
from tinsmith.optim.sorting import Sorter
from tinsmith.optim.state import FORMAT_VERSION, State
from tinsmith.optim.store import Store

if TYPE_CHECKING:
    from tinsmith.optim.in_backward import InBackward

Betas = tuple[float | Tensor, float | Tensor]
Folder = str | os.PathLike[str]


class Optimizer(torch.optim.Optimizer):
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
        options.check_keywords(hints, type(self).__name__)
        defaults = own | {
            "state_bits": state_bits,
            "seed": seed,
            "max_grad_norm": max_grad_norm,
            "compile_backend": compile_backend,
            "maximize": maximize,
            "format_version": FORMAT_VERSION,
        }
        self._algorithm.check_group(defaults)
        self._flags: dict[torch.device, non_finite.NonFiniteFlag] = {}
        self._store = Store() if offload_dir is None else Offload(offload_dir)
        self._sorter = Sorter(self._keeper)
        try:
            super().__init__(params, defaults)
        except BaseException:
            self._store.close()  # or the traceback would keep the folder locked
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_flags", {})
        self.__dict__.setdefault("_store", Store())
        self._sorter = Sorter(self._keeper)

    @property
    def _keeper(self) -> Keeper:
        return Keeper(self._algorithm, self._store)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` then leaves the unscaling to the step, and Lightning refuses to clip. So it is only claimed
        for fp16 gradients, which the scaler will not unscale, and in backward, where the step must notice a scaler.
        """
        halves = (
            each.dtype == torch.float16 for group in self.param_groups for each in group["params"] if each.requires_grad
        )
        return self._in_backward is not None or any(halves)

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
        if self.param_groups and isinstance(param_group, dict):  # a checkpoint may have brought it
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
            if self.defaults["seed"] is None:
                param_group.setdefault("seed", self.param_groups[0]["seed"])
        super().add_param_group(param_group)
        added = self.param_groups[-1]
        try:
            self._algorithm.check_group(added)
            options.check_distinct([parameter for group in self.param_groups for parameter in group["params"]])
            self._max_grad_norm()
            sized = [each for each in added["params"] if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
            self._store.reserve([field for each in sized for field in self._keeper.local_fields(each, added)])
            if self._in_backward is not None:
                self._in_backward._watch(added["params"])
        except UsageError:
            self.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._in_backward is not None:
            self._in_backward._on_zero_grad()
        super().zero_grad(set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, computes the loss and its gradients first."""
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
        batches = self._sorter.batches(self.param_groups, self.state)
        if batches:
            settle_seeds(self.param_groups)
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
            for batch, split, rule, taken, compile_backend in work:
                scaled = rule._replace(gradient_scale=rule.gradient_scale * scale)
                self._apply(batch, scaled, taken, compile_backend, split)
        finally:
            self._store.end()
        self._after_step()

    def _apply(
        self, batch: Batch, rule: Rule, taken: Route, compile_backend: str | None, split: shards.Split | None = None
    ) -> None:
        if batch.device not in self._flags:
            self._flags[batch.device] = non_finite.NonFiniteFlag(batch.device)
        flag = self._flags[batch.device].word

        def update(part: Batch) -> None:
            if taken is Route.PORTABLE:
                portable.step(part, rule, flag, compile_backend)
            else:
                fused.step(part, rule, flag, emulate=taken is Route.EMULATED)

        if split is None:
            self._store.step(batch, update)
        else:
            shards.step(batch, split, functools.partial(self._store.step, update=update))
        for state in batch.states:
            state["step"] += 1

    def _after_step(self) -> None:
        for flag in self._flags.values():
            flag.after_step()

    @staticmethod
    def _route(batch: Batch, group: Group) -> Route:
        if group["compile_backend"] is None:
            return route(UPDATES[batch.variant.moments], batch.variant, batch.device)
        if current_backend() == "native":
            raise KernelUnavailableError("compile_backend selects the portable path, but the back end is 'native'")
        return Route.PORTABLE

    def _max_grad_norm(self) -> float | None:
        limit = self.param_groups[0]["max_grad_norm"]
        if any(group["max_grad_norm"] != limit for group in self.param_groups):
            raise UsageError("max_grad_norm bounds the norm over all groups, so it cannot differ between them")
        return None if limit is None else float(limit)

    def _gradient_scale(self, batches: list[tuple[Batch, shards.Split | None]], unscale: float) -> float | None:
        """What the step multiplies gradients by, or None if it must be skipped."""
        limit = self._max_grad_norm()
        if limit is None:
            return unscale
        self._last_grad_norm = measured = norm.global_norm([_gradients(*each) for each in batches]) * unscale
        if not math.isfinite(measured):
            non_finite.warn("the whole step was skipped")
            return None
        return unscale * min(1.0, limit / (measured + norm.CLIP_EPSILON))

    def state_dict(self) -> dict[str, Any]:
        for flag in self._flags.values():
            flag.read()
        self._store.lend()
        saved = super().state_dict()
        saved["param_groups"] = [
            {name: checkpoint.as_primitive(value) for name, value in group.items()} for group in saved["param_groups"]
        ]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of Tinsmith's state, at any width, or of torch's for the same rule. On an error nothing changes.

        The optimizer keeps its own `state_bits` and `compile_backend`; the other options are the saved ones.
        """
        # torch would cast the codes to the weights' dtype. So it is shown the groups alone, after the user's own
        # pre-hooks, and the state is put in place before the user's post-hooks.
        states: dict[Tensor, State] = {}

        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = checkpoint.read_state_dict(saved, self.param_groups, self.state, self._keeper)
            states.update(loaded)
            return {"state": {}, "param_groups": groups}

        self._store.lend()
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _load_parameter_state(self, parameter: Tensor, saved: Mapping[str, Any]) -> None:
        """Load one entry of a state dict, with whole tensors. A large state then never needs to be whole in memory."""
        members = [(group, each) for group in self.param_groups for each in group["params"]]
        index = next(index for index, (_, each) in enumerate(members) if each is parameter)
        source = checkpoint.checked(saved, parameter, self._algorithm, f"the saved state of parameter {index}")
        self._store.lend()
        with torch.inference_mode(False), torch.no_grad():
            self.state[parameter] = self._keeper.converted(source, parameter, members[index][0], index)


def _gradients(batch: Batch, split: shards.Split | None) -> norm.Gradients:
    tensors = batch.gradients if split is None else list(map(shards.local_gradient, batch.weights, batch.gradients))
    return norm.Gradients(tensors, route(SQUARE_SUM, batch.variant.gradients, batch.device), split or shards.WHOLE)
