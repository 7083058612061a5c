"""The output of a training call, whose logits are computed only if somebody reads them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tinsmith.errors import UsageError

_REMEDY = "call tinsmith.patch(model, keep_logits=True)"
_ABSENT = "a patched model has not computed these logits"


class AbsentLogits:
    """A placeholder. It is no tensor, so what casts or inspects every output passes it on. Any use is an error."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{_ABSENT}; {_REMEDY}")

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise UsageError(_ABSENT, _REMEDY)

    __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __torch_function__

    def __repr__(self) -> str:
        return "<not computed; see keep_logits>"


ABSENT_LOGITS = AbsentLogits()


def can_be_late(head: nn.Module) -> bool:
    """A compiled graph returns no closure. FSDP reads every output, and may take the head's weights away."""
    return not torch.compiler.is_compiling() and not getattr(head, "_is_fsdp_managed_module", False)


class LateLogits(AbsentLogits):
    """Holds the last hidden states, and computes the logits from them when they are first read."""

    def __init__(self, head: nn.Module, hidden: Tensor, finish: Callable[[Tensor], Tensor]) -> None:
        self._head, self._hidden, self._finish = head, hidden, finish
        self._head_version = _version_of(head)
        kind = hidden.device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self._autocast = torch.get_autocast_dtype(kind) if casts else None
        self._logits: Tensor | None = None

    def read(self) -> Tensor:
        if self._logits is None:
            if _version_of(self._head) != self._head_version:
                remedy = f"read its logits earlier, or {_REMEDY}"
                raise UsageError("the output head has changed since this call", remedy)
            casts = self._autocast is not None
            # With gradients, though the first reader may be a metric that wants none.
            with torch.enable_grad(), torch.autocast(self._hidden.device.type, self._autocast, enabled=casts):
                logits = self._finish(self._head(self._hidden))
                self._logits = logits.float() if casts else logits  # accelerate has widened the other outputs
        return self._logits


def _version_of(head: nn.Module) -> object:
    """Changes with a step, with weights that are swapped, and with peft's switches."""
    weights = [(id(each), each._version) for each in head.parameters()]
    return weights, getattr(head, "disable_adapters", None), list(getattr(head, "active_adapters", ()))


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, LateLogits) else value


@functools.cache
def with_late_logits(base: Any) -> Any:
    """A subclass of one of transformers' outputs that may be given `LateLogits`. Only `items` and `values` show it."""

    def initialise(self: Any, *args: Any, **fields: Any) -> None:
        plain = base(*args, **fields)  # which would read the property below
        vars(self).update(vars(plain))
        for name, value in plain.items():
            self[name] = value

    def item(self: Any, key: Any) -> Any:
        if isinstance(key, str):
            return _read(base.__getitem__(self, key))
        chosen = tuple(self.values())[key]
        return tuple(map(_read, chosen)) if isinstance(key, slice) else _read(chosen)

    def set_logits(self: Any, value: Any) -> None:
        vars(self)["logits"] = value

    members = {
        "__init__": initialise,
        "__getitem__": item,
        "get": lambda self, key, default=None: _read(base.get(self, key, default)),
        "logits": property(lambda self: _read(vars(self).get("logits")), set_logits),
        "__repr__": lambda self: repr(base(**dict(self.items()))),
        "__reduce__": lambda self: base(**{name: self[name] for name in self}).__reduce__(),
        "__module__": __name__,
    }
    return type(base)(base.__name__, (base,), members)
