"""Changes the methods of one module, by moving it to a subclass of its own class with the same name.

A `forward` stored on the instance would be simpler, but it is a reference cycle, which keeps the weights alive after
`del model`, and `DataParallel`'s replicas would all call the original module.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

# Gives the methods that override those of a class. It must be a module-level function, so that pickle can name it.
Change = Callable[[Any], dict[str, Any]]


def apply_change(module: nn.Module, change: Change) -> None:
    if has_change(module, change):
        return
    base: Any = type(module)
    module.__class__ = _subclass(base, change)
    if "_old_forward" in vars(module) and _is_method_of(module, vars(module)["_old_forward"]):
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def has_change(module: nn.Module, change: Change) -> bool:
    return change in getattr(type(module), "_tinsmith_changes", ())


def runs_its_class_forward(module: nn.Module) -> bool:
    """False if somebody has put another `forward` on the instance, but for accelerate, which only moves tensors."""
    attributes = vars(module)
    forward = attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")
    return forward is None or _is_method_of(module, forward)


def is_unobserved(module: nn.Module) -> bool:
    """Whether nobody would notice if the module's arithmetic were done without calling it."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return not any(hooks) and "forward" not in module.__dict__


def _is_method_of(module: nn.Module, forward: object) -> bool:
    return isinstance(forward, MethodType) and any(
        forward.__func__ is vars(owner).get("forward") for owner in type(module).__mro__
    )


@functools.cache
def _subclass(base: Any, change: Change) -> Any:
    def reduce(module: nn.Module, protocol: int) -> Any:
        if type(module) is not subclass:
            return object.__reduce_ex__(module, protocol)
        return _blank, (original, changes), module.__getstate__()

    original = vars(base).get("_tinsmith_original", base)
    changes = (*vars(base).get("_tinsmith_changes", ()), change)
    # Other libraries know a model by these names: in config.json, in their tables, in FSDP's wrapping policy.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    ours = {"_tinsmith_original": original, "_tinsmith_changes": changes, "__reduce_ex__": reduce}
    subclass = type(base)(base.__name__, (base,), names | ours | change(base))
    return subclass


def _blank(original: Any, changes: tuple[Change, ...]) -> Any:
    return object.__new__(functools.reduce(_subclass, changes, original))
