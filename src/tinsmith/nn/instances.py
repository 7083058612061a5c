"""Overrides the methods of one module, by moving it to a subclass of its own class with the same name.

A `forward` stored on the instance would be simpler, but it is a reference cycle, which keeps the weights alive after
`del model`, and `DataParallel`'s replicas would all call the original module.
"""

import functools
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

# Takes a class and returns new methods for it by name. pickle must be able to store it, so it is a
# module-level function or a frozen dataclass.
Overrides = Callable[[Any], dict[str, Any]]


def override_methods(module: nn.Module, overrides: Overrides) -> None:
    """Gives this one module the methods `overrides(type(module))`, unless it has them. Its copies have them too."""
    if has_overrides(module, overrides):
        return
    base: Any = type(module)
    module.__class__ = _subclass(base, overrides)
    if _is_method_of(module, vars(module).get("_old_forward")):  # what accelerate's hook calls
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def has_overrides(module: nn.Module, overrides: Overrides) -> bool:
    """Whether `override_methods` has given the module these methods."""
    return overrides in overrides_of(module)


def overrides_of(module: nn.Module) -> tuple[Overrides, ...]:
    """All that `override_methods` has given the module, in order."""
    return getattr(type(module), "_tinsmith_overrides", ())


def runs_its_class_forward(module: nn.Module) -> bool:
    """False if the instance has been given another `forward`, except by accelerate, whose hook only moves tensors."""
    attributes = vars(module)
    forward = attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")
    return forward is None or _is_method_of(module, forward)


def can_bypass(module: nn.Module) -> bool:
    """Whether the module's maths may be done without calling it: it has no hook, and no `forward` on the instance."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return not any(hooks) and "forward" not in module.__dict__


def with_globals(function: Any, replacements: Mapping[str, Any]) -> FunctionType:
    """A copy of `function` in which the global names in `replacements` have those values.

    This redirects a call in the middle of a library's method, such as `apply_rotary_pos_emb(...)`, without a copy of
    the method's source, and without assigning to the library's module, which would affect every model. The copy runs
    the same code object against a snapshot of the module's globals.
    """
    scope, closure, attributes = function.__globals__, function.__closure__, dict(vars(function))
    if (inner := attributes.get("__wrapped__")) is None:
        # Without `__name__`, or torch.compile would read the globals from the module of that name.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(replacements)
    else:
        # A decorator's wrapper holds the decorated function in its closure. Its copy holds that function's copy.
        attributes["__wrapped__"] = inner_copy = with_globals(inner, replacements)
        closure = tuple(CellType(inner_copy) if cell.cell_contents is inner else cell for cell in closure)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(attributes)
    return copy


def _is_method_of(module: nn.Module, forward: object) -> bool:
    return isinstance(forward, MethodType) and any(
        forward.__func__ is vars(owner).get("forward") for owner in type(module).__mro__
    )


@functools.cache
def _subclass(base: Any, overrides: Overrides) -> Any:
    def reduce(module: nn.Module, protocol: int) -> Any:
        """pickle finds a class by its name, which leads to the original. So it stores how to make this one."""
        if type(module) is not subclass:
            return object.__reduce_ex__(module, protocol)
        return _new_instance, (original, applied), module.__getstate__()

    original = vars(base).get("_tinsmith_original", base)
    applied = (*vars(base).get("_tinsmith_overrides", ()), overrides)
    # Other libraries know a model by these names: in config.json, in their tables, in FSDP's wrapping policy.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    ours = {"_tinsmith_original": original, "_tinsmith_overrides": applied, "__reduce_ex__": reduce}
    subclass = type(base)(base.__name__, (base,), names | ours | overrides(base))
    return subclass


def _new_instance(original: Any, applied: tuple[Overrides, ...]) -> Any:
    return object.__new__(functools.reduce(_subclass, applied, original))
