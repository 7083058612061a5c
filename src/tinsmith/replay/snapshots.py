"""A layer's attributes at one moment, with those of all its parts. A tape holds for as long as they stay the same."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from tinsmith.replay.calls import NotReplayableError

# transformers and peft tell the layers apart by these, but few passes read them.
_LABELS = ("layer_idx", "kwargs")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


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
        obstacle: Why no layer of this kind can be replayed.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.weights: list[tuple[dict[Any, Any], Any]] = []
        self.labels: list[tuple[dict[str, Any], str]] = []
        self.token = object()
        self.obstacle: NotReplayableError | None = None
        self._parts: list[nn.Module] = []
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []  # most are, and `any` is quicker than comparing them
        self._seen: dict[int, int] = {}
        self.kind = self._module(layer)
        self._types = list(map(type, self._parts))

    def holds(self) -> bool:
        try:
            return self._copies == self._live and not any(self._empty) and self._types == list(map(type, self._parts))
        except (RuntimeError, ValueError):  # an array has been exchanged, and compares element by element
            return False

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
        for hooks in map(vars(module).get, _HOOKS):
            self._watch(hooks)
            if hooks:
                self.obstacle = NotReplayableError(f"its {type(module).__name__} has a hook")
        return self._module(module)

    def _entry(self, holder: dict[Any, Any], name: Any) -> Hashable:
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
            return type(value), value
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
