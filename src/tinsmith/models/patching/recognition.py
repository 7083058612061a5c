"""Tells whether a module does the same maths as one that Tinsmith's tests hold it against.

Names prove nothing: a subclass, another library or another model may compute anything under them. So a method counts
only if its compiled code is that of a method in one of the families. transformers copies code between models, so many
others match too.
"""

import functools
import importlib
import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from tinsmith.models.families.spec import Reference
from tinsmith.nn.instances import runs_its_class_forward

# Where it is installed, Hugging Face's `kernels` package decorates some of transformers' methods.
_LIBRARIES = ("transformers", "torch", "kernels")


def runs_like(module: nn.Module, suffix: str, families: Iterable[Reference], method: str = "forward") -> bool:
    """Whether the module's method is that of the class `<Family><suffix>` in one of the families."""
    return runs_its_class_forward(module) and is_like(getattr(type(module), method, None), suffix, families, method)


def is_like(function: object, name: str, families: Iterable[Reference], method: str | None = None) -> bool:
    """The same for a bare function, which is compared with the families' function `name` if there is no `method`."""
    fingerprint = _fingerprint(function)
    return fingerprint is not None and any(fingerprint == _reference(family, name, method) for family in families)


def unknown(module: nn.Module) -> str:
    """The reason for leaving a module that was not recognised."""
    if not runs_its_class_forward(module):
        return "its forward method has been replaced"
    return f"the code of {type(module).__name__} is not known to do the same maths"


def code_of(function: Any) -> CodeType | None:
    """Of the function under its decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


@functools.cache
def _reference(family: Reference, name: str, method: str | None) -> tuple[object, ...] | None:
    source = importlib.import_module(f"transformers.models.{family.folder}.modeling_{family.folder}")
    if method is None:
        return _fingerprint(getattr(source, name, None))
    return _fingerprint(getattr(getattr(source, family.prefix + name, None), method, None))


def _fingerprint(function: object) -> tuple[object, ...] | None:
    """None unless the function and all its decorators are the libraries' own."""
    code = None
    while isinstance(function, FunctionType):
        # `__module__` would not do, since a decorator copies that from what it wraps.
        if function.__globals__.get("__name__", "").split(".")[0] not in _LIBRARIES:
            return None
        code, function = function.__code__, getattr(function, "__wrapped__", None)
    if code is None:
        return None
    constants = tuple(None if isinstance(each, str) and "\n" in each else each for each in code.co_consts)  # no docs
    return code.co_code, code.co_names, code.co_varnames, constants
