"""Tells whether a module does the maths of a fused op, by running both on a stand-in and comparing the numbers.

Neither names nor source text prove anything: a subclass, another library or the next version of transformers may
compute something else under them, and many models write the same maths in other words.
"""

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tinsmith.backends import use_backend
from tinsmith.models.patching.stand_ins import Noise, signature, stand_in
from tinsmith.nn.instances import Overrides, has_overrides, override_methods, runs_its_class_forward

# Of a tensor's largest value. It lies between fp32's roundings and the difference of GELU's two forms.
TOLERANCE = 3e-5
REPLACED = "its forward method has been replaced"
# Of activations: so small that an epsilon shows, usual, and so large that a clamp does.
SCALES = (1e-3, 1.0, 1e3)

Call = tuple[tuple[Any, ...], dict[str, Any]]
Calls = Callable[[Any, Noise], Iterable[Call]]  # given a stand-in, the arguments to try it on
_Result = TypeVar("_Result")

_verdicts: dict[Hashable, Any] = {}


def fuse_first(
    module: nn.Module,
    variants: Sequence[Overrides],
    calls: Calls,
    changes: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
) -> str | None:
    """Gives the module the first of `variants` that `agrees`. Returns why not, if it is left as it was."""
    if any(has_overrides(module, each) for each in variants):
        return None
    if not runs_its_class_forward(module):
        return REPLACED
    chosen = _first_agreeing(module, variants, calls, changes, tolerance)
    if chosen is None:
        return differs(module)
    override_methods(module, chosen)
    return None


def agrees(
    module: nn.Module,
    overrides: Overrides,
    calls: Calls,
    changes: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
) -> bool:
    """Whether a stand-in gives the same outputs and gradients with these methods as without, in training and not.

    `calls` must be a module-level function, as it is part of the verdict's key. `changes` are those of `stand_in`.
    """
    return _first_agreeing(module, [overrides], calls, changes, tolerance) is not None


def _first_agreeing(
    module: nn.Module, variants: Sequence[Overrides], calls: Calls, changes: Mapping[str, Any] | None, tolerance: float
) -> Overrides | None:
    def compare(overrides: Overrides) -> bool:
        own, ours = stand_in(module, changes), stand_in(module, changes)
        override_methods(ours, overrides)
        return all(
            same_results(own.train(trains), ours.train(trains), call, tolerance)
            for trains in (True, False)
            for call in calls(own, Noise(1))
        )

    key = (signature(module), tuple(variants), calls, tuple((changes or {}).items()), tolerance)
    return remembered(key, lambda: next((each for each in variants if attempt(compare, each)), None))


def differs(module: nn.Module) -> str:
    """The reason for leaving a module whose probe failed."""
    return f"a probe of {type(module).__name__} does not give the fused op's results"


def remembered(key: Hashable, probe: Callable[[], _Result]) -> _Result | None:
    """What `probe` returned when it was first run under this key, `isolated`. None if it raised an error."""
    if (found := _verdicts.get(key, _verdicts)) is _verdicts:
        with isolated():
            found = _verdicts[key] = attempt(probe)
    verdict: _Result | None = found
    return verdict


def attempt(function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result | None:
    """None if it raises an error. Code that a probe cannot run, for whatever cause, is not known to do anything."""
    try:
        return function(*args, **kwargs)
    except Exception:
        if os.environ.get("TINSMITH_DEBUG_PROBES"):
            traceback.print_exc(limit=-2)
        return None


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Plain fp32 on the CPU with gradients, whatever the caller's modes. Those and the random state notice nothing."""
    dtype = torch.get_default_dtype()
    with (
        _disable_current_modes(),
        _without_function_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        use_backend("torch"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Such as a default device. What a class does for torch's functions, as `CausalMask` does, stays in force."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def same_results(own: Callable[..., Any], ours: Callable[..., Any], call: Call, tolerance: float = TOLERANCE) -> bool:
    """Whether two functions or modules return the same tensors, with the same gradients of inputs and parameters."""
    expected, found = _results(own, call), _results(ours, call)
    is_same = len(expected) == len(found) > 0 and all(map(close, found, expected, [tolerance] * len(found)))
    if not is_same and os.environ.get("TINSMITH_DEBUG_PROBES"):
        errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(found, expected, strict=True)]
        traceback.print_exception(ValueError(f"{type(own).__name__}: outputs, then gradients, are off by {errors}"))
    return is_same


def close(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Relative to the largest value. NaN and infinity are close to nothing."""
    if found.shape != expected.shape:
        return False
    return not found.numel() or bool((found - expected).abs().max() <= tolerance * expected.abs().max() < torch.inf)


def _results(function: Callable[..., Any], call: Call) -> list[Tensor]:
    inputs: list[Tensor] = list(function.parameters()) if isinstance(function, nn.Module) else []

    def fresh(given: Tensor) -> Tensor:
        if given.is_floating_point():
            inputs.append(given := given.detach().requires_grad_())
        return given.clone()  # which the function may overwrite

    args, kwargs = tree_map_only(Tensor, fresh, call)
    torch.default_generator.manual_seed(0)
    outputs = [each for each in tree_leaves(function(*args, **kwargs)) if isinstance(each, Tensor)]
    noise, varying = Noise(2), [each for each in outputs if each.requires_grad]
    total = sum((each * noise(*each.shape)).sum() for each in varying)
    gradients = torch.autograd.grad(total, inputs, materialize_grads=True) if isinstance(total, Tensor) else ()
    return [each.detach().float() for each in (*outputs, *gradients)]
