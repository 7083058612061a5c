"""A layer's attributes at one moment, with those of all its parts. A tape holds for as long as they stay the same."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

# transformers and peft tell the layers apart by these, but few passes read them.
_LABELS = ("layer_idx", "kwargs")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_MOST_DEPTH = 3  # of objects and functions within each other, or a logger would lead to half of the program


class _AnyTensor:
    """Tensors are a tape's inputs, so one may be exchanged for another."""

    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor)


class Snapshot:
    """It does not hold the layer itself.

    Attributes:
        kind: Equal for layers that differ only in their tensors and their labels.
        weights: Where each of those tensors stands.
        labels: Likewise.
        token: Stands for this snapshot in a key.
        hooks: Those on its parts, each with the name of the part's class.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.weights: list[tuple[dict[Any, Any], Any]] = []
        self.labels: list[tuple[dict[str, Any], str]] = []
        self.token = object()
        self.hooks: list[tuple[Callable[..., Any], str]] = []
        self._parts: list[nn.Module] = []
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []  # most are, and `any` is quicker than comparing them
        self._cells: list[tuple[CellType, Any]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._seen: dict[int, int] = {}
        self._depth = 0
        self.kind = self._module(layer)
        self._types = list(map(type, self._parts))

    def holds(self) -> bool:
        try:
            return (
                self._copies == self._live
                and not any(self._empty)
                and self._types == list(map(type, self._parts))
                and (not self._cells or all(cell.cell_contents is held for cell, held in self._cells))
                and (not self._arrays or all(array.tobytes() == held for array, held in self._arrays))
            )
        except (RuntimeError, ValueError):  # an array has been exchanged, and compares element by element
            return False

    def has_parts_of(self, other: "Snapshot") -> bool:
        return set(map(id, other._parts)) <= set(map(id, self._parts))

    def tensors(self) -> list[Tensor]:
        return [holder[name] for holder, name in self.weights]

    def _module(self, module: nn.Module) -> Hashable:
        """The layer's own hooks run outside its tape, and names like FSDP2's and ours are none of its business."""
        attributes = vars(module)
        self._watch(attributes)
        described: list[Hashable] = [type(module)]
        for name, value in attributes.items():
            if name == "_modules":
                self._watch(value)
                described += [(key, each is not None and self._part(each)) for key, each in value.items()]
            elif name in _LABELS and type(value) in (int, dict):
                self.labels.append((attributes, name))
                self._value(value)
            elif name not in _OF_ANY_MODULE and not name.startswith("__"):
                described.append((name, self._entry(attributes, name)))
        return tuple(described)

    def _part(self, module: nn.Module) -> Hashable:
        if id(module) in self._seen:
            return self._seen[id(module)]
        self._seen[id(module)] = len(self._seen)
        self._parts.append(module)
        hooks = [vars(module)[name] for name in _HOOKS]
        for each in hooks:
            self._watch(each)
            self.hooks += [(hook, type(module).__name__) for hook in each.values()]
        return any(hooks), self._module(module)

    def _entry(self, holder: dict[Any, Any], name: Any) -> Any:
        if isinstance(holder[name], Tensor):
            self.weights.append((holder, name))
            return Tensor
        return self._value(holder[name])

    def _value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if isinstance(value, Tensor):  # in a list. Reading it is refused, as that of any other stranger.
            return id(value)
        if isinstance(value, nn.Module) and not value._modules:  # a function in a wrapper, and no parent
            return self._part(value)
        if isinstance(value, Hashable):
            return type(value), value, self._within(value)
        if isinstance(value, np.ndarray):
            self._arrays.append((value, value.tobytes()))
            return value.dtype, value.shape, self._arrays[-1][1]
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, dict):
            self._watch(value)
            return tuple((key, self._entry(value, key)) for key in value)
        if isinstance(value, list | set):
            self._watch(value)
            return (tuple if isinstance(value, list) else frozenset)(map(self._value, value))
        # Such as a configuration.
        return (type(value), self._value(vars(value))) if hasattr(value, "__dict__") else id(value)

    def _within(self, value: Any) -> Hashable:
        """What may change in an object or a function that stays equal to itself."""
        kind: Any = type(value)
        is_identity = kind is MethodType or kind.__hash__ is object.__hash__
        if not is_identity or self._depth == _MOST_DEPTH or isinstance(value, type | ModuleType | nn.Module):
            return None
        if isinstance(value, MethodType):
            contents = [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            contents = [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            contents = [value.__defaults__]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    self._cells.append((cell, cell.cell_contents))
                    contents.append(cell.cell_contents)
        elif hasattr(value, "__dict__"):
            contents = [vars(value)]
        else:
            return None
        self._depth += 1
        described = tuple(map(self._value, contents))
        self._depth -= 1
        return described

    def _watch(self, container: Any) -> None:
        if not container:
            self._empty.append(container)
            return
        self._live.append(container)
        if isinstance(container, dict):
            self._copies.append(
                {key: _AnyTensor() if isinstance(each, Tensor) else each for key, each in container.items()}
            )
        else:
            self._copies.append(container.copy())
